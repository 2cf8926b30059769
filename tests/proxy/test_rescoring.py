import pytest

from tests.support.judge import violations
from tests.support.serving import in_thread, proxy_in_thread
from tests.support.simulated_sglang import ADAPTER, NAME, SimulatedSglang
from tests.support.wire import LEGACY, events

PROMPT = "The capital of France is"


def request_for(tokens, **fields):
    body = {"prompt": PROMPT, "max_tokens": tokens, "logprobs": 2, "temperature": 0.7, "seed": 1}
    return body | {"ignore_eos": True, "stream": True} | fields


def scoring_calls(server):
    return [body for body in server.bodies("/generate") if body["sampling_params"]["max_new_tokens"] == 0]


def parts_of(response):
    """Each chunk's text, and how many entries it has."""
    choices = [chunk["choices"][0] for chunk in events(response.text)[:-1]]
    return [(choice["text"], len(choice["logprobs"]["tokens"])) for choice in choices]


@pytest.mark.parametrize(("timing", "count"), [("auto", 22), ("trailing", 13)])
def test_a_rescored_stream_of_512_tokens_costs_few_calls_and_linear_tokens(proxy, server, tiny, timing, count):
    request = request_for(512, logprobs_timing=timing, skip_special_tokens=False, logit_bias={" cat": 100})
    response = proxy.post(LEGACY, json=request)
    assert response.headers["x-logparity-repairs"] == "rewrite-bias, rebuild, rescore"
    assert response.headers["x-logparity-timing"] == timing.replace("auto", "with-text")
    assert violations(tiny, request, response.text) == {}

    calls = scoring_calls(server)
    assert (len(server.received), len(calls)) == (1 + count, count)
    uncached = [len(body["input_ids"]) - body["logprob_start_len"] - 1 for body in calls]
    assert sum(uncached) == 512
    if timing == "auto":
        assert max(uncached) == 32
        assert all(text == " cat" * entries for text, entries in parts_of(response))
    else:
        assert not any(text and entries for text, entries in parts_of(response))


def test_the_first_entries_arrive_while_the_server_generates(proxy, server):
    server.pause = 0.01
    with proxy.stream("POST", LEGACY, json=request_for(900)) as response:
        parts = response.iter_text()
        assert events(next(parts))[0]["choices"][0]["logprobs"]["token_logprobs"]
        assert server.running


def test_without_a_prefix_cache_text_waits_while_that_is_cheap(tiny):
    server, request = SimulatedSglang(tiny, disable_radix_cache=True), request_for(900, logit_bias={" cat": 100})
    request["prompt"] = [5] * 100
    with in_thread(server) as url, proxy_in_thread(url) as proxy:

        def cost_of(path, asked):
            server.reset()
            return proxy.post(path, json=asked), [len(body["input_ids"]) for body in scoring_calls(server)]

        response, read = cost_of(LEGACY, request)
        assert (violations(tiny, request, response.text), response.headers["x-logparity-timing"]) == ({}, "auto")
        assert 1500 < sum(read[:-1]) + len(request["prompt"]) <= 2048
        counts = [entries for text, entries in parts_of(response) if text]
        assert counts == sorted(counts, reverse=True)
        assert (counts[0], counts[-1], parts_of(response)[-1][0]) == (1, 0, "")

        response, read = cost_of(LEGACY, request | {"logprobs_timing": "trailing"})
        assert (len(read), parts_of(response)[-1]) == (1, ("", 900))
        response, read = cost_of(LEGACY, request | {"logprobs_timing": "with-text"})
        assert set(parts_of(response)) == {(" cat", 1)}


@pytest.mark.parametrize(
    "fields", [{"temperature": 0}, {"temperature": 1, "top_p": 0.5}, {"logprobs_mode": "temperature"}]
)
def test_values_that_are_already_right_cost_one_call(proxy, server, tiny, fields):
    request = request_for(8, **fields)
    response = proxy.post(LEGACY, json=request)
    assert violations(tiny, request, response.text) == {}
    assert (response.headers["x-logparity-repairs"], len(server.received)) == ("rebuild", 1)


def test_every_call_carries_the_callers_key_adapter_and_salt(proxy, server):
    request = request_for(9, model=ADAPTER, cache_salt="pepper", echo=True)
    assert proxy.post(LEGACY, json=request, headers={"authorization": "Bearer mine", "cookie": "a=b"}).is_success
    assert len(server.received) == 5
    for call in server.received:
        assert (call.body["lora_path"], call.body["cache_salt"]) == (ADAPTER, "pepper")
        assert call.headers["authorization"] == "Bearer mine"
        assert call.headers["cookie"] == "a=b"


def test_new_weights_between_generating_and_rescoring_fail_the_reply(proxy, server):
    def update_weights(call):
        server.weights = str(len(server.received))

    server.override = update_weights
    response = proxy.post(LEGACY, json=request_for(3, stream=False, model=NAME))
    assert (response.status_code, response.json()["error"]["code"]) == (502, "weights_changed")


def test_choices_of_one_prompt_score_it_once_and_differ(proxy, server, tiny):
    request = request_for(6, n=3, echo=True, temperature=1, stream=False)
    response = proxy.post(LEGACY, json=request)
    assert violations(tiny, request, response.text) == {}
    assert len(scoring_calls(server)) == 1
    assert len({choice["text"] for choice in response.json()["choices"]}) == 3
