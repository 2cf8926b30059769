"""D: typed questions. Most cases ask in TypeSafe's shape, since that is the one that open servers have."""

import math
from collections.abc import Awaitable, Callable

from logparity_conformance.cases.case import PROXY_OR_REFUSAL, Basis, case
from logparity_conformance.replies import read_document, reading
from logparity_conformance.trial import Trial
from logparity_conformance.verdicts import Wrong, quoted
from logparity_conformance.wire import Exchange, Json

_INPUT, _ASKED = "The parcel came late, and the bill was wrong.", "Which team should answer?"
_TEAMS, _LEVELS = ["billing", "sales", "shipping"], ["calm", "annoyed", "furious"]
_MOOD = {"type": "score", "instructions": "How angry is the writer?", "criteria": _LEVELS}
_ROUNDING = 0.02  # TypeSafe's own replies have two decimals


async def _ask(trial: Trial, teams: list[str], others: Json) -> tuple[Json, Exchange]:
    question = {"type": "choice", "instructions": _ASKED, "criteria": dict.fromkeys(teams)}
    asked = {"state": _INPUT, "questions": others | {"team": question}}
    exchange = await trial.send("/v1/systemone", asked, fresh=teams != _TEAMS)  # only the order of keys would differ
    with reading(exchange):
        return dict(read_document(exchange)["answers"]), exchange


async def _chances(trial: Trial, teams: list[str], others: Json) -> tuple[list[float], Exchange]:
    answers, exchange = await _ask(trial, teams, others)
    with reading(exchange):
        return [float(answers["team"]["probabilities"][team]) for team in _TEAMS], exchange


async def _compare(trial: Trial, asking: Callable[[], Awaitable[tuple[list[float], Exchange]]]) -> None:
    """Noise in each logprob moves a share among them by at most half as much."""
    expected, plain = await _chances(trial, _TEAMS, {})
    actual, exchange = await asking()
    allowed = max(_ROUNDING, await trial.tolerance() / 2)
    if not all(abs(one - other) <= allowed for one, other in zip(expected, actual, strict=True)):
        raise Wrong(quoted(expected), quoted(actual), plain, exchange)


async def _as_decisions(trial: Trial) -> tuple[list[float], Exchange]:
    question = {"type": "choice", "instructions": _ASKED, "choices": [{"value": team} for team in _TEAMS]}
    exchange = await trial.send("/v1/decisions", {"input": _INPUT, "questions": [question]})
    with reading(exchange):
        listed = read_document(exchange)["answers"][0]["probabilities"]
        by_team = {choice["value"]: float(choice["probability"]) for choice in listed}
        return [by_team[team] for team in _TEAMS], exchange


@case("D1.shapes", Basis.CHOICE, "/v1/decisions gives the probabilities of /v1/systemone", PROXY_OR_REFUSAL)
async def shapes(trial: Trial) -> None:
    await _compare(trial, lambda: _as_decisions(trial))


@case("D2.alone", Basis.CHOICE, "Other questions do not change an answer", PROXY_OR_REFUSAL)
async def alone(trial: Trial) -> None:
    await _compare(trial, lambda: _chances(trial, _TEAMS, {"mood": _MOOD}))


@case("D3.order", Basis.CHOICE, "The order of the choices does not change an answer", PROXY_OR_REFUSAL)
async def order(trial: Trial) -> None:
    await _compare(trial, lambda: _chances(trial, _TEAMS[::-1], {}))


@case("D4.formulas", Basis.CHOICE, "Confidence and score follow from the probabilities", PROXY_OR_REFUSAL)
async def formulas(trial: Trial) -> None:
    answers, exchange = await _ask(trial, _TEAMS, {"mood": _MOOD})
    with reading(exchange):
        team, mood = answers["team"], answers["mood"]
        best = max(map(float, team["probabilities"].values()))
        score = math.fsum(int(level) * float(chance) for level, chance in mood["probabilities"].items())
        actual = [float(team["confidence"]), float(mood["score"])]
    expected = [(len(_TEAMS) * best - 1) / (len(_TEAMS) - 1), score]
    if not all(abs(one - other) <= _ROUNDING for one, other in zip(expected, actual, strict=True)):
        raise Wrong(f"a confidence and a score of {quoted(expected)}", quoted(actual), exchange)
