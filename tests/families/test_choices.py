"""Options are scored where the model's answer begins, after the prompt that chat reads (S1)."""

import pytest

from tests.families.cases import AFTER_A_CALL, SYSTEM, thinking
from tests.families.prompts import before_an_answer
from tests.families.scripts import FRANCE, SNOW, TOOLS
from tests.zoo.cases import assistant, user

_REQUESTS = {
    "a question": {"messages": [user(SNOW)], "options": ["Yes", "No"]},
    "letters of a header": {"messages": [SYSTEM, user("hi")], "options": ["a", "s", "Hi."]},
    "a begun answer": {"messages": [user(FRANCE), assistant("The capital of")], "options": [" France", " Rome"]},
    "a tool's result": {"messages": AFTER_A_CALL, "tools": TOOLS, "options": ["It is", "Yes"]},
}


def contexts(bench, request):
    """A begun answer may follow an empty thought, or be written as the template continues a message."""
    *earlier, last = request["messages"]
    if last["role"] != "assistant":
        return [before_an_answer(bench.setup.model, bench.oracle.text(bench.tokenize(request)))]
    (opened,) = contexts(bench, request | {"messages": earlier})
    return [opened + last["content"], bench.oracle.render(request | {"continue_final_message": True})]


@pytest.mark.parametrize("thinks", [True, False], ids=["thinking", "not thinking"])
@pytest.mark.parametrize("name", _REQUESTS)
def test_options_are_scored_where_the_answer_begins(bench, name, thinks):
    request, oracle = _REQUESTS[name] | thinking(bench.family, thinks), bench.oracle
    if (not thinks and not bench.family.switches) or ("tools" in request and not bench.family.has_tools):
        pytest.skip("the family has no such switch, or no tools")
    response = bench.proxy.post("/v1/choices", json=request)
    bench.counts.update(requests=1, refused=int(response.status_code == 400))
    assert response.status_code == 200, response.text

    def truth(context, option):
        whole, count = oracle.encode_rendered(context + option["text"]), len(option["tokens"])
        rows = oracle.logprobs(whole)[-count - 1 : -1]
        values = [float(row[token]) for row, token in zip(rows, whole[-count:], strict=True)]
        return whole[-count:], pytest.approx(values, abs=bench.setup.tolerance)

    options = response.json()["options"]
    given = [([t["id"] for t in option["tokens"]], [t["logprob"] for t in option["tokens"]]) for option in options]
    expected = {context: [truth(context, option) for option in options] for context in contexts(bench, request)}
    bench.counts["wrong"] += given not in expected.values()
    assert given in expected.values(), f"{given}, and not {[(text[-60:], true) for text, true in expected.items()]}"
