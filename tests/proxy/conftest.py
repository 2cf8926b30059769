from contextlib import ExitStack

import pytest

from tests.sidecar.probing import metric
from tests.support.serving import in_thread, proxy_in_thread
from tests.support.simulated_sglang import SimulatedSglang


class _Shared:
    """One server and one proxy for the package, since a probe takes long."""

    def __init__(self, server, url, stack):
        self.server, self.url, self._stack = server, url, stack
        self.proxy = stack.enter_context(proxy_in_thread(url))

    def reset(self):
        self.server.reset()
        # A fault in the test before may have set off a probe, whose calls would come during the next.
        if metric(self.proxy, "reprobes_total"):
            self._stack.close()
            self.proxy = self._stack.enter_context(proxy_in_thread(self.url))
            self.server.reset()


@pytest.fixture(scope="package")
def _shared(tiny):
    server = SimulatedSglang(tiny)
    with in_thread(server) as url, ExitStack() as stack:
        yield _Shared(server, url, stack)


@pytest.fixture
def server(_shared):
    _shared.reset()
    return _shared.server


@pytest.fixture
def server_url(_shared, server):
    return _shared.url


@pytest.fixture
def proxy(_shared, server):
    return _shared.proxy
