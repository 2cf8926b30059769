"""`field_probabilities` at its edges (C8), on a tiny random model. The zoo holds its values against the truth."""

import json

import pytest

from tests.support.serving import proxy_in_thread
from tests.support.wire import CHAT, LEGACY

_SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "boolean"}, "b": {"enum": [1, 10]}},
    "required": ["a", "b"],
    "additionalProperties": False,
}
ASKED = {
    "messages": [{"role": "user", "content": "Hi"}],
    "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": _SCHEMA}},
    "field_probabilities": True,
    "logit_bias": {" ": -100, "\n": -100, "\t": -100, "\r": -100},
    "seed": 0,
}


@pytest.fixture(scope="module")
def proxy(tiny):
    with proxy_in_thread(model=tiny.name, device="cpu") as client:
        yield client


def test_each_choice_has_its_own_fields_without_asking_for_logprobs(proxy):
    response = proxy.post(CHAT, json=ASKED | {"n": 8, "temperature": 5})
    assert "score-options" in response.headers["x-logparity-repairs"]
    written = set()
    for choice in response.json()["choices"]:
        values = {field["pointer"][1:]: field["value"] for field in choice["field_probabilities"]}
        assert (values, choice["logprobs"]) == (json.loads(choice["message"]["content"]), None)
        written.add(choice["message"]["content"])
    assert len(written) > 1


def test_a_reply_that_is_cut_has_the_fields_that_are_whole(proxy):
    whole = proxy.post(CHAT, json=ASKED).json()
    for limit in range(1, whole["usage"]["completion_tokens"]):
        (choice,) = proxy.post(CHAT, json=ASKED | {"max_tokens": limit}).json()["choices"]
        text = choice["message"]["content"]
        count = ("true" in text or "false" in text) + text.endswith("}")
        assert choice["field_probabilities"] == whole["choices"][0]["field_probabilities"][:count], text


@pytest.mark.parametrize(
    ("path", "asked"),
    [
        (CHAT, ASKED | {"response_format": {"type": "json_object"}}),
        (LEGACY, {"prompt": "a", "field_probabilities": True}),
        ("/v1/responses", {"input": "a", "field_probabilities": True}),
    ],
)
def test_it_is_refused_where_it_would_do_nothing(proxy, path, asked):
    assert proxy.post(path, json=asked).json()["error"]["param"] == "field_probabilities"
