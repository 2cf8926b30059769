"""Attention for many queries. Each has a lane, so keys and values are read from their slots a number at a time."""

import numpy as np

from logparity_kernels.cpu.attention.scores import HEIGHT, as_score, fetch, multiply, note_reaches, six
from logparity_kernels.cpu.compiling import helper
from logparity_kernels.cpu.functions import exp, maximum
from logparity_kernels.cpu.lanes import LANES, add_products, fma, load, splat, store, zero_sums
from logparity_kernels.tiles import BLOCK, NO_PEAK


@helper
def attend_many(tile, head, arrays, plan, shape, scoring):
    (queries, keys, values, result), (tiles, segments, slots, positions) = arrays, plan
    key_heads, group, width, value_width = shape
    lane_queries = np.zeros(width * LANES, np.float32)
    scores = np.empty((BLOCK + HEIGHT) * LANES, np.float32)
    mixed = np.empty((value_width + HEIGHT) * LANES, np.float32)
    reaches = np.empty(LANES, np.float32)
    rows, vectors, places = np.empty(LANES, np.int64), np.empty(LANES, np.int64), np.empty(BLOCK, np.int64)

    end_query = tiles[tile, 1] * group
    for first_query in range(tiles[tile, 0] * group, end_query, LANES):
        used = min(LANES, end_query - first_query)
        rows[used:] = -1  # in no segment
        for lane in range(used):
            rows[lane], member = divmod(first_query + lane, group)
            vectors[lane] = (rows[lane] * key_heads + head) * group + member
            for depth in range(width):
                lane_queries[depth * LANES + lane] = queries[vectors[lane] * width + depth]
        peak, mass = splat(NO_PEAK), splat(0.0)
        for index in range(0, len(mixed), LANES):
            store(mixed, index, splat(0.0))

        for segment in range(tiles[tile, 2], tiles[tile, 3]):
            end = note_reaches(reaches, rows, positions, segments, segment)
            for start in range(segments[segment, 2], end, BLOCK):
                count = min(BLOCK, end - start)
                for key in range(count):
                    places[key] = slots[segments[segment, 4] + start + key] * key_heads + head
                fetch(keys, places, count, width)
                fetch(values, places, count, value_width)
                multiply(scores, 0, LANES, lane_queries, keys, places, count, width)
                higher, added = _weigh(scores, count, start, load(reaches, 0), peak, scoring)
                decay = exp(peak - higher)
                peak, mass = higher, fma(mass, decay, added)
                _mix(mixed, decay, scores, values, places, count, value_width)

        for index in range(0, value_width * LANES, LANES):
            store(mixed, index, load(mixed, index) / mass)
        for lane in range(used):
            for column in range(value_width):
                result[vectors[lane] * value_width + column] = mixed[column * LANES + lane]


@helper
def _weigh(scores, count, start, reach, peak, scoring):
    """Turns products into weights. `reach` is each lane's last position. Returns the new peak, and the weights' sum."""
    for key in range(count):
        score = as_score(load(scores, key * LANES), reach - (start + key), scoring)
        store(scores, key * LANES, score)
        peak = maximum(peak, score)
    mass = splat(0.0)
    for key in range(count):
        weight = exp(load(scores, key * LANES) - peak)
        store(scores, key * LANES, weight)
        mass = mass + weight
    return peak, mass


@helper
def _mix(mixed, decay, weights, values, places, count, width):
    for column in range(0, width, HEIGHT):
        columns = six(column, width - 1, 1)
        sums = zero_sums(columns)
        for key in range(count):
            sums = add_products(sums, values, columns, places[key] * width, load(weights, key * LANES))
        for row in range(HEIGHT):
            index = (column + row) * LANES
            store(mixed, index, fma(load(mixed, index), decay, sums[row]))
