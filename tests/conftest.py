import os

import pytest
from hypothesis import settings

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--live", metavar="NAME", help="run tests/live on this target alone")
    parser.addoption("--record", action="store_true", help="with --live: rewrite that server's captures")


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def oracle():
    from tests.support.oracle import oracle_for

    return oracle_for()
