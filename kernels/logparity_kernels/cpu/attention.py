"""Paged attention. Each lane is one query, so keys and values are read from their slots a number at a time."""

import numpy as np
import torch
from torch import Tensor

from logparity_kernels.cpu.compiling import flat, helper
from logparity_kernels.cpu.functions import exp, maximum, soft_cap
from logparity_kernels.cpu.lanes import (
    LANES,
    add_products,
    add_sums,
    fma,
    if_less,
    load,
    prefetch,
    splat,
    store,
    zero_sums,
)
from logparity_kernels.cpu.threads import threaded
from logparity_kernels.tiles import BLOCK, NO_PEAK, Scoring, Tiles

# Keys, or columns of values, whose sums are in registers at once.
_HEIGHT = 6
# A score is summed in chains of this length, which errs less than one long chain.
_CHAIN = 32
# Positions are compared as float32, which counts exactly up to here.
_NO_WINDOW = 2**24
_CACHE_LINE = 64


def attend(queries: Tensor, keys: Tensor, values: Tensor, tiles: Tiles, scoring: Scoring) -> Tensor:
    """Queries are [rows, heads, width], and the stores [slots, key heads, width]."""
    count, heads, width = queries.shape
    key_heads, value_width = values.shape[1:]
    result = torch.empty((count, heads, value_width), dtype=torch.float32)
    arrays = flat(queries.float()), flat(keys), flat(values), flat(result), *(part.numpy() for part in tiles)
    shape = key_heads, heads // key_heads, width, value_width
    options = float(scoring.scale), float(scoring.cap or 0), scoring.window or _NO_WINDOW
    _attend(queries.numel() * BLOCK, *arrays, *shape, *options)
    return result.to(queries.dtype)


@helper
def _six(first, last):
    """Where some are missing, the last stands in for them."""
    return (
        first,
        min(first + 1, last),
        min(first + 2, last),
        min(first + 3, last),
        min(first + 4, last),
        min(first + 5, last),
    )


@helper
def _fetch(store, places, count, width):
    """Slots lie anywhere, so the CPU cannot foresee them."""
    for key in range(count):
        for column in range(0, width, _CACHE_LINE // store.itemsize):
            prefetch(store, places[key] * width + column)


@helper
def _score(scores, queries, keys, places, count, width):
    for key in range(0, count, _HEIGHT):
        a, b, c, d, e, f = _six(key, count - 1)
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
                chain = add_products(chain, keys, starts, depth, load(queries, depth * LANES))
            sums = add_sums(sums, chain)
        for row in range(_HEIGHT):
            store(scores, (key + row) * LANES, sums[row])


@helper
def _weigh(scores, count, start, reach, peak, scale, cap, window):
    """Turns scores into weights. `reach` is each lane's last position. Returns the new peak, and the weights' sum."""
    for key in range(count):
        score = load(scores, key * LANES) * scale
        if cap:
            score = soft_cap(score, cap)
        distance = reach - (start + key)
        score = if_less(distance, 0.0, -np.inf, if_less(distance, window, score, -np.inf))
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
    for column in range(0, width, _HEIGHT):
        columns = _six(column, width - 1)
        sums = zero_sums(columns)
        for key in range(count):
            sums = add_products(sums, values, columns, places[key] * width, load(weights, key * LANES))
        for row in range(_HEIGHT):
            index = (column + row) * LANES
            store(mixed, index, fma(load(mixed, index), decay, sums[row]))


@threaded
def _attend(
    part, parts, queries, keys, values, result, tiles, segments, slots, positions,
    key_heads, group, width, value_width, scale, cap, window,
):  # fmt: skip
    lane_queries = np.zeros(width * LANES, np.float32)
    scores = np.empty((BLOCK + _HEIGHT) * LANES, np.float32)
    mixed = np.empty((value_width + _HEIGHT) * LANES, np.float32)
    reaches = np.empty(LANES, np.float32)
    rows, vectors, places = np.empty(LANES, np.int64), np.empty(LANES, np.int64), np.empty(BLOCK, np.int64)

    for job in range(part, len(tiles) * key_heads, parts):
        head, tile = divmod(job, len(tiles))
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
                end = min(segments[segment, 3], _reach(reaches, rows, positions, segments, segment) + 1)
                for start in range(segments[segment, 2], end, BLOCK):
                    count = min(BLOCK, end - start)
                    for key in range(count):
                        places[key] = slots[segments[segment, 4] + start + key] * key_heads + head
                    _fetch(keys, places, count, width)
                    _fetch(values, places, count, value_width)
                    _score(scores, lane_queries, keys, places, count, width)
                    higher, added = _weigh(scores, count, start, load(reaches, 0), peak, scale, cap, window)
                    decay = exp(peak - higher)
                    peak, mass = higher, fma(mass, decay, added)
                    _mix(mixed, decay, scores, values, places, count, value_width)

            for index in range(0, value_width * LANES, LANES):
                store(mixed, index, load(mixed, index) / mass)
            for lane in range(used):
                for column in range(value_width):
                    result[vectors[lane] * value_width + column] = mixed[column * LANES + lane]


@helper
def _reach(reaches, rows, positions, segments, segment):
    """Notes the last position that each lane sees of a segment, and returns the furthest."""
    furthest = -1
    for lane in range(LANES):
        reach = positions[rows[lane]] if segments[segment, 0] <= rows[lane] < segments[segment, 1] else -1
        reaches[lane], furthest = reach, max(furthest, reach)
    return furthest
