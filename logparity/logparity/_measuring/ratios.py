"""Importance ratios: B's probability of what was sampled, over the one that the sampler reported."""

import math
from collections.abc import Sequence

from logparity._measuring import intervals
from logparity._measuring.differences import bounded_exp, exponential, with_intervals
from logparity._measuring.intervals import GROUPS, Histogram
from logparity_contract.entries import Json

_PERCENTILES = (1, 10, 50, 90, 99)
_CLIP = (0.8, 1.2)  # PPO's usual range


def kl_estimate(log_ratio: float) -> float:
    """r - 1 - log r. Over tokens that the sampler drew, its mean is KL(sampler || B)."""
    return max(0.0, math.expm1(min(log_ratio, 300)) - log_ratio)  # its square must still be a float


class Ratios:
    """Of tokens or of whole rollouts. They are kept as logs, since a long rollout's ratio is past any float."""

    def __init__(self) -> None:
        self._counts = [0] * GROUPS
        self._clipped = [0] * GROUPS
        self._logs = Histogram()
        self._sum = self._squares = 0.0  # of the ratios over the largest so far

    def add(self, group: int, log_ratios: Sequence[float]) -> None:
        self._counts[group] += len(log_ratios)
        for value in log_ratios:
            before = self._logs.most
            self._logs.add(group, value)
            self._clipped[group] += not math.log(_CLIP[0]) <= value <= math.log(_CLIP[1])
            shrink, ratio = math.exp(before - self._logs.most), math.exp(value - self._logs.most)
            self._sum = self._sum * shrink + ratio
            self._squares = self._squares * shrink**2 + ratio**2

    def figures(self) -> Json:
        count, effective = sum(self._counts), self._sum**2 / self._squares
        percentiles = self._logs.percentiles(_PERCENTILES)
        estimates = {f"p{rank}": exponential(estimate) for rank, estimate in percentiles.items()}
        return with_intervals(estimates | {"clipped_share": intervals.share(self._clipped, self._counts)}) | {
            "min": bounded_exp(self._logs.least),
            "max": bounded_exp(self._logs.most),
            "mean": bounded_exp(self._logs.most + math.log(self._sum / count)),
            "count": count,
            "effective_sample_size": effective,
            "effective_share": effective / count,
        }
