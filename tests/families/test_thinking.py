"""Thinking first (S9) and a schema's fields (C8), in the families' own formats."""

import pytest

from tests.families.cases import thinking as switched
from tests.support import thinking

SPELLINGS = {
    "channels": thinking.Spelling(
        "<|channel|>analysis<|message|>", "<|end|>", then="<|start|>assistant<|channel|>final<|message|>"
    ),
    "opener": thinking.Spelling("<think>", "</think>", space="\n", then="\n\n"),
    "gemma": thinking.Spelling("<|channel>thought", "<channel|>", space="\n"),
    "mistral": thinking.Spelling("[THINK]", "[/THINK]"),
}


@pytest.fixture
def spelling(setup):
    return SPELLINGS.get(setup.model) or pytest.skip("its way with a thought is another family's, or it has none")


@pytest.mark.parametrize("name", thinking.THOUGHTS)
def test_options_are_scored_after_the_sampled_thought(spelling, bench, name):
    if (bench.setup.model, name) == ("mistral", "with an effort"):
        pytest.skip("its template reads no effort")
    thinking.check_thinking(bench, spelling, name, switched(bench.family, True) if bench.family.switches else {})


def test_a_decision_after_a_thought(spelling, bench):
    switches = switched(bench.family, True) if bench.family.switches else {}
    thinking.check_deciding_after_a_thought(bench, spelling, switches)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "stream"])
@pytest.mark.parametrize("name", thinking.FIELDS)
def test_fields_have_their_true_probabilities(setup, bench, name, stream):
    if setup.model != "channels":
        pytest.skip("the oracle reads only arguments in JSON")
    if (setup.server, name) == ("sglang", "a forced call"):
        pytest.skip("the server's parser misses the call that its own grammar has forced")
    thinking.check_fields(bench, name, stream, against_space=-100)
