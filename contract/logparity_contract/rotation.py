"""Cancels a model's liking for a place in a list, by asking in several orders (D3)."""

import math
import statistics
from collections.abc import Sequence

from logparity_contract.entries import softmax

_LISTED_IN_ALL = 256  # options, over all the orders of one question
_LEAST = 1e-300  # a probability of 0 has underflowed


def rotations(count: int, most: int | None = None) -> list[list[int]]:
    """The places of `count` options in each order, at even turns. Up to 16 options, each takes every place."""
    orders = min(count, most or max(2, _LISTED_IN_ALL // count))
    turns = (number * count // orders for number in range(orders))
    return [[*range(turn, count), *range(turn)] for turn in turns]


def combined(askings: Sequence[Sequence[float]]) -> list[float]:
    """One distribution from that of each order. A place's bias adds to a logprob, so the mean is taken of those."""
    return softmax([statistics.fmean(map(floored_log, column)) for column in zip(*askings, strict=True)])


def flips(askings: Sequence[Sequence[float]], best: int) -> float:
    """The share of orders in which another option than `best` wins."""
    return statistics.fmean(max(asking) > asking[best] for asking in askings)


def floored_log(probability: float) -> float:
    return math.log(max(probability, _LEAST))
