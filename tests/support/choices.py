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
    whole: list  # with the prompt's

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
        found.append(
            TrueOption(list(ids[inside:]), list(values[inside:]), sum(values[:inside]), all(greedy), start + whole)
        )
    return b"".join(oracle.pieces[token] for token in prompt[shared:]).decode(errors="replace"), found


def _without_longer(truth):
    masses = {}
    for option in sorted(truth, key=lambda option: -len(option.whole)):
        longer = (mass for whole, mass in masses.items() if list(whole[: len(option.whole)]) == option.whole)
        masses[tuple(option.whole)] = math.exp(option.logprob) - sum(longer)
    return [masses[tuple(option.whole)] for option in truth]


def chance_of_text(oracle, ids, text):
    """That what follows `ids` begins with these bytes, in any tokens."""
    row, total = oracle.logprobs(ids)[-1].double().exp(), 0.0
    for token, piece in enumerate(oracle.pieces):
        if token in oracle.special or not piece:
            continue
        if piece.startswith(text):
            total += float(row[token])
        elif text.startswith(piece):
            total += float(row[token]) * chance_of_text(oracle, [*ids, token], text[len(piece) :])
    return total


def _assert_counted(oracle, option, true, terminator, tolerance):
    """For options that do not begin with another and its terminator."""
    count = next(n for n in range(1, 99) if sum(len(oracle.pieces[t]) for t in true.ids[-n:]) >= len(terminator))
    ending = b"".join(oracle.pieces[token] for token in true.ids[-count:])
    whole = true.logprob - sum(true.values[-count:]) + math.log(chance_of_text(oracle, true.whole[:-count], ending))
    most = math.log(math.exp(option["counted_logprob"]) + option["uncounted"])
    assert true.logprob - tolerance <= option["counted_logprob"] <= whole + tolerance <= most + 2 * tolerance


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
    if terminator := request.get("terminator", "").encode():
        for option, true in zip(reply["options"], truth, strict=True):
            _assert_counted(oracle, option, true, terminator, tolerance * (len(true.ids) + 1))
        masses = [math.exp(option["counted_logprob"]) for option in reply["options"]]
    else:
        masses = _without_longer(truth)
    if "normalize" not in request:
        expected = [mass / sum(masses) for mass in masses]
        assert [option["probability"] for option in reply["options"]] == pytest.approx(expected, abs=5 * tolerance)
        assert expected[reply["best"]] >= max(expected) - 5 * tolerance
    return truth
