"""Thinking first (S9) and a schema's fields (C8), on `thinker`."""

import pytest

from tests.support import thinking

SPELLING = thinking.Spelling("<think>", "</think>", space="\n", then="\n\n")


@pytest.fixture(autouse=True)
def _only_thinker(setup):
    if setup.model != "thinker" or setup.family == "ollama":
        pytest.skip("this needs a model that thinks, and a server that scores any token")


@pytest.mark.parametrize("name", thinking.THOUGHTS)
def test_options_are_scored_after_the_sampled_thought(bench, name):
    thinking.check_thinking(bench, SPELLING, name, {})


def test_a_decision_after_a_thought(bench):
    thinking.check_deciding_after_a_thought(bench, SPELLING, {})


def test_a_begun_answer_follows_the_thought(bench):
    messages, options = [*thinking.SNOW, {"role": "assistant", "content": "Yes, snow is"}], [" cold", " Paris"]
    reply = bench.proxy.post("/v1/choices", json={"messages": messages, "options": options, "think": True}).json()
    prompt = bench.oracle.encode(bench.oracle.render({"messages": thinking.SNOW}) + "<think>")
    true = thinking.after_thought(bench.oracle, SPELLING, prompt, reply["thoughts"][0], options, "Yes, snow is")
    assert [option["logprob"] for option in reply["options"]] == pytest.approx(true, abs=1e-3)


def test_thinking_cannot_be_asked_for_and_turned_off(bench):
    asked = {"messages": thinking.SNOW, "options": ["Yes"], "think": True, "reasoning_effort": "none"}
    assert bench.proxy.post("/v1/choices", json=asked).json()["error"]["param"] == "think"


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "stream"])
@pytest.mark.parametrize("name", thinking.FIELDS)
def test_fields_have_their_true_probabilities(bench, name, stream):
    thinking.check_fields(bench, name, stream, against_space=-8)  # a thought needs its line breaks
