"""Tells whether the model that answers now is the one that gave earlier results, by asking a few rows again.

A name says nothing: a server keeps it from one checkpoint to the next.
"""

import asyncio
import math
import statistics
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from logparity._datasets.task import RowTask
from logparity_contract.entries import Json

Row = TypeVar("Row")

WATCHED_ROWS, SECONDS_BETWEEN_CHECKS = 4, 30  # during a run
# In nats, for the mean of the rows and for any one. docs/labelling.md has the noise of servers.
_MEAN_GAP, _LARGEST_GAP = 0.15, 0.75
_FEW = 4  # rows; the mean of fewer is allowed more
_ONE_TOKEN = 5  # a value further down most often sums several tokens, and their noise


@dataclass(frozen=True, slots=True)
class Witness(Generic[Row]):
    place: str
    row: Row
    result: Json


class Spread(Generic[Row]):
    """Keeps witnesses at even distances, and the last, from a sequence of unknown length."""

    def __init__(self, most: int) -> None:
        self._most, self._stride, self._seen = most, 1, 0
        self._kept: list[Witness[Row]] = []
        self._last: list[Witness[Row]] = []

    def add(self, witness: Witness[Row]) -> None:
        is_kept = self._seen % self._stride == 0
        self._kept += [witness] if is_kept else []
        self._last = [] if is_kept else [witness]
        self._seen += 1
        if len(self._kept) >= self._most:
            self._kept, self._stride, self._last = self._kept[::2], 2 * self._stride, [witness]

    def witnesses(self) -> list[Witness[Row]]:
        return self._kept + [one for one in self._last if one is not self._kept[-1]]


async def other_model(
    task: RowTask, witnesses: Sequence[Witness[Row]], ask: Callable[[Row], Awaitable[Json]]
) -> str | None:
    """What shows that another model answers, if anything does."""
    answers = await asyncio.gather(*(ask(witness.row) for witness in witnesses), return_exceptions=True)
    gaps: list[tuple[float, str]] = []
    for witness, now in zip(witnesses, answers, strict=True):
        if isinstance(now, BaseException):
            raise now
        if "error" in now or now.get("kept_characters") != witness.result.get("kept_characters"):
            continue
        if witness.result.get("pictures") not in (None, now.get("pictures")):
            continue
        if now["model"] != witness.result["model"]:
            return f"{now['model']!r} is served now"
        gaps.append((_gap(task.fingerprint(witness.result), task.fingerprint(now)), witness.place))
    if not gaps:
        return None
    largest, place = max(gaps)
    allowed = _MEAN_GAP * math.sqrt(max(1, _FEW / len(gaps)))
    if largest <= _LARGEST_GAP and statistics.fmean(gap for gap, _ in gaps) <= allowed:
        return None
    return f"what is served under that name now gives other values, as for {place}"


def _gap(before: Mapping[str, float], now: Mapping[str, float]) -> float:
    if before.keys() != now.keys():
        return math.inf
    return statistics.fmean(
        abs(value - now[label]) / math.sqrt(max(1, -value / _ONE_TOKEN)) for label, value in before.items()
    )
