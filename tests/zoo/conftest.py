from contextlib import nullcontext

import pytest

from tests.support.serving import client_for, proxy_in_process
from tests.zoo.servers import MODELS, SERVER_NAMES, Setup
from tests.zoo.verifying import Bench


def pytest_generate_tests(metafunc):
    server, wanted = metafunc.config.getoption("--live"), metafunc.config.getoption("--zoo-model")
    if server not in SERVER_NAMES:
        pytest.exit(f"The zoo runs on {', '.join(SERVER_NAMES)}, and not on {server!r}.", 2)
    models = [wanted] if wanted else MODELS
    metafunc.parametrize("setup", [Setup(server, model) for model in models], ids=models, scope="package")


@pytest.fixture(scope="package")
def bench(setup):
    with (
        setup.upstream() as upstream,
        proxy_in_process(
            "--no-access-log", *(("--upstream", upstream) if upstream else ()), *setup.options, seconds=60
        ) as url,
        client_for(url) as proxy,
        client_for(upstream) if upstream else nullcontext() as server,
    ):
        yield Bench(setup, setup.oracle(), proxy, server)
