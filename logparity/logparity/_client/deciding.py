"""The clients' `decide`. It runs on the background loop."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from logparity._client.calls import Messages, Thinking
from logparity._client.connected import Connected
from logparity._errors import CommandError, misconfigured
from logparity._files.objects import plain
from logparity._labelling.calibrated import CalibrationSource, read_calibration
from logparity._requests.asking import Asker
from logparity._results import Decision, read_decisions
from logparity_contract import paths
from logparity_contract.entries import Json

Described = Iterable[str | bool] | Mapping[str, str | None]


async def decide(
    self: Connected,
    input: str | Messages,
    question: str | Sequence[Mapping[str, Any]],
    *,
    choices: Described | None = None,
    levels: Described | None = None,
    orders: int | None = None,
    think: Thinking = None,
    reasoning_effort: str | None = None,
    calibration: CalibrationSource | list[CalibrationSource] | None = None,
) -> Decision | list[Decision]:
    """Answers a question about a text or a conversation: yes or no, one of `choices`, or one of a rubric's `levels`.

    - `question`: its text; or a list of questions as OpenAI's Decisions API takes them, which gives a list
    - `choices`, `levels`: a list, or a dictionary with a description for each. Levels run from the lowest up.
    - `orders`: in how many orders the choices are asked, at most
    - `think`, `reasoning_effort`: as for `choose`
    - `calibration`: a file from `calibrate`, what that returned, or a list of either; `[]` turns the proxy's own off
    """
    if isinstance(question, str):
        questions = [_typed(question, choices, levels)]
    elif choices is not None or levels is not None or isinstance(question, Mapping):
        raise CommandError("Give one question as text, with its choices or levels, or else a list of whole questions.")
    else:
        questions = list(map(plain, question))
    body: Json = {"input": input if isinstance(input, str) else plain(list(input)), "questions": questions}
    body |= {"orders": orders, "think": plain(think), "reasoning_effort": reasoning_effort}
    if calibration is not None:
        sources = calibration if isinstance(calibration, list) else [calibration]
        body["calibrations"] = [read_calibration(source).model_dump(exclude={"report"}) for source in sources]
    asker = Asker(self._connection())
    try:
        decisions = read_decisions(await asker.ask(paths.DECISIONS, body))
    except (LookupError, TypeError):
        raise misconfigured(f"The reply of {asker.connection.address.name} is not this release's.") from None
    return decisions[0] if isinstance(question, str) else decisions


def _typed(instructions: str, choices: Described | None, levels: Described | None) -> Json:
    if choices is not None and levels is not None:
        raise CommandError("Give choices or levels, not both.")
    if choices is not None:
        listed = [{"value": value, "description": text} for value, text in _pairs(choices)]
        return {"type": "choice", "instructions": instructions, "choices": listed}
    if levels is not None:
        listed = [{"label": str(label), "description": text} for label, text in _pairs(levels)]
        return {"type": "score", "instructions": instructions, "levels": listed}
    return {"type": "predicate", "instructions": instructions}


def _pairs(given: Described) -> list[tuple[Any, Any]]:
    if isinstance(given, str):
        raise TypeError("choices and levels must be a sequence of strings, not one string")
    pairs = given.items() if isinstance(given, Mapping) else ((value, None) for value in given)
    return [(plain(value), text) for value, text in pairs]
