"""A lower bound on KL(A || B) at one position, from each side's most likely tokens.

A token that both sides list counts as it is. One that a single side lists can be no more likely on the other than the
last of that side's list. All the rest are pooled. The bound is the least KL that any two distributions with these
lists could have, so lists with little in common give a high one.
"""

import math

from logparity._measuring.side import Scored

# Added to both pools, which can only lower the bound. A float32 softmax may miss 1 by this, and a pool of nothing but
# such error would look like a difference.
_SUM_ERROR = 1e-3
_WIDEST_LOG_RATIO, _HALVINGS = 32.0, 30


def least_kl(a: Scored, b: Scored) -> float:
    in_a, in_b = a.known, b.known
    shared = sum(_term(value, in_b[token]) for token, value in in_a.items() if token in in_b)
    only_a = [value for token, value in in_a.items() if token not in in_b]
    only_b = [value for token, value in in_b.items() if token not in in_a]
    unlisted_a, unlisted_b = _unlisted(in_a), _unlisted(in_b)
    if not only_a and not only_b:
        return shared + _term(math.log(unlisted_a), math.log(unlisted_b))

    # The KL is least where all that is unknown has one ratio of A to B, as far as the ceilings allow.
    ceiling_a, ceiling_b = a.ceiling, b.ceiling

    def pools(log_ratio: float) -> tuple[list[tuple[float, float]], float, float]:
        """The tokens that a ceiling holds back from that ratio, and each side's probability for those that have it."""
        held = []
        pool_a, pool_b = unlisted_a, unlisted_b
        for value in only_a:
            if value - log_ratio > ceiling_b:
                held.append((value, ceiling_b))
                pool_b -= math.exp(ceiling_b)
            else:
                pool_a += math.exp(value)
        for value in only_b:
            if value + log_ratio > ceiling_a:
                held.append((ceiling_a, value))
                pool_a -= math.exp(ceiling_a)
            else:
                pool_b += math.exp(value)
        return held, pool_a, pool_b

    low, high = -_WIDEST_LOG_RATIO, _WIDEST_LOG_RATIO
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        held, pool_a, pool_b = pools(middle)
        low, high = (middle, high) if pool_a > math.exp(middle) * pool_b else (low, middle)
    # KL's variational form, which is a bound at any ratio. So the search need not be exact.
    unknown = sum(_term(*pair) for pair in held) + pool_a * middle - pool_b * math.expm1(middle)
    return shared + max(0.0, unknown)


def _term(a: float, b: float) -> float:
    """p log(p / q) - p + q. The last two sum to zero over a distribution, and keep each term from being negative."""
    p, q = math.exp(a), math.exp(b)
    return max(0.0, p * (a - b) - p + q)


def _unlisted(values: dict[int, float]) -> float:
    return max(0.0, 1 - sum(map(math.exp, values.values()))) + _SUM_ERROR
