from contextlib import ExitStack

import pytest

from tests.dropin import adapters
from tests.support.serving import client_for, proxy_in_process
from tests.zoo.servers import Setup
from tests.zoo.verifying import Bench

_SERVERS = ("vllm", "sglang", "llamacpp", "llamacpp-newest")
# So that the fields which need them are served.
_FLAGS = {"sglang": ("--enable-return-hidden-states", "--enable-cache-report")}


def pytest_collection_modifyitems(config, items):
    """A test may name the kind of server that it is for."""
    if (live := config.getoption("--live")) not in _SERVERS:
        pytest.exit(f"These tests run on {', '.join(_SERVERS)}, and not on {live!r}.", 2)
    kind = live.partition("-")[0]
    others = [item for item in items if (mark := item.get_closest_marker("server")) and kind not in mark.args]
    config.hook.pytest_deselected(items=others)
    # Those that launch a server of their own come last, since only one may run at a time.
    items[:] = sorted((item for item in items if item not in others), key=lambda item: "launch" in item.fixturenames)


@pytest.fixture(scope="session")
def setup(request):
    return Setup(request.config.getoption("--live"), "thinker")


@pytest.fixture(scope="session")
def running():
    with ExitStack() as stack:
        yield stack


@pytest.fixture(scope="session")
def start(setup, running):
    """Ends the server that is running, and starts one with these flags."""

    def start(*flags, options=(), **variables):
        running.close()
        upstream = running.enter_context(setup.upstream(*flags, **variables))
        url = running.enter_context(proxy_in_process("--no-access-log", "--upstream", upstream, *options))
        proxy, server = (running.enter_context(client_for(address)) for address in (url, upstream))
        return Bench(setup, setup.oracle(), proxy, server)

    return start


@pytest.fixture(scope="session")
def bench(setup, start):
    return start(*_FLAGS.get(setup.family, ()), options=["--pass-through", "/abort_request"])


@pytest.fixture
def launch(start):
    return start


@pytest.fixture(scope="session")
def trained(setup, tmp_path_factory):
    """Two adapters, by name."""
    folder = tmp_path_factory.mktemp("adapters")
    return {name: adapters.make(setup.folder, folder / name, seed) for seed, name in enumerate("ab")}
