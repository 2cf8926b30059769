import pytest

from tests.support.serving import in_thread, proxy_in_thread


@pytest.fixture(scope="package")
def bare(tiny):
    from tests.support.simulated_sglang import SimulatedSglang

    with in_thread(SimulatedSglang(tiny)) as url:
        yield url


@pytest.fixture(scope="package")
def proxied(bare):
    with proxy_in_thread(bare) as client:
        yield str(client.base_url)
