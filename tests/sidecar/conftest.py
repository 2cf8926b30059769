from contextlib import ExitStack

import pytest

from tests.support.replaying import Replaying
from tests.support.serving import proxy_in_thread


@pytest.fixture
def server():
    replaying = Replaying()
    with replaying.in_thread() as replaying.url:
        yield replaying


@pytest.fixture
def start(server):
    """Starts a proxy with the settings given, and returns its client."""
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(proxy_in_thread(server.url, **settings))
