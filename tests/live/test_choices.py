"""`/v1/choices` against float32 transformers."""

import pytest

from tests.live.cases import CHOICES, STORY
from tests.live.verifying import verify_choices
from tests.support.judge import violations
from tests.support.wire import LEGACY


@pytest.mark.parametrize("name", CHOICES)
def test_choices(target, proxy, oracle, name):
    verify_choices(target, proxy, oracle, name)


def test_echoed_prompts_that_share_a_prefix(target, proxy, oracle):
    if not target.scores or target.simulated or "logits" in target.name:
        pytest.skip("this target scores only token by token, or not at all")
    context = oracle.encode(STORY[:200])
    prompts = [context + oracle.encode(ending) for ending in (" yes", " no way", " no thanks")] + [context, context[:3]]
    request = {"prompt": prompts, "echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
    response = proxy.post(LEGACY, json=request)
    assert violations(oracle, request, response.text, target.tolerance) == {}
