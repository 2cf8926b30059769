"""What asks for no values is the server's to answer, and so is all of a reply but its entries (F7, F8)."""

import orjson
import pytest
from starlette.responses import PlainTextResponse, StreamingResponse

from tests.resilience.asking import GREEDY, PLAIN_CHAT, is_ours, is_right
from tests.support.mock_vllm import NAME, answer, true_value
from tests.support.wire import CHAT, LEGACY, events

ON_A_GPU = 'vllm:cache_config_info{block_size="16",enable_prefix_caching="True"} 1'
VALUES = PLAIN_CHAT | {"logprobs": True, "max_tokens": 2}


def sent_to(server, path):
    return [call.body for call in server.received if call.path == path]


def adding(server, change):
    """Has `change` alter each document of a chat reply."""

    async def override(call):
        if call.path != CHAT:
            return None
        response = await server._respond(call)
        if not call.body.get("stream"):
            return answer(change(orjson.loads(response.body)))
        *sent, _ = events(b"".join([part async for part in response.body_iterator]).decode())
        written = [b"data: %s\n\n" % orjson.dumps(change(event)) for event in [{"choices": []}, *sent]]
        return StreamingResponse(iter([*written, b"data: [DONE]\n\n"]))

    server.override = override


@pytest.mark.parametrize(
    "fields",
    [
        {"use_beam_search": True, "n": 2, "temperature": 0},
        {"truncate_prompt_tokens": 2, "not_yet_invented": {"a": None}},
        {"max_tokens": 2.0, "seed": None, "temperature": 250},
        {"stream_options": {"include_usage": True}},
    ],
)
def test_a_request_for_no_values_reaches_the_server_as_it_is(start, server, fields):
    proxy, asked = start(server, canary_interval=0), PLAIN_CHAT | fields | {"model": NAME}
    server.received.clear()
    server.override = lambda call: _returning(answer({"choices": [{"finish_reason": "abort"}], "own": 1}), call)
    assert proxy.post(CHAT, json=asked).json() == {"choices": [{"finish_reason": "abort"}], "own": 1}
    assert sent_to(server, CHAT) == [asked]


async def _returning(response, call):
    return response if call.path == CHAT else None


@pytest.mark.parametrize("asking", [{"logprobs": 1}, {"logprobs": "true"}, {"n_probs": 1}, {"prompt_logprobs": 0}])
def test_no_way_to_ask_for_values_is_relayed(start, server, asking):
    assert start(server).post(CHAT, json=PLAIN_CHAT | asking).headers["x-logparity-repairs"] == "rebuild"


def test_an_echo_in_chat_brings_no_values(start, server):
    proxy = start(server, canary_interval=0)
    assert proxy.post(CHAT, json=PLAIN_CHAT | {"echo": True}).is_success
    assert sent_to(server, CHAT)[-1]["top_logprobs"] is None


@pytest.mark.parametrize("stream", [False, True])
def test_fields_that_nobody_has_invented_are_kept(start, server, stream):
    def change(reply):
        choices = [choice | {"on_choice": [1], "empty": None} for choice in reply["choices"]]
        return reply | {"id": "theirs", "choices": choices, "on_top" if choices else "apart": {"a": 1}}

    proxy = start(server, canary_interval=0)
    adding(server, change)
    response = proxy.post(CHAT, json=VALUES | {"stream": stream})
    sent = events(response.text)[:-1] if stream else [response.json()]
    assert {reply["id"] for reply in sent} == {"theirs"}
    assert (sent[-1]["on_top"], sent[0].get("apart")) == ({"a": 1}, {"a": 1} if stream else None)
    assert sent[-1]["choices"][0].items() >= {"empty": None}.items()
    assert sent[-1]["choices"][0]["on_choice"] == [1]


def test_such_a_field_with_values_is_refused_by_its_name(start, server):
    proxy = start(server, canary_interval=0)
    adding(server, lambda reply: reply | {"draft_logprobs": [-0.5]})
    assert proxy.post(CHAT, json=VALUES).json()["error"]["param"] == "draft_logprobs"


@pytest.mark.parametrize(
    ("path", "fields", "name"),
    [
        ("/api/chat", {"LogProbs": True}, "logprobs"),
        ("/completion", {"n_probs": 2}, "n_probs"),
        ("/generate", {"inputs": "Hi", "parameters": {"details": True}}, "details"),
    ],
)
def test_another_route_is_relayed_only_without_values(start, server, path, fields, name):
    async def override(call):
        return answer({"own": True}, 201) if call.path == path else None

    proxy, server.override = start(server), override
    assert proxy.post(path, json=fields).json()["error"]["param"] == name
    assert not sent_to(server, path)
    assert proxy.post(path, json={"inputs": "Hi"}).status_code == 201
    assert start(server, scoring=False).post(path, json={"inputs": "Hi", "unknown": 1}).status_code == 400


@pytest.mark.parametrize("path", ["/sleep", "/v1/load_lora_adapter", "/lora-adapters", "/api/pull", "/abort_request"])
def test_routes_that_change_the_server_stay_closed(start, server, path):
    assert start(server).post(path, json={}).json()["error"]["code"] == "unknown_route"


def test_each_event_of_generate_has_all_ids_and_values_so_far(start, server):
    asked = {"input_ids": [5], "sampling_params": {"max_new_tokens": 3}, "return_logprob": True, "stream": True}
    *sent, _ = events(start(server).post("/generate", json=asked | {"image_data": [], "rid": "mine"}).text)
    counts = [event["meta_info"]["completion_tokens"] for event in sent]  # events that come at once are joined
    for count, event in zip(counts, sent, strict=True):
        assert (event["text"], event["output_ids"], event["meta_info"]["id"]) == (
            " w300" * count,
            [300] * count,
            "mine",
        )
        assert event["meta_info"]["output_token_logprobs"] == [[pytest.approx(true_value()), 300, None]] * count
    assert counts in ([1, 2, 3], [2, 3])


def test_a_batch_of_conversations_has_a_choice_for_each(start, server):
    conversations = [[{"role": "user", "content": text}] for text in ("Hi", "Hello")]
    reply = start(server).post(f"{CHAT}/batch", json=VALUES | {"messages": conversations}).json()
    assert (reply["usage"]["prompt_tokens"], [choice["index"] for choice in reply["choices"]]) == (7, [0, 1])
    values = [entry["logprob"] for choice in reply["choices"] for entry in choice["logprobs"]["content"]]
    assert values == pytest.approx([true_value()] * 4)


def on_a_gpu(server):
    async def override(call):
        return PlainTextResponse(ON_A_GPU) if call.path == "/metrics" else None

    server.override = override
    return server


@pytest.mark.parametrize("asking", [{}, {"logprobs": 1}])
def test_a_bias_that_would_end_a_gpu_never_reaches_it(start, server, asking):
    proxy = start(on_a_gpu(server))
    asked = {"prompt": [5, 6], "logit_bias": dict.fromkeys(map(str, range(2000)), -1)} | asking
    assert proxy.post(LEGACY, json=asked).json()["error"]["param"] == "logit_bias"
    assert not any(map(is_ours, server.received))


def test_a_long_prompt_is_not_rescored_whole_on_a_gpu(start, server):
    asked = GREEDY | {"prompt": [5, 6] * 200, "max_tokens": 60, "response_format": {"type": "json_object"}}
    response = start(on_a_gpu(server)).post(LEGACY, json=asked)
    assert (is_right(response, asked), response.headers["x-logparity-repairs"]) == (True, "rebuild, rescore")
    assert not any("prompt_logprobs" in call.body for call in server.received if is_ours(call))


def test_no_cache_outlives_an_update(start, server):
    proxy, salts = start(server, pass_through=["/update_weights"]), []
    for _ in range(3):
        proxy.post(LEGACY, json=GREEDY | {"cache_salt": "mine"})
        salts.append(next(call.body["cache_salt"] for call in reversed(server.received) if is_ours(call)))
        proxy.post("/update_weights")
    assert (len(set(salts)), {salt[-4:] for salt in salts}) == (3, {"mine"})


@pytest.mark.parametrize(
    ("status", "schema", "salts"),
    [
        (404, ["return_tokens_as_token_ids"], 1),
        (404, ["return_tokens_as_token_ids", "/v1/load_lora_adapter"], 3),
        (404, ["a gateway's own"], 3),
        (404, None, 3),
        (405, ["return_tokens_as_token_ids"], 3),
        (403, ["return_tokens_as_token_ids"], 3),
    ],
)
def test_requests_share_an_adapters_cache_only_if_it_cannot_be_loaded_anew(start, server, status, schema, salts):
    async def with_adapter(call):
        base = {"id": NAME, "root": NAME, "owned_by": "vllm", "max_model_len": server.context}
        replies = {
            "/v1/models": answer({"data": [base, base | {"id": "policy", "parent": NAME}]}),
            "/v1/load_lora_adapter": answer({"detail": "No"}, status),
            "/openapi.json": schema and answer(schema),
        }
        return replies.get(call.path)

    server.override, server.models_of = with_adapter, lambda key: [NAME, "policy"]
    proxy = start(server, canary_interval=0, audit_rate=0)
    for _ in range(3):
        assert is_right(proxy.post(LEGACY, json=GREEDY | {"model": "policy"}), GREEDY)
    calls = [call.body for call in server.received if call.path == LEGACY and call.body["model"] == "policy"]
    assert len({body["cache_salt"] for body in calls}) == salts


@pytest.mark.parametrize(("owner", "is_relayed"), [({"owned_by": "someone"}, True), ({}, False)])
def test_no_prompt_is_relayed_to_what_may_be_mlx_lm(start, server, owner, is_relayed):
    async def listing(call):
        return answer({"data": [{"id": NAME, **owner}]}) if call.path == "/v1/models" else None

    server.override = listing
    start(server, backend="openai").post(LEGACY, json={"prompt": ["a", "b"], "max_tokens": 1})
    assert (["a", "b"] in [body["prompt"] for body in sent_to(server, LEGACY)]) == is_relayed


@pytest.mark.parametrize(
    ("fields", "param"), [({"max_tokens": 100}, "max_tokens"), ({"prompt": "a" * 100, "max_tokens": 1}, "prompt")]
)
def test_what_is_too_long_for_the_server_is_named(start, server, fields, param):
    server.context = 100
    error = start(server).post(LEGACY, json={"prompt": "a"} | fields).json()["error"]
    assert (error["code"], error["param"]) == ("context_length_exceeded", param)
