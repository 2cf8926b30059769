"""`/v1/choices` against float32 transformers."""

import string

import pytest

from tests.support.choices import assert_right
from tests.support.judge import violations
from tests.support.wire import LEGACY

_QUESTION = {"role": "user", "content": "Is water wet? Answer yes or no."}
_STORY = "The committee met on Tuesday to discuss the budget, and after a long debate it decided to wait. " * 4
REQUESTS = {
    "24 letters": {"prompt": "Pick a letter.\nAnswer:\n", "options": list(string.ascii_uppercase[:24])},
    "trailing space": {"prompt": "The capital of France is ", "options": ["Paris", "London"]},
    "inside a word": {"prompt": "The capital of France is Par", "options": ["is", "ma", "ty town"]},
    "only some merge": {"prompt": "The answer is ", "options": ["42", "yes", "(none)"]},
    "one extends another": {
        "prompt": "I bought some",
        "options": [" cat", " cat food", " cat litter"],
        "terminator": ".",
    },
    "emoji and CJK": {"prompt": "Sign: 你", "options": ["好", "们", "🦙", " 🙂"]},
    "long prompt": {"prompt": _STORY + "It met on ", "options": ["Tuesday", "Friday morning"]},
    "no shared token": {"prompt": "Th", "options": ["e end", "is"]},
    "chat": {"messages": [_QUESTION], "options": ["Yes", "No", " maybe so"]},
    "chat, begun": {"messages": [_QUESTION, {"role": "assistant", "content": "I think "}], "options": ["so", "not"]},
}


@pytest.mark.parametrize("name", REQUESTS)
def test_choices(target, proxy, oracle, name):
    request = REQUESTS[name]
    if "messages" in request and "chat" in target.lacks:
        pytest.skip("the model has no chat template")
    response = proxy.post("/v1/choices", json=request)
    if response.status_code != 200:
        assert target.lacks & {"scores", "values", "echoed fragments"}, response.text
        assert response.json()["error"]["code"] == "unsupported_by_backend"
        assert name != "trailing space" or "scores" in target.lacks or "values" in target.lacks
        pytest.skip("refused, as this target may")
    assert_right(oracle, request, response.json(), target.tolerance)


def test_echoed_prompts_that_share_a_prefix(target, proxy, oracle):
    if target.lacks & {"scores", "values"} or target.simulated or "logits" in target.name:
        pytest.skip("this target scores only token by token, or not at all")
    context = oracle.encode(_STORY[:200])
    prompts = [context + oracle.encode(ending) for ending in (" yes", " no way", " no thanks")] + [context, context[:3]]
    request = {"prompt": prompts, "echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
    response = proxy.post(LEGACY, json=request)
    assert violations(oracle, request, response.text, target.tolerance) == {}
