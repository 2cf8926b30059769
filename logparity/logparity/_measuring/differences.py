"""The figures that say how far two readings of the same tokens are apart."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from logparity._measuring import intervals
from logparity._measuring.divergence import least_kl
from logparity._measuring.intervals import GROUPS, Estimate, Histogram
from logparity._measuring.side import Scored
from logparity_contract.entries import Json

_PERCENTILES = (50, 90, 99)


@dataclass(frozen=True, slots=True)
class Pair:
    """One token, as each side has it."""

    a: Scored
    b: Scored
    kl: float

    @property
    def difference(self) -> float:
        return self.b.logprob - self.a.logprob

    @property
    def agrees(self) -> bool:
        """Tokens that tie may be listed in either order."""
        a, b = self.a, self.b
        return b.top.get(a.best) == b.top[b.best] or a.top.get(b.best) == a.top[a.best]


def pair_up(a: Sequence[Scored], b: Sequence[Scored]) -> list[Pair]:
    return [Pair(one, other, least_kl(one, other)) for one, other in zip(a, b, strict=True)]


def bounded_exp(value: float) -> float:
    """JSON has no infinity."""
    return math.exp(min(value, 600))


def with_intervals(estimates: dict[str, Estimate]) -> Json:
    values = {name: estimate.value for name, estimate in estimates.items()}
    return values | {"intervals": {name: estimate.interval for name, estimate in estimates.items()}}


def exponential(estimate: Estimate) -> Estimate:
    interval = estimate.interval
    return Estimate(bounded_exp(estimate.value), interval and (bounded_exp(interval[0]), bounded_exp(interval[1])))


class Differences:
    def __init__(self) -> None:
        self.prompts = 0
        self._tokens = [0] * GROUPS
        self._agreeing = [0] * GROUPS
        self._kl = [0.0] * GROUPS
        self._loss = [0.0] * GROUPS
        self._sizes = Histogram()

    def add(self, pairs: Sequence[Pair]) -> None:
        """Those of one prompt."""
        group = self.prompts % GROUPS
        self.prompts += 1
        self._tokens[group] += len(pairs)
        for pair in pairs:
            self._agreeing[group] += pair.agrees
            self._kl[group] += pair.kl
            self._loss[group] -= pair.difference
            self._sizes.add(group, abs(pair.difference))

    def figures(self) -> Json:
        sizes = self._sizes.percentiles(_PERCENTILES)
        estimates = {
            "kl": intervals.positive_mean(self._kl, self._tokens),
            "top1_agreement": intervals.share(self._agreeing, self._tokens),
            "perplexity_ratio": exponential(intervals.mean(self._loss, self._tokens)),
            **{f"difference_p{rank}": estimate for rank, estimate in sizes.items()},
        }
        counts = {"prompts": self.prompts, "tokens": sum(self._tokens)}
        return with_intervals(estimates) | {"difference_max": self._sizes.most} | counts
