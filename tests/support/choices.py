"""Clauses S2 to S4 done the slow, plain way on the oracle."""

import math
from dataclasses import dataclass

import pytest


@dataclass
class TrueOption:
    ids: list
    values: list
    healed_logprob: float
    greedy: bool

    @property
    def logprob(self):
        return self.healed_logprob + sum(self.values)


def prompt_text(oracle, request):
    if "prompt" in request:
        return request["prompt"]
    return oracle.render(request | {"continue_final_message": request["messages"][-1]["role"] == "assistant"})


def true_options(oracle, text, options, terminator=""):
    """The healed text, and each option's tokens and values."""
    prompt, wholes = oracle.encode(text), [oracle.encode(text + option + terminator) for option in options]
    shared = 0
    while shared < len(prompt) and all(whole[shared] == prompt[shared] for whole in wholes):
        shared += 1
    start = [] if shared else [oracle.tokenizer.bos_token_id]
    found = []
    for whole in wholes:
        rows = oracle.logprobs(start + whole[:-1])[len(start) + shared - 1 :]
        scored = [
            (token, float(row[token]), token == row.argmax()) for token, row in zip(whole[shared:], rows, strict=True)
        ]
        ends = [sum(len(oracle.pieces[token]) for token in whole[: at + 1]) for at in range(shared, len(whole))]
        inside = sum(end <= len(text.encode()) for end in ends)
        ids, values, greedy = zip(*scored, strict=True)
        found.append(TrueOption(list(ids[inside:]), list(values[inside:]), sum(values[:inside]), all(greedy)))
    return b"".join(oracle.pieces[token] for token in prompt[shared:]).decode(errors="replace"), found


def assert_right(oracle, request, reply, tolerance=1e-3):
    healed, truth = true_options(
        oracle, prompt_text(oracle, request), request["options"], request.get("terminator", "")
    )
    assert reply["healed"] == healed
    for index, (option, true) in enumerate(zip(reply["options"], truth, strict=True)):
        assert (option["index"], option["text"], option["greedy"]) == (index, request["options"][index], true.greedy)
        assert [token["id"] for token in option["tokens"]] == true.ids
        assert [token["logprob"] for token in option["tokens"]] == pytest.approx(true.values, abs=tolerance)
        assert option["healed_logprob"] == pytest.approx(true.healed_logprob, abs=tolerance)
        assert option["logprob"] == pytest.approx(true.logprob, abs=tolerance * (len(true.ids) + 1))
    if "normalize" not in request:
        total = sum(math.exp(true.logprob) for true in truth)
        expected = [math.exp(true.logprob) / total for true in truth]
        assert [option["probability"] for option in reply["options"]] == pytest.approx(expected, abs=5 * tolerance)
        assert expected[reply["best"]] >= max(expected) - 5 * tolerance
    return truth
