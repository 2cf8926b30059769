from contextlib import ExitStack

import pytest

from tests.support.mock_vllm import MockVllm, save_tokenizer
from tests.support.serving import in_thread, proxy_in_thread


@pytest.fixture(scope="package")
def tokenizer(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture
def server():
    return MockVllm()


@pytest.fixture
def start(tokenizer):
    """Starts a proxy with a quick canary before an app or a URL, and returns its client."""
    with ExitStack() as stack:

        def started(upstream, **settings):
            url = upstream if isinstance(upstream, str) else stack.enter_context(in_thread(upstream))
            settings = {"tokenizer": tokenizer, "canary_interval": 0.05} | settings
            return stack.enter_context(proxy_in_thread(url, **settings))

        yield started
