"""Functions of lanes. torch's own may round the last elements of a tensor in another way than the rest."""

import math

from logparity_kernels.cpu.compiling import helper
from logparity_kernels.cpu.lanes import (
    LANES,
    fma,
    get_lane,
    if_less,
    load,
    low_bits_as_exponent,
    splat,
    store,
    swap_lanes,
    with_lane,
)

# Adding this rounds a float32 to a whole number, and leaves that in its low bits with an exponent's bias.
_ROUNDER = 1.5 * 2**23 + 127
# The first has so few bits that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
# Smaller results are 0. No sum feels them, and their products would be subnormal floats, which are slow.
_LOWEST_EXPONENT, _HIGHEST_EXPONENT = -70.0, 88.0


@helper
def maximum(left, right):
    return if_less(left, right, right, left)


@helper
def total(lanes):
    lanes = lanes + swap_lanes(lanes, 8)
    lanes = lanes + swap_lanes(lanes, 4)
    lanes = lanes + swap_lanes(lanes, 2)
    return get_lane(lanes + swap_lanes(lanes, 1), 0)


@helper
def highest(lanes):
    lanes = maximum(lanes, swap_lanes(lanes, 8))
    lanes = maximum(lanes, swap_lanes(lanes, 4))
    lanes = maximum(lanes, swap_lanes(lanes, 2))
    return get_lane(maximum(lanes, swap_lanes(lanes, 1)), 0)


@helper
def load_until(array, index, end, filler):
    if index + LANES <= end:
        return load(array, index)
    lanes = splat(filler)
    for lane in range(end - index):
        lanes = with_lane(lanes, lane, array[index + lane])
    return lanes


@helper
def store_until(array, index, end, lanes):
    if index + LANES <= end:
        store(array, index, lanes)
    else:
        for lane in range(end - index):
            array[index + lane] = get_lane(lanes, lane)


@helper
def exp(x):
    """A power of two, times Taylor's series for what is left. It is exactly 1 at 0, and keeps a NaN."""
    x = if_less(_HIGHEST_EXPONENT, x, _HIGHEST_EXPONENT, x)
    rounded = fma(x, 1 / math.log(2), _ROUNDER)
    power = rounded - _ROUNDER
    rest = fma(power, -_LN2_LOW, fma(power, -_LN2_HIGH, x))
    series = fma(fma(fma(rest, 1 / 5040, 1 / 720), rest, 1 / 120), rest, 1 / 24)
    series = fma(fma(fma(fma(series, rest, 1 / 6), rest, 1 / 2), rest, 1.0), rest, 1.0)
    return if_less(x, _LOWEST_EXPONENT, 0.0, series * low_bits_as_exponent(rounded))


@helper
def soft_cap(x, cap):
    """`cap * tanh(x / cap)`. Near zero the quotient cancels, so a series stands in."""
    x = x / cap
    size = maximum(x, 0.0 - x)
    decay = exp(size * -2.0)
    far = (1.0 - decay) / (1.0 + decay)
    square = size * size
    series = fma(fma(fma(square, 62 / 2835, -17 / 315), square, 2 / 15), square, -1 / 3)
    size = if_less(size, 0.25, fma(series * square, size, size), far) * cap
    return if_less(x, 0.0, 0.0 - size, size)
