"""What the proxy does not need to understand reaches the server, and comes back, untouched."""

import pytest

from tests.live.cases import FORCED_CALL, SCHEMA
from tests.support.wire import CHAT, LEGACY, reply_of

HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 3, "temperature": 0}
IMAGE = {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]}
CALL = {"id": "c1", "type": "function", "function": {"name": "get_weather", "arguments": "{}"}}


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_without_logprobs_is_relayed(proxy, server, stream):
    request = HELLO | FORCED_CALL | {"response_format": SCHEMA, "vendor_field": {"a": [1]}, "model": "tiny"}
    response = proxy.post(CHAT, json=request | {"stream": stream})
    assert response.headers["x-logparity-repairs"] == "none"
    assert [call.body for call in server.received] == [request | {"stream": stream}]
    assert reply_of({"stream": stream}, response.text)["choices"][0]["message"]["content"] == "from the server"


def test_a_relayed_text_bias_becomes_ids(proxy, server, tiny):
    response = proxy.post(LEGACY, json={"prompt": "Hi", "logit_bias": {" cat": 5}})
    assert response.headers["x-logparity-repairs"] == "rewrite-bias"
    assert server.received[0].body["logit_bias"] == {str(tiny.token(" cat")): 5}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("fields", [FORCED_CALL, IMAGE, {"vendor_field": 1}, {"reasoning_effort": "low"}])
def test_the_servers_message_travels_beside_the_entries(proxy, server, fields, stream):
    server.parse = lambda text: {"role": "assistant", "content": None, "reasoning_content": text, "tool_calls": [CALL]}
    request = HELLO | fields | {"logprobs": True, "stream": stream}
    response = proxy.post(CHAT, json=request)
    assert server.bodies(CHAT)[0].items() >= fields.items()
    assert ("replay-stream" in response.headers["x-logparity-repairs"]) == stream
    reply = reply_of(request, response.text)
    message = reply["choices"][0]["message"]
    entries = reply["choices"][0]["logprobs"]["content"]
    pieces = [bytes(entry["bytes"] or entry["token"].encode()) for entry in entries]  # it shows special tokens
    assert (len(pieces), message["reasoning_content"]) == (3, b"".join(pieces).decode(errors="replace"))
    assert message["tool_calls"][0]["function"] == CALL["function"]
    assert reply["system_fingerprint"] == "simulated"


def test_a_plain_message_that_its_tokens_do_not_spell_is_an_error(proxy, server, tiny):
    words = {"logit_bias": {str(tiny.token(" cat")): 100}}
    response = proxy.post(CHAT, json=HELLO | words | {"logprobs": True, "vendor_field": 1})
    assert (response.status_code, "(clause C2)" in response.json()["error"]["message"]) == (502, True)


def test_beside_special_tokens_such_a_message_is_flagged(proxy, server, tiny):
    marks = {"logit_bias": {str(tiny.tokenizer.bos_token_id): 100}}
    reply = proxy.post(CHAT, json=HELLO | marks | {"logprobs": True, "vendor_field": 1}).json()
    assert (reply["choices"][0]["message"]["content"], reply["logparity"]) == ("from the server", {"inexact": ["C7"]})


@pytest.mark.parametrize(
    ("fields", "clause"),
    [
        (IMAGE | {"temperature": 0.5}, "V1"),
        (IMAGE | {"prompt_logprobs": 0}, "C5"),
        ({"include_reasoning": False}, "C3"),
    ],
)
def test_what_cannot_be_measured_again_is_refused(proxy, server, fields, clause):
    error = proxy.post(CHAT, json=HELLO | {"logprobs": True} | fields).json()["error"]
    assert (error["code"], f"(clause {clause})" in error["message"]) == ("unsupported_by_backend", True)
    assert not server.received


def test_models_are_listed_and_found(proxy):
    assert [card["id"] for card in proxy.get("/v1/models").json()["data"]] == ["tiny", "pirate"]
    assert proxy.get("/v1/models/tiny").json()["owned_by"] == "sglang"


def test_the_vocabulary_has_an_etag(proxy):
    tag = proxy.get("/vocabulary").headers["etag"]
    assert proxy.get("/vocabulary", headers={"if-none-match": f'"other", W/{tag}'}).status_code == 304
    assert proxy.get("/vocabulary", headers={"if-none-match": '"other"'}).status_code == 200


def test_capabilities_tell_native_from_repaired_from_refused(proxy):
    model = proxy.get("/capabilities").json()["models"][0]
    assert (model["id"], model["backend"], model["backend_version"]) == ("tiny", "sglang", "1.0.1")
    assert model["clauses"]["B1"]["status"] == "native"
    assert model["clauses"]["V1"]["status"] == "repaired"
    assert "temperature" in model["clauses"]["V1"]["detail"]
