"""Attention for few queries, such as one generated token's. They would leave most lanes idle.

So the lanes hold keys, and then columns of values. Every sum has the terms and the order that it has in `many`.
Memory sets the pace, so a block's values are fetched while its keys are read, and the next keys while its values are.
"""

import numpy as np

from logparity_kernels.cpu.attention.scores import HEIGHT, as_score, fetch, multiply, note_reaches, six
from logparity_kernels.cpu.compiling import helper
from logparity_kernels.cpu.functions import exp, highest, maximum
from logparity_kernels.cpu.lanes import (
    LANES,
    add_products,
    fma,
    get_lane,
    load,
    load_in_order,
    prefetch,
    splat,
    store,
    store_transposed,
    zero_sums,
)
from logparity_kernels.tiles import BLOCK, NO_PEAK

MOST_QUERIES = 2 * HEIGHT
_OFFSETS = np.arange(BLOCK, dtype=np.float32)


@helper
def attend_few(tile, next_tile, head, arrays, plan, shape, scoring):
    """Both widths must be multiples of `LANES`."""
    (queries, keys, values, result), (tiles, segments, slots, positions) = arrays, plan
    key_heads, group, width, value_width = shape
    used = (tiles[tile, 1] - tiles[tile, 0]) * group
    lane_keys, scores = np.empty(width * LANES, np.float32), np.empty(MOST_QUERIES * BLOCK, np.float32)
    mixed, masses = np.zeros(used * value_width, np.float32), np.zeros(used, np.float32)
    peaks, decays, reaches = np.full(used, NO_PEAK, np.float32), np.empty(used, np.float32), np.empty(used, np.float32)
    rows, vectors = np.empty(used, np.int64), np.empty(used, np.int64)
    places, upcoming = np.empty(BLOCK, np.int64), np.empty(BLOCK, np.int64)
    for query in range(used):
        rows[query], member = divmod(tiles[tile, 0] * group + query, group)
        vectors[query] = (rows[query] * key_heads + head) * group + member

    for segment in range(tiles[tile, 2], tiles[tile, 3]):
        end = note_reaches(reaches, rows, positions, segments, segment)
        for start in range(segments[segment, 2], end, BLOCK):
            count = min(BLOCK, end - start)
            _find_block(places, segments, slots, segment, start, key_heads, head)
            if start + BLOCK < end:
                _find_block(upcoming, segments, slots, segment, start + BLOCK, key_heads, head)
            else:
                following = segment + 1 if segment + 1 < tiles[tile, 3] else tiles[next_tile, 2]
                _find_block(upcoming, segments, slots, following, segments[following, 2], key_heads, head)
            if start == segments[segment, 2]:
                fetch(keys, places, count, width)
            for key in range(0, count, LANES):
                for depth in range(0, width, LANES):
                    store_transposed(lane_keys, depth * LANES, keys, places, key, width, depth)
                    for lane in range(LANES):
                        prefetch(values, places[key + lane] * value_width + depth)
                multiply(scores, key, BLOCK, lane_keys, queries, vectors, used, width)
            for query in range(used):
                higher, added = _weigh(scores, query * BLOCK, count, reaches[query] - start, peaks[query], scoring)
                decay = exp(splat(peaks[query]) - higher)
                peaks[query], decays[query] = higher, get_lane(decay, 0)
                masses[query] = get_lane(fma(masses[query], decay, added), 0)
            _mix(mixed, decays, scores, values, places, count, value_width, keys, upcoming, width)

    for query in range(used):
        for column in range(0, value_width, LANES):
            mean = load(mixed, query * value_width + column) / masses[query]
            store(result, vectors[query] * value_width + column, mean)


@helper
def _find_block(places, segments, slots, segment, start, key_heads, head):
    """The segment's last key stands in for those that are missing, which no query sees."""
    for key in range(BLOCK):
        places[key] = slots[segments[segment, 4] + min(start + key, segments[segment, 3] - 1)] * key_heads + head


@helper
def _weigh(scores, origin, count, reach, peak, scoring):
    """Turns a query's products into weights. Returns the new peak, and the weights' sum."""
    tops = splat(peak)
    for key in range(0, count, LANES):
        score = as_score(load(scores, origin + key), reach - load(_OFFSETS, key), scoring)
        store(scores, origin + key, score)
        tops = maximum(tops, score)
    higher, mass = highest(tops), np.float32(0)
    for index in range(origin, origin + count, LANES):
        store(scores, index, exp(load(scores, index) - higher))
    for key in range(count):
        mass += scores[origin + key]
    return higher, mass


@helper
def _mix(mixed, decays, weights, values, places, count, width, keys, upcoming, key_width):
    for first in range(0, len(decays), HEIGHT):
        starts = six(first, len(decays) - 1, BLOCK)
        for column in range(0, width, LANES):
            sums = zero_sums(starts)
            for key in range(count):
                prefetch(keys, upcoming[key] * key_width + column)
                sums = add_products(sums, weights, starts, key, load_in_order(values, places[key] * width + column))
            for query in range(first, min(first + HEIGHT, len(decays))):
                index = query * width + column
                store(mixed, index, fma(load(mixed, index), decays[query], sums[query - first]))
