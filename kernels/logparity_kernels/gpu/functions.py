"""Arithmetic that several kernels share."""

import triton
import triton.language as tl


@triton.jit
def add_product(left, right, sums):
    """`sums + left @ right` on tensor cores, as exact as float32.

    A float32 is the sum of three bfloat16 terms, and products of those are exact. Tensor cores cut off what they add
    instead of rounding it, so the small terms go first and the running sum is added outside them.
    """
    if left.dtype != tl.float32:
        return tl.dot(left, right, sums)
    high, middle, low = _three_terms(left)
    if right.dtype == tl.bfloat16:
        return sums + tl.dot(high, right, tl.dot(middle, right, tl.dot(low, right)))
    right_high, right_middle, right_low = _three_terms(right.to(tl.float32))
    small = tl.dot(middle, right_middle, tl.dot(high, right_low, tl.dot(low, right_high)))
    return sums + tl.dot(high, right_high, tl.dot(high, right_middle, tl.dot(middle, right_high, small)))


@triton.jit
def _three_terms(x):
    high = x.to(tl.bfloat16)
    rest = x - high.to(tl.float32)
    middle = rest.to(tl.bfloat16)
    return high, middle, (rest - middle.to(tl.float32)).to(tl.bfloat16)


@triton.jit
def soft_cap(x, cap):
    """`cap * tanh(x / cap)`. Triton's own tanh is missing from its interpreter.

    Near zero the quotient cancels, so a series stands in.
    """
    x = x / cap
    decay = tl.exp(-2 * tl.abs(x))
    far = (1 - decay) / (1 + decay)
    small = tl.minimum(tl.abs(x), 0.25)
    square = small * small
    near = small * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))))
    size = tl.where(tl.abs(x) < 0.25, near, far) * cap
    return tl.where(x < 0, -size, size)
