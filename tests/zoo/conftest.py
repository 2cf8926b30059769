import pytest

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
    with setup.clients() as (proxy, server):
        yield Bench(setup, setup.oracle(), proxy, server)
