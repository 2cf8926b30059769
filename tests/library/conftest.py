import pytest

import logparity
from tests.command.conftest import bare, proxied  # noqa: F401


@pytest.fixture(scope="package", params=["bare", "proxied", "engine"])
def client(request, tiny):
    on_engine = request.param == "engine"
    with (
        logparity.Client.load(tiny.name)
        if on_engine
        else logparity.Client(request.getfixturevalue(request.param)) as one
    ):
        yield one


@pytest.fixture(scope="package")
def direct(bare):  # noqa: F811
    with logparity.Client(bare) as one:
        yield one
