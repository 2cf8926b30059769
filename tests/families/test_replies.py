"""Chat and Responses on each family, whole and streamed, against float32 transformers and the bare server."""

import pytest

from tests.families.cases import GROUPS, chat, endings
from tests.families.scripts import OCTOPUS, TOOLS, WEATHER
from tests.families.verifying import STREAM, Trial, assert_none
from tests.zoo.reading import said_in


@pytest.mark.parametrize("group", GROUPS)
def test_replies(bench, group):
    requests = GROUPS[group](bench.family)
    if not requests:
        pytest.skip("the family has no tools")
    trials = [
        Trial(request | form, as_response=request["temperature"] == 0 and "return_token_ids" not in request)
        for request in requests
        for form in ({}, STREAM)
    ]
    assert_none(bench.findings(trials))


@pytest.mark.parametrize("form", [{}, STREAM], ids=["whole", "stream"])
def test_a_continued_answer_is_content(bench, form):
    trial = Trial(endings(bench.family)[0] | form)
    assert_none(bench.findings([trial]))
    thought, content, _ = said_in(trial.reply["choices"][0]["message"])
    assert (thought, bool(content)) == ("", True)


@pytest.mark.parametrize("kind", ["answer", "call"])
def test_a_cut_at_every_position(bench, kind):
    if kind == "call" and not bench.family.has_tools:
        pytest.skip("the family has no tools")
    request = chat(bench.family, OCTOPUS) if kind == "answer" else chat(bench.family, WEATHER, tools=TOOLS)
    whole = Trial(request | {"top_logprobs": 0})
    findings = bench.findings([whole])
    assert whole.reply, findings
    thought, content, calls = said_in(whole.reply["choices"][0]["message"])
    assert (bool(thought), bool(calls), "🐙" in content) == (bench.family.thinks, kind == "call", kind == "answer")
    limits = range(1, whole.reply["usage"]["completion_tokens"] + 1)
    trials = [  # the forms take turns at Responses, to save time
        Trial(whole.request | {"max_tokens": limit} | form, as_response=limit % 2 == turn)
        for limit in limits
        for turn, form in enumerate(({}, STREAM))
    ]
    assert_none(findings + bench.findings(trials))
