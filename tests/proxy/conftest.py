import pytest

from tests.support.serving import in_thread, proxy_in_thread
from tests.support.simulated_sglang import SimulatedSglang


@pytest.fixture(scope="package")
def _running(tiny):
    server = SimulatedSglang(tiny)
    with in_thread(server) as url, proxy_in_thread(url) as proxy:
        yield server, url, proxy


@pytest.fixture
def server(_running):
    _running[0].reset()
    return _running[0]


@pytest.fixture
def server_url(_running, server):
    return _running[1]


@pytest.fixture
def proxy(_running, server):
    return _running[2]
