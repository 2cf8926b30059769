"""Each is a 400 that names its field, and none reaches the server. Without logprobs, most are the server's to judge."""

import pytest

from tests.support.wire import CHAT, LEGACY

HELLO = [{"role": "user", "content": "Hello"}]


def refusal(proxy, server, path, status=400, **content):
    response = proxy.post(path, **content)
    assert response.status_code == status, response.text
    assert not {call.path for call in server.received} - {"/tokenize"}
    error = response.json()["error"]
    assert error.keys() - {"clause", "remedy"} == {"message", "type", "param", "code"}
    return error


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b'{"prompt": NaN}', b'{"prompt": "\\ud800"}', b"\xff", b"[" * 10**5]
)
def test_malformed_json(proxy, server, body):
    assert refusal(proxy, server, LEGACY, content=body)["code"] == "invalid_json"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("prompt", value) for value in (None, "", [], [[]], [""], 5, [1, "a"], [True], [1.0], [-1], [[1], [10**6]])),
        ("prompt", "x" * 10**6),
        ("prompt", [1] * 1024),
        ("prompt", ["a"] * 5000),
        *(("max_tokens", value) for value in (-1, "five", 1.5, 1024, 2**63)),
        *(("logprobs", value) for value in (1001, -1, "all")),
        *(("temperature", value) for value in (-0.1, 250, "hot")),
        *(("logit_bias", value) for value in ({"1": 101}, {"1": "a"}, {"1": True}, {"-1": 1}, {"5": 1, "05": 2}, 7)),
        ("top_p", 1.5),
        ("top_k", -2),
        ("n", 0),
        ("n", 129),
        ("seed", 2**63),
        ("stop", 5),
        ("logprob_token_ids", [1]),
        ("logprobs_timing", "soon"),
        ("stop_token_ids", [10**6]),
        ("presence_penalty", 3),
        ("echo", "maybe"),
        ("logprobs_mode", "processed"),
        ("response_format", {"type": "json_schema"}),
        ("model", 5),
    ],
    ids=lambda value: str(value)[:24],
)
def test_completion_field(proxy, server, name, value):
    asking = {} if name == "logprob_token_ids" else {"logprobs": 0}
    error = refusal(proxy, server, LEGACY, json={"prompt": "Hi", **asking, name: value})
    assert error["param"] == name
    assert name in error["message"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": "Hi"}, "messages"),
        ({"messages": ["Hi"]}, "messages[0]"),
        ({"messages": [{"content": "Hi"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": 5}], "logprobs": True}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": "x y " * 1000}], "logprobs": True}, "messages"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logprobs": 2}, "logprobs"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"tool_choice": "required", "logprobs": True}, "tool_choice"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "add_generation_prompt"),
        ({"prompt_logprobs": 1, "stream": True}, "prompt_logprobs"),
    ],
)
def test_chat_field(proxy, server, fields, param):
    assert refusal(proxy, server, CHAT, json={"messages": HELLO} | fields)["param"] == param


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("input_ids", [5]),
        ("logprob_start_len", 99),
        ("sampling_params", {"n": 2}),
        ("stop_regex", "a"),
        ("truncate_prompt_tokens", 2),
        ("use_beam_search", True),
        ("best_of", 3),
        ("suffix", "."),
    ],
)
def test_a_field_that_would_be_dropped_or_do_harm_is_refused(proxy, server, name, value):
    error = refusal(proxy, server, LEGACY, json={"prompt": "Hi", "logprobs": 0, name: value})
    assert (error["code"], error["param"]) == ("unsupported_by_backend", name)
    assert "(clause F" in error["message"]


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        *((LEGACY, {"prompt": prompt}, "prompt") for prompt in ("", [], [[]], [-1], [[1], [10**6]], [1, "1000000"])),
        (LEGACY, {"prompt": "Hi", "top_k": 2**31}, "top_k"),
        (LEGACY, {"prompt": "Hi", "seed": 2**63}, "seed"),
        (LEGACY, {"prompt": "Hi", "n": 10**6}, "n"),
        (LEGACY, {"prompt": "Hi", "stop_token_ids": ["1000000"]}, "stop_token_ids"),
        (CHAT, {"messages": HELLO, "input_ids": [10**6]}, "input_ids"),
        ("/generate", {"input_ids": [[1], [10**6]]}, "input_ids"),
        ("/generate", {"text": "Hi", "sampling_params": [{"stop_token_ids": [10**6]}]}, "stop_token_ids"),
        ("/generate", {"text": "Hi", "sampling_params": {"top_k": 2**31}}, "top_k"),
        ("/generate", {"text": "Hi", "return_logprob": True, "token_ids_logprob": [10**6]}, "token_ids_logprob"),
        ("/encode", {"input_ids": [10**6]}, "input_ids"),
    ],
)
def test_what_could_end_the_server_is_never_relayed(proxy, server, path, fields, param):
    assert refusal(proxy, server, path, json=fields)["param"] == param


def test_bias_errors_give_the_size_or_the_split(proxy, server, tiny):
    def message(bias):
        return refusal(proxy, server, LEGACY, json={"prompt": "Hi", "logit_bias": bias})["message"]

    assert str(len(tiny.pieces)) in message({"99999": 1})
    assert str(len(tiny.pieces)) in message([0, 1])
    assert f"{tiny.token(' cat')} ' cat', {tiny.token(' food')} ' food'" in message({" cat food": 1})


def test_deep_nesting(proxy, server):
    body = b'{"prompt": "Hi", "extra": ' + b"[" * 300 + b"]" * 300 + b"}"
    assert refusal(proxy, server, LEGACY, content=body)["param"] == "extra"


def test_an_unknown_model_lists_the_served_ones(proxy, server):
    error = refusal(
        proxy, server, CHAT, 404, json={"messages": HELLO, "model": "openai-community/gpt2", "logprobs": True}
    )
    assert (error["code"], "'tiny'" in error["message"]) == ("model_not_found", True)


@pytest.mark.parametrize(("path", "status"), [("/server_info", 404), ("/flush_cache", 404), ("/v1/models", 405)])
def test_only_listed_routes_exist(proxy, server, path, status):
    assert refusal(proxy, server, path, status, json={})["code"] == "unknown_route"


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": "a", "messages": HELLO}, "prompt"),
        ("/tokenize", {"messages": [5]}, "messages[0]"),
        ("/detokenize", {"tokens": [10**6]}, "tokens"),
        ("/detokenize", {"tokens": "a"}, "tokens"),
    ],
)
def test_tokenizer_routes(proxy, server, path, body, param):
    assert refusal(proxy, server, path, json=body)["param"] == param
