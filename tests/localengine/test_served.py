"""Grammars and options, through the proxy. The model is tiny and random, so only a grammar can make it write JSON."""

import json
from contextlib import ExitStack

import jsonschema
import pytest
import torch
import transformers

from logparity._server.settings import ServeSettings
from logparity_contract.errors import SetupError
from logparity_engine.packed import PackedNetwork
from tests.localengine.support import BATCHED, tiny, true_logprobs
from tests.support.oracle import SMOL
from tests.support.serving import proxy_in_process, proxy_in_thread

pytestmark = pytest.mark.model
SEVEN = 39  # in SmolLM2's vocabulary
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Köln 🦙"]}, "floors": {"type": "integer", "minimum": 1, "maximum": 99}},
    "required": ["city", "floors"],
    "additionalProperties": False,
}


def format_for(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


@pytest.fixture(scope="module")
def model():
    return tiny(vocab_size=49_152 + 37)  # wider than its tokenizer, as many are


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def complete(folder):
    with proxy_in_thread(model=folder, device="cpu", cache_tokens=300) as client:
        yield lambda **body: client.post(
            "/v1/completions", json={"prompt": [5, 6], "max_tokens": 200, "seed": 0} | body
        )


def test_a_schema_shapes_the_text_and_not_the_values(complete, model):
    choices = complete(response_format=format_for(SCHEMA), n=3, logprobs=0, return_token_ids=True).json()["choices"]
    assert len({choice["text"] for choice in choices}) == 3
    for choice in choices:
        jsonschema.validate(json.loads(choice["text"]), SCHEMA)
        assert choice["finish_reason"] == "stop"
        ids = choice["token_ids"]
        truth = true_logprobs(model, [5, 6, *ids])[range(1, len(ids) + 1), ids]
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(truth.tolist(), abs=1e-4)


def test_sampling_values_show_the_grammar(complete):
    reply = complete(response_format=format_for({"const": 7}), logprobs=5, logprobs_mode="sampling").json()
    assert reply["choices"][0]["logprobs"]["top_logprobs"] == [{"7": 0}, {"<|im_end|>": 0}]


@pytest.mark.parametrize(
    ("fields", "tokens"),
    [({"min_tokens": 3}, ["7", " ", " ", "<|im_end|>"]), ({"ignore_eos": True}, ["7", *["<|im_end|>"] * 4])],
)
def test_a_reply_goes_on_after_its_json_where_it_must(complete, fields, tokens):
    (choice,) = complete(response_format=format_for({"const": 7}), logprobs=0, max_tokens=5, **fields).json()["choices"]
    assert (choice["logprobs"]["tokens"], json.loads(choice["text"])) == (tokens, 7)


def test_json_object(complete):
    (choice,) = complete(response_format={"type": "json_object"}, logit_bias={"}": 100, "{": 100}).json()["choices"]
    assert json.loads(choice["text"]) == {}


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"response_format": {"type": "yaml"}}, "response_format", "'yaml'"),
        ({"response_format": format_for({"type": "colour"})}, "response_format", "colour"),
        ({"response_format": format_for({"$ref": "#/$defs/gone"})}, "response_format", "gone"),
        (
            {"response_format": format_for({"uniqueItems": True, "x-guidance": {"lenient": True}})},
            "response_format",
            "uniqueItems",
        ),
        ({"response_format": format_for({"pattern": "a(b"})}, "response_format", "unclosed group"),
        (
            {"response_format": format_for({"const": 7}), "min_tokens": 5, "stop_token_ids": [SEVEN]},
            "min_tokens",
            "forbids every token",
        ),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools", "does not honour"),
        ({"regex": "a+"}, "regex", "does not honour"),
        ({"max_tokens": 299}, "max_tokens", "300 tokens"),
    ],
)
def test_refusals_name_their_cause(complete, body, param, words):
    response = complete(**body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert words in response.json()["error"]["message"]


def test_dtype_reaches_the_model(folder, complete):
    body = {"prompt": [5, 6, 7, 8], "echo": True, "logprobs": 0, "max_tokens": 0}
    with proxy_in_thread(model=folder, dtype="bfloat16") as client:
        replies = client.post("/v1/completions", json=body), complete(**body)
    half, full = (reply.json()["choices"][0]["logprobs"]["token_logprobs"][1:] for reply in replies)
    assert half == pytest.approx(full, abs=0.2)
    assert half != pytest.approx(full, abs=1e-4)


def test_a_rollout_and_its_score_are_the_same_floats(complete):
    (rollout,) = complete(max_tokens=40, logprobs=5, return_token_ids=True, cache_salt="a").json()["choices"]
    asked = {"prompt": [5, 6, *rollout["token_ids"]], "echo": True, "max_tokens": 0, "logprobs": 5, "cache_salt": "b"}
    (scored,) = complete(**asked).json()["choices"]
    for name in ("token_logprobs", "top_logprobs"):
        assert scored["logprobs"][name][2:] == rollout["logprobs"][name]


def test_capabilities_say_whether_the_bits_are_fixed(folder, tmp_path):
    tiny("qwen2_moe", vocab_size=49_152, **BATCHED["qwen2_moe"]).save_pretrained(tmp_path)
    found = []
    for model in (folder, str(tmp_path)):
        with proxy_in_thread(model=model, tokenizer=folder, cache_tokens=50) as client:
            found += client.get("/capabilities").json()["models"]
    assert [model["invariant"] for model in found] == [True, False]
    assert "variance" not in found[0]
    assert "softmax" in found[1]["variance"]


@pytest.mark.parametrize("is_scorer", [False, True])
def test_health_fails_once_the_device_is_lost(folder, monkeypatch, is_scorer):
    def illegal_access(*_, **__):
        raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")

    with ExitStack() as stack:
        settings = {"model": folder}
        if is_scorer:  # the upstream is a process of its own, so that it keeps its device
            upstream = stack.enter_context(proxy_in_process("--model", folder, "--cache-tokens", 300))
            settings |= {"upstream": upstream, "scorer": "local"}
        client = stack.enter_context(proxy_in_thread(cache_tokens=300, **settings))
        assert client.get("/healthz").status_code == 200
        monkeypatch.setattr(PackedNetwork, "compute", illegal_access)
        monkeypatch.setattr(torch, "ones", illegal_access)
        asked = {"prompt": "A new prompt", "options": [" a", " b"]}
        assert [client.post("/v1/choices", json=asked).status_code for _ in range(2)] == [502, 503]
        for path in ("/healthz", "/readyz"):
            response = client.get(path)
            assert response.status_code == 503
            assert "only a restart" in response.json()["error"]["message"]


def test_engine_options_do_not_go_with_an_upstream():
    with pytest.raises(SetupError, match="are for the engine"):
        ServeSettings(upstream="http://127.0.0.1:1", dtype="float16")
