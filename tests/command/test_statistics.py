"""The bound on KL and the intervals, against figures that are known."""

import math
import random

import pytest

from logparity._measuring import intervals
from logparity._measuring.divergence import least_kl
from logparity._measuring.side import Scored


def softmax(logits):
    total = math.log(sum(map(math.exp, logits)))
    return [logit - total for logit in logits]


def listed(row, token, count):
    return Scored(token, row[token], dict(sorted(enumerate(row), key=lambda pair: -pair[1])[:count]))


def test_kl_from_lists_is_a_lower_bound_that_whole_lists_reach():
    chance = random.Random(0)
    for _ in range(500):
        spread, noise, token = chance.choice((0.5, 3, 10)), chance.choice((0.01, 0.5, 10)), chance.randrange(40)
        a = softmax([chance.gauss(0, spread) for _ in range(40)])
        b = softmax([value + chance.gauss(0, noise) for value in a])
        full = sum(math.exp(p) * (p - q) for p, q in zip(a, b, strict=True))
        bounds = [least_kl(listed(a, token, count), listed(b, token, count)) for count in (1, 5, 20, 40)]
        assert all(0 <= bound <= full + 1e-9 for bound in bounds)
        assert bounds[-1] == pytest.approx(full, abs=1e-9)


def test_lists_with_nothing_in_common_give_a_high_kl():
    a, b = softmax([9, 3, 0, 0, 0]), softmax([0, 0, 0, 3, 9])
    assert least_kl(listed(a, 2, 2), listed(b, 2, 2)) > 5  # the first token is at most e^-6 on B


def test_intervals_hold_the_truth_though_a_prompts_tokens_go_together():
    chance, runs, prompts, tokens = random.Random(0), 3000, 20, 30
    held = {"mean": 0, "positive_mean": 0, "share": 0}
    for _ in range(runs):
        values = [
            [own + chance.gauss(0, 1) for _ in range(tokens)] for own in [chance.gauss(0, 1) for _ in range(prompts)]
        ]
        for name, measure, truth in (
            ("mean", float, 0),
            ("positive_mean", abs, 2 / math.pi**0.5),
            ("share", (0.0).__lt__, 0.5),
        ):
            low, high = getattr(intervals, name)(
                [sum(map(measure, own)) for own in values], [tokens] * prompts
            ).interval
            held[name] += low <= truth <= high
    assert all(0.92 < count / runs < 0.98 for count in held.values()), held


def test_a_percentiles_interval_holds_the_truth():
    chance, held = random.Random(0), 0
    for _ in range(60):
        histogram = intervals.Histogram()
        for prompt in range(20):
            own = chance.gauss(0, 1)
            for _ in range(30):
                histogram.add(prompt, own + chance.gauss(0, 1))
        low, high = histogram.percentiles([50])[50].interval
        held += low <= 0 <= high
        assert high - low < 2
    assert held >= 53
