import uuid
from contextlib import contextmanager

import pytest

from tests.support.serving import in_thread, proxy_in_thread
from tests.support.talking_vllm import TEMPLATE, TalkingVllm, save_tokenizer
from tests.trajectories.agent import Agent


@pytest.fixture(scope="package")
def tokenizer(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="package")
def _upstream():
    server = TalkingVllm(weight_version="0")
    with in_thread(server) as server.url:
        yield server


@pytest.fixture
def server(_upstream):
    _upstream.script.clear()
    _upstream.use_template(TEMPLATE)
    vars(_upstream).update(gate=None, weight_version="0", override=None, steepness=0.5)
    return _upstream


@pytest.fixture(scope="package")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("store") / "runs.db"


@pytest.fixture(scope="package")
def proxy(_upstream, tokenizer, store):
    with proxy_in_thread(_upstream.url, tokenizer=tokenizer, trajectories=store) as client:
        yield client


@pytest.fixture
def agent(server, proxy):
    return Agent(proxy, server, uuid.uuid4().hex)


@pytest.fixture
def own_proxy(server, tokenizer, tmp_path):
    """Starts one with other settings, and a store of its own."""

    @contextmanager
    def start(**settings):
        settings = {"tokenizer": tokenizer, "trajectories": tmp_path / "runs.db"} | settings
        with proxy_in_thread(settings.pop("upstream", server.url), **settings) as client:
            yield client

    return start
