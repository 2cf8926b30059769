import pytest

from tests.support.serving import in_thread, proxy_in_thread, wait_until
from tests.support.simulated_sglang import SimulatedSglang


@pytest.fixture(scope="package")
def _running(tiny):
    server = SimulatedSglang(tiny)
    with in_thread(server) as url, proxy_in_thread(url) as proxy:
        yield server, url, proxy


@pytest.fixture
def server(_running):
    server, _, proxy = _running
    server.reset()
    wait_until(lambda: proxy.get("/readyz").status_code == 200)  # a fault in the test before may have set off a probe
    server.reset()
    return server


@pytest.fixture
def server_url(_running, server):
    return _running[1]


@pytest.fixture
def proxy(_running, server):
    return _running[2]
