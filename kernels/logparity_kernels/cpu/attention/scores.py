"""What both forms of attention do to find a score."""

import numpy as np

from logparity_kernels.cpu.compiling import helper
from logparity_kernels.cpu.functions import soft_cap
from logparity_kernels.cpu.lanes import LANES, add_products, add_sums, if_less, load, prefetch, store, zero_sums

# This many vectors of sums are in registers at once.
HEIGHT = 6
# A score is summed in chains of this length, which errs less than one long chain.
_CHAIN = 32
_CACHE_LINE = 64


@helper
def six(first, last, step):
    """`step` times each of six numbers. Where some are missing, the last stands in for them."""
    return (
        first * step,
        min(first + 1, last) * step,
        min(first + 2, last) * step,
        min(first + 3, last) * step,
        min(first + 4, last) * step,
        min(first + 5, last) * step,
    )


@helper
def fetch(array, places, count, width):
    """Slots lie anywhere, so the CPU cannot foresee them."""
    for key in range(count):
        for column in range(0, width, _CACHE_LINE // array.itemsize):
            prefetch(array, places[key] * width + column)


@helper
def multiply(products, origin, step, in_lanes, array, places, count, width):
    """The vectors at `places` times the one in each lane. Either side may be the queries."""
    for number in range(0, count, HEIGHT):
        a, b, c, d, e, f = six(number, count - 1, 1)
        starts = (
            places[a] * width,
            places[b] * width,
            places[c] * width,
            places[d] * width,
            places[e] * width,
            places[f] * width,
        )
        sums = zero_sums(starts)
        for first in range(0, width, _CHAIN):
            chain = zero_sums(starts)
            for depth in range(first, min(first + _CHAIN, width)):
                chain = add_products(chain, array, starts, depth, load(in_lanes, depth * LANES))
            sums = add_sums(sums, chain)
        for row in range(HEIGHT):
            store(products, origin + (number + row) * step, sums[row])


@helper
def as_score(product, distance, scoring):
    """`distance` is how far the key lies before the last position that the query sees."""
    scale, cap, window = scoring
    score = product * scale
    if cap:
        score = soft_cap(score, cap)
    return if_less(distance, 0.0, -np.inf, if_less(distance, window, score, -np.inf))


@helper
def note_reaches(reaches, rows, positions, segments, segment):
    """Notes the last position that each row sees of a segment, and returns where the segment ends for them all."""
    furthest = -1
    for number in range(len(rows)):
        reach = positions[rows[number]] if segments[segment, 0] <= rows[number] < segments[segment, 1] else -1
        reaches[number], furthest = reach, max(furthest, reach)
    return min(segments[segment, 3], furthest + 1)
