from contextlib import ExitStack

import pytest

from tests.families.listening import Listener
from tests.families.servers import SERVER_NAMES, FamilySetup
from tests.families.table import FAMILIES
from tests.families.verifying import FamilyBench

_SUMMARIES = []


def pytest_generate_tests(metafunc):
    server, names = metafunc.config.getoption("--live"), metafunc.config.getoption("--family") or list(FAMILIES)
    if server not in SERVER_NAMES:
        pytest.exit(f"The families run on {', '.join(SERVER_NAMES)}, and not on {server!r}.", 2)
    if unknown := set(names) - FAMILIES.keys():
        pytest.exit(f"The families are {', '.join(FAMILIES)}, and not {', '.join(unknown)}.", 2)
    metafunc.parametrize("setup", [FamilySetup(server, name) for name in names], ids=names, scope="package")


@pytest.fixture(scope="package")
def bench(setup):
    with setup.clients() as (proxy, server), ExitStack() as stack:
        listener = Listener(str(server.base_url), setup.folder, stack) if setup.server in ("vllm", "sglang") else None
        bench = FamilyBench(setup, setup.oracle(), proxy, server, listener)
        yield bench
        _SUMMARIES.append(bench.summary())


def pytest_terminal_summary(terminalreporter):
    for summary in _SUMMARIES:
        terminalreporter.write_line(summary)
