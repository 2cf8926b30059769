"""Where two sets of values differ: by position, by probability, and at the worst tokens."""

import bisect
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from logparity._measuring.side import Side
from logparity_contract.entries import Json

_PROBABILITIES = (0, 0.0001, 0.001, 0.01, 0.1, 0.3, 0.6, 0.9, 1)
_WORST, _CONTEXT_TOKENS, _CONTEXT_CHARACTERS = 10, 16, 60


@dataclass(slots=True)
class _Bucket:
    tokens: int = 0
    signed: float = 0.0
    size: float = 0.0
    kl: float = 0.0

    def describe(self, low: float, high: float) -> Json:
        means = {"mean_difference": self.signed, "mean_absolute_difference": self.size, "kl": self.kl}
        return {"from": low, "to": high, "tokens": self.tokens} | {
            name: total / self.tokens for name, total in means.items()
        }


class Breakdown:
    def __init__(self, side: Side) -> None:
        """`side` spells the tokens."""
        self._side = side
        self._by_position: defaultdict[int, _Bucket] = defaultdict(_Bucket)
        self._by_probability: defaultdict[int, _Bucket] = defaultdict(_Bucket)
        self._worst: list[Json] = []

    def add(self, line: int, ids: Sequence[int], position: int, a: float, b: float, kl: float) -> None:
        """`a` and `b` are the logprobs of `ids[position]`."""
        band = bisect.bisect(_PROBABILITIES[1:-1], math.exp(a))
        for bucket in (self._by_position[(position - 1).bit_length()], self._by_probability[band]):
            bucket.tokens += 1
            bucket.signed += b - a
            bucket.size += abs(b - a)
            bucket.kl += kl
        if abs(b - a) > (abs(self._worst[-1]["difference"]) if len(self._worst) == _WORST else 0):
            before = self._side.text_of(ids[max(0, position - _CONTEXT_TOKENS) : position])[-_CONTEXT_CHARACTERS:]
            token = {"id": ids[position], "token": self._side.vocabulary.spell(ids[position]), "context": before}
            found = {"line": line, "position": position, **token, "a": a, "b": b, "difference": b - a}
            bisect.insort(self._worst, found, key=lambda worst: -abs(worst["difference"]))
            del self._worst[_WORST:]

    def describe(self) -> Json:
        by_position, by_probability = sorted(self._by_position.items()), sorted(self._by_probability.items())
        return {
            "by_position": [bucket.describe(2**power // 2 + 1, 2**power) for power, bucket in by_position],
            "by_probability": [bucket.describe(*_PROBABILITIES[band : band + 2]) for band, bucket in by_probability],
            "worst_tokens": self._worst,
        }
