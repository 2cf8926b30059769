"""Paged attention, in two forms that round alike: one for tiles with many queries, and one for those with few."""

import numpy as np
from torch import Tensor

from logparity_kernels.arrays import as_floats, as_tensor, flat
from logparity_kernels.cpu.attention.few import MOST_QUERIES, attend_few
from logparity_kernels.cpu.attention.many import attend_many
from logparity_kernels.cpu.lanes import LANES
from logparity_kernels.cpu.threads import threaded
from logparity_kernels.tiles import BLOCK, Scoring, Tiles

# Positions are compared as float32, which counts exactly up to here.
_NO_WINDOW = 2**24


def attend(queries: Tensor, keys: Tensor, values: Tensor, tiles: Tiles, scoring: Scoring) -> Tensor:
    """Queries are [rows, heads, width], and the stores [slots, key heads, width]."""
    count, heads, width = queries.shape
    key_heads, value_width = values.shape[1:]
    result = np.empty((count, heads, value_width), np.float32)
    arrays = as_floats(queries).ravel(), flat(keys), flat(values), result.ravel(), *(part.numpy() for part in tiles)
    shape = key_heads, heads // key_heads, width, value_width
    options = float(scoring.scale), float(scoring.cap or 0), scoring.window or _NO_WINDOW
    _attend(result.size * BLOCK, *arrays, *shape, *options)
    return as_tensor(result, queries.dtype)


@threaded
def _attend(
    part, parts, queries, keys, values, result, tiles, segments, slots, positions,
    key_heads, group, width, value_width, scale, cap, window,
):  # fmt: skip
    arrays, plan = (queries, keys, values, result), (tiles, segments, slots, positions)
    shape, scoring = (key_heads, group, width, value_width), (scale, cap, window)
    fills_lanes = width % LANES == 0 and value_width % LANES == 0
    for job in range(part, len(tiles) * key_heads, parts):
        head, tile = divmod(job, len(tiles))
        if tiles[tile, 0] == tiles[tile, 1]:
            continue
        if fills_lanes and (tiles[tile, 1] - tiles[tile, 0]) * group <= MOST_QUERIES:
            attend_few(tile, (job + parts) % len(tiles), head, arrays, plan, shape, scoring)
        else:
            attend_many(tile, head, arrays, plan, shape, scoring)
