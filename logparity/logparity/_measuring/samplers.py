"""Finds the sampling settings that best explain reported logprobs, given raw values for the same tokens.

Tempering and truncating change only the sum that a token's weight is divided by. Only the best tokens are listed, so
that sum is known to lie in a range, and a miss is how far the reported value falls outside what that range allows.
One set of settings must explain all tokens: a cut that could move from token to token would also explain mere noise.
"""

import bisect
import itertools
import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from logparity._measuring.side import Scored

_TEMPERATURES = [step / 20 for step in range(1, 41)]
_TOP_K = (None, *range(1, 21), 25, 30, 40, 50, 64, 100)
_TOP_P = (None, 0.99, 0.98, 0.92, *(step / 20 for step in range(19, 1, -1)))
_MIN_P = (None, 0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3)
_IGNORED_SHARE = 0.05  # the worst, since noise alone can move a token across a cut
# A cut past the end of the list gives a wide range, which anything would fit. So this share of it counts as a miss.
_VAGUENESS = 0.25
_ALIKE = 1e-5  # errors as near as this fit equally well
_SCOUTS, _ROUNDS = 48, 2  # tokens for the wide search, and turns of the fine one


@dataclass(frozen=True, slots=True)
class Settings:
    """They apply in this order, as in vLLM."""

    temperature: float = 1.0
    min_p: float | None = None
    top_k: int | None = None
    top_p: float | None = None


class _Place:
    """One position at one temperature. Weights are relative to the best token's."""

    __slots__ = ("_sums", "_weights", "_whole", "implied")

    def __init__(self, scored: Scored, reported: float, temperature: float, vocabulary_size: int) -> None:
        listed = list(scored.top.values())
        self.implied = (scored.logprob - listed[0]) / temperature - reported  # the log of the sampler's own sum
        self._weights = [math.exp((value - listed[0]) / temperature) for value in listed]
        self._sums = list(itertools.accumulate(self._weights))

        # The unlisted tokens add the least and the most when they are all alike, or all as likely as can be.
        count, mass = vocabulary_size - len(listed), 1 - sum(map(math.exp, listed))
        tails = [0.0]
        if count > 0 and mass > 0:
            levels = (math.log(mass / count), scored.ceiling)
            tails = [math.exp(min(math.log(mass) - at + (at - listed[0]) / temperature, 700)) for at in levels]
        self._whole = self._sums[-1] + min(tails), self._sums[-1] + max(tails)

    def miss(self, settings: Settings) -> float:
        low, high = self._range(settings)
        truncates = settings.min_p or settings.top_k or settings.top_p
        return abs(self._beyond(low, high)) + (_VAGUENESS * math.log(high / low) if truncates else 0.0)

    def log_ratio(self, settings: Settings) -> float:
        return self._beyond(*self._range(settings))

    def _beyond(self, low: float, high: float) -> float:
        return self.implied - min(max(self.implied, math.log(low)), math.log(high))

    def _range(self, settings: Settings) -> tuple[float, float]:
        (low, high), sums, last = self._whole, self._sums, self._weights[-1]
        if settings.min_p is not None:
            kept = sum(weight >= settings.min_p for weight in self._weights)
            low, high = sums[kept - 1], high if kept == len(sums) else sums[kept - 1]
        if settings.top_k is not None:
            listed = sums[min(settings.top_k, len(sums)) - 1]
            low, high = min(low, listed), min(high, listed + max(0, settings.top_k - len(sums)) * last)
        if settings.top_p is not None:
            low, high = self._reaching(settings.top_p * low, 0), min(high, self._reaching(settings.top_p * high, last))
        return low, high

    def _reaching(self, weight: float, overshoot: float) -> float:
        """The sum of the fewest best tokens that have this weight."""
        at = bisect.bisect_left(self._sums, weight)
        return self._sums[at] if at < len(self._sums) else weight + overshoot


def log_ratio(scored: Scored, reported: float, settings: Settings, vocabulary_size: int) -> float:
    """A token's value under these settings, minus the reported one. It is the least that the list allows."""
    return _Place(scored, reported, settings.temperature, vocabulary_size).log_ratio(settings)


def error_of(misses: Sequence[float]) -> float:
    return statistics.fmean(sorted(misses)[: math.ceil((1 - _IGNORED_SHARE) * len(misses))])


class Search:
    def __init__(self, pairs: Sequence[tuple[Scored, float]], vocabulary_size: int) -> None:
        """Each pair is a token with the value that was reported for it."""
        self._pairs, self._vocabulary_size = pairs, vocabulary_size
        self._places: Callable[[float], list[_Place]] = lru_cache(2)(
            lambda temperature: [_Place(*pair, temperature, vocabulary_size) for pair in pairs]
        )

    def misses(self, settings: Settings) -> list[float]:
        return [place.miss(settings) for place in self._places(settings.temperature)]

    def temperatures(self, cut: Settings) -> tuple[float, float] | None:
        """The lowest and the highest of those that fit best. None if the values are as good as greedy."""
        errors: dict[float, float] = {}
        tried: Iterable[float] = _TEMPERATURES
        for step in (0.01, 0.002, 0):
            errors |= {value: self._error(replace(cut, temperature=value)) for value in tried if value not in errors}
            least = min(errors.values())
            best = sorted(value for value, error in errors.items() if error <= least + _ALIKE)
            if best[0] == _TEMPERATURES[0]:
                return None
            tried = {round(end + step * offset, 3) for end in (best[0], best[-1]) for offset in range(-4, 5)}
        return best[0], best[-1]

    def truncation(self) -> Settings:
        """The best single cut at any temperature, on a few tokens; then the best of each kind in turn, on all."""
        cuts = [Settings(top_k=k) for k in _TOP_K[1:]] + [Settings(top_p=p) for p in _TOP_P[1:]]
        cuts += [Settings(min_p=least) for least in _MIN_P[1:]]
        scouts = Search(self._pairs[:: -(-len(self._pairs) // _SCOUTS)], self._vocabulary_size)
        best = scouts._best(replace(cut, temperature=value) for value in _TEMPERATURES for cut in cuts)
        for _ in range(_ROUNDS):
            near = (best.temperature + offset for offset in (0, -0.05, -0.02, 0.02, 0.05))
            best = self._best([replace(best, temperature=value) for value in near if value > 0.01])
            best = self._best([replace(best, top_k=k) for k in _TOP_K])
            best = self._best([replace(best, top_p=p) for p in _TOP_P])
            best = self._best([replace(best, min_p=least) for least in _MIN_P])
        return best

    def _best(self, candidates: Iterable[Settings]) -> Settings:
        return min(candidates, key=self._error)

    def _error(self, settings: Settings) -> float:
        return error_of(self.misses(settings))
