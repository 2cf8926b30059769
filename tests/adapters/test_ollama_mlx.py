"""A safetensors model on Ollama, of whose tokenizer the server shows nothing."""

import pytest

from tests.support.judge import violations
from tests.support.ollama.app import create_app
from tests.support.ollama.mlx import Mlx
from tests.support.ollama.modelfile import Modelfile
from tests.support.oracle import GPT2, SMOL
from tests.support.serving import in_thread, proxy_in_thread
from tests.support.wire import CHAT, reply_of

pytestmark = pytest.mark.model
ASKED = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0}


@pytest.fixture(scope="module")
def upstream():
    with in_thread(create_app(Mlx(SMOL), SMOL, Modelfile(""), "0.33.0")) as url:
        yield url


@pytest.fixture(scope="module")
def proxy(upstream):
    with proxy_in_thread(upstream, tokenizer=SMOL) as client:
        yield client


def test_a_reply_that_ends_by_itself_is_right(proxy, oracle):
    request = ASKED | {"logprobs": True, "top_logprobs": 2}
    response = proxy.post(CHAT, json=request)
    assert violations(oracle, request, response.text) == {}
    assert response.json()["choices"][0]["finish_reason"] == "stop"


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_holds_although_the_runner_reads_none(proxy, stream):
    request = ASKED | {"stop": "ital of", "max_tokens": 5, "stream": stream}
    (choice,) = reply_of(request, proxy.post(CHAT, json=request).text)["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("The cap", "stop")


def test_a_grammar_that_the_runner_ignores_is_refused(proxy):
    request = ASKED | {"logprobs": True, "response_format": {"type": "json_object"}}
    assert proxy.post(CHAT, json=request).json()["error"]["param"] == "response_format"


@pytest.mark.parametrize("settings", [{}, {"tokenizer": GPT2}], ids=["none", "another model's"])
def test_without_its_tokenizer_logprobs_ask_for_it(upstream, settings):
    with proxy_in_thread(upstream, **settings) as proxy:
        error = proxy.post(CHAT, json=ASKED | {"logprobs": True}).json()["error"]
    assert (error["code"], "--tokenizer" in error["message"]) == ("tokenizer_unavailable", True)


@pytest.mark.parametrize("logprobs", [False, True])
def test_a_top_p_of_zero_leaves_the_best_token_although_the_runner_takes_it_for_off(proxy, logprobs):
    story = [{"role": "user", "content": "Write a story."}]  # so that no token is all but certain
    greedy = ASKED | {"messages": story, "max_tokens": 6, "logprobs": logprobs}
    narrow = greedy | {"temperature": 2, "top_p": 0, "seed": 1}
    wanted, got = (proxy.post(CHAT, json=request).json()["choices"][0]["message"] for request in (greedy, narrow))
    assert got == wanted
