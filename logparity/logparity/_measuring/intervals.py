"""Means, shares and percentiles over tokens, in fixed memory, with 95% intervals over prompts.

A prompt's tokens are not independent, so prompts are the units. They are dealt in turn into a fixed number of groups,
and an interval comes from how the groups' sums vary.
"""

import bisect
import itertools
import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

GROUPS = 127  # a prime, so that a file that repeats itself does not line up with them

_Z = 1.959964
_FIRST_T = (12.706, 4.303, 3.182, 2.776)  # Student's t, where the series below is too rough
_SMALLEST, _STEP = 1e-9, 0.02  # each bin is 2% wider than the one before
_BINS_EACH_WAY = 1500  # up to about 10,000

Interval = tuple[float, float]


@dataclass(frozen=True, slots=True)
class Estimate:
    value: float
    interval: Interval | None  # None for a single prompt


def mean(sums: Sequence[float], counts: Sequence[int]) -> Estimate:
    value, margin = _ratio(sums, counts)
    return Estimate(value, None if margin is None else (value - margin, value + margin))


def positive_mean(sums: Sequence[float], counts: Sequence[int]) -> Estimate:
    """For what cannot be negative and has a long tail. Its interval is taken on the log scale."""
    value, margin = _ratio(sums, counts)
    if margin is None:
        return Estimate(value, None)
    factor = math.exp(margin / value) if value else 1.0
    return Estimate(value, (value / factor, value * factor))


def share(hits: Sequence[float], counts: Sequence[int]) -> Estimate:
    value, margin = _ratio(hits, counts)
    return Estimate(value, None if margin is None else _wilson(value, margin, sum(counts)))


def independent_share(hits: int, count: int) -> Estimate:
    return Estimate(hits / count, _wilson(hits / count, 0, count))


def _ratio(sums: Sequence[float], counts: Sequence[int]) -> tuple[float, float | None]:
    """The mean over all tokens, and half the width of its interval."""
    total, groups = sum(counts), sum(count > 0 for count in counts)
    value = math.fsum(sums) / total
    if groups < 2:
        return value, None
    spread = math.fsum((part - value * count) ** 2 for part, count in zip(sums, counts, strict=True))
    return value, _t(groups - 1) * math.sqrt(spread * groups / (groups - 1)) / total


def _t(freedom: int) -> float:
    if freedom <= len(_FIRST_T):
        return _FIRST_T[freedom - 1]
    return _Z + 2.3723 / freedom + 2.8225 / freedom**2 + 2.5559 / freedom**3 + 1.5895 / freedom**4


def _wilson(value: float, margin: float, tokens: int) -> Interval:
    """At the number of independent tokens that would give this margin. It has a width even for a share of 1."""
    effective = min(tokens, _Z**2 * value * (1 - value) / margin**2) if margin and 0 < value < 1 else tokens
    pull = _Z**2 / effective
    centre = (value + pull / 2) / (1 + pull)
    half = math.sqrt(pull * value * (1 - value) + pull**2 / 4) / (1 + pull)
    return max(0.0, min(value, centre - half)), min(1.0, max(value, centre + half))


class Histogram:
    """Of values of either sign, each kept to 1%."""

    def __init__(self) -> None:
        self._groups = [array("I", [0]) * (2 * _BINS_EACH_WAY + 1) for _ in range(GROUPS)]
        self.least, self.most = math.inf, -math.inf

    def add(self, group: int, value: float) -> None:
        self.least, self.most = min(self.least, value), max(self.most, value)
        steps = math.ceil(math.log(max(abs(value), _SMALLEST) / _SMALLEST) / _STEP)
        self._groups[group][_BINS_EACH_WAY + int(math.copysign(min(steps, _BINS_EACH_WAY), value))] += 1

    def percentiles(self, ranks: Sequence[int]) -> dict[int, Estimate]:
        """An interval is that of the share of tokens below the percentile, read back as values (Woodruff's method)."""
        counts = [sum(group) for group in self._groups]
        below = list(itertools.accumulate(map(sum, zip(*self._groups, strict=True))))

        def place(fraction: float) -> int:
            return bisect.bisect_left(below, max(1, fraction * below[-1]))

        found = {}
        for rank in ranks:
            at = place(rank / 100)
            _, margin = _ratio([sum(group[: at + 1]) for group in self._groups], counts)
            interval = None
            if margin is not None:
                low, high = _wilson(rank / 100, margin, below[-1])
                interval = self._value_of(place(low)), self._value_of(place(high))
            found[rank] = Estimate(self._value_of(at), interval)
        return found

    def _value_of(self, place: int) -> float:
        steps = place - _BINS_EACH_WAY
        middle = math.copysign(_SMALLEST * math.exp((abs(steps) - 0.5) * _STEP), steps) if steps else 0.0
        return min(max(middle, self.least), self.most)
