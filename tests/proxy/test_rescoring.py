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


def test_a_rescored_stream_of_512_tokens_costs_13_calls_and_linear_tokens(proxy, server, tiny):
    request = request_for(512)
    response = proxy.post(LEGACY, json=request)
    assert response.headers["x-logparity-repairs"] == "rebuild, rescore"
    assert violations(tiny, request, response.text) == {}

    calls = scoring_calls(server)
    assert (len(server.received), len(calls)) == (1 + 13, 13)
    assert sum(len(body["input_ids"]) - body["logprob_start_len"] for body in calls) == 512 + 13  # not from the cache
    assert sum(len(body["input_ids"]) for body in calls) < 4 * 512  # sent; token by token would be 256 * 512


def test_a_rescored_stream_keeps_flowing(proxy):
    chunks = [chunk["choices"][0] for chunk in events(proxy.post(LEGACY, json=request_for(200)).text)[:-1]]
    assert len(chunks[0]["logprobs"]["tokens"]) == 1
    assert any(choice["text"] and not choice["logprobs"]["tokens"] for choice in chunks[136:])


def test_the_first_entries_arrive_while_the_server_generates(proxy, server):
    server.pause = 0.01
    with proxy.stream("POST", LEGACY, json=request_for(900)) as response:
        parts = response.iter_text()
        assert events(next(parts))[0]["choices"][0]["logprobs"]["token_logprobs"]
        assert server.running


def test_without_a_prefix_cache_the_text_flows_and_one_call_follows(tiny):
    server, request = SimulatedSglang(tiny, disable_radix_cache=True), request_for(40)
    with in_thread(server) as url, proxy_in_thread(url) as proxy:
        server.reset()
        response = proxy.post(LEGACY, json=request)
    assert violations(tiny, request, response.text) == {}
    assert len(scoring_calls(server)) == 1
    counts = [len(chunk["choices"][0]["logprobs"]["tokens"]) for chunk in events(response.text)[:-1]]
    assert len(counts) > 10
    assert (set(counts[:-1]), counts[-1]) == ({0}, 40)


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
        assert "cookie" not in call.headers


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
