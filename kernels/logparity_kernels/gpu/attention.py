"""Paged attention. One program takes a tile's queries for one key head, and reads keys and values from their slots."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from logparity_kernels.gpu.functions import add_product, soft_cap
from logparity_kernels.gpu.launching import aligned, launch
from logparity_kernels.tiles import BLOCK, NO_PEAK, QUERIES, Scoring, Tiles

_NO_PEAK = tl.constexpr(NO_PEAK)
_NO_WINDOW = 2**31 - 1
_LEAST_SIDE = 16  # of a product on tensor cores


def tile_shape(dtype: torch.dtype, width: int) -> dict[str, int]:
    """The largest that stay in registers. `KEYS` divides `BLOCK`, so keys stay aligned to their positions."""
    halvings = (dtype == torch.float32) + (width > 128)
    queries = _LEAST_SIDE if dtype == torch.float32 else QUERIES >> halvings
    return {"QUERIES": queries, "KEYS": BLOCK >> halvings, "num_warps": 4 if width <= 128 else 8, "num_stages": 2}


def attend(queries: Tensor, keys: Tensor, values: Tensor, tiles: Tiles, scoring: Scoring) -> Tensor:
    """Queries are [rows, heads, width], and the stores [slots, key heads, width]."""
    count, heads, width = queries.shape
    key_heads, value_width = values.shape[1:]
    result, group = queries.new_empty((count, heads, value_width)), heads // key_heads
    padded, value_padded = (max(_LEAST_SIDE, triton.next_power_of_2(size)) for size in (width, value_width))
    shape = tile_shape(queries.dtype, max(padded, value_padded))
    shape |= {"KEY_HEADS": key_heads, "GROUP": group, "WIDTH": width, "PADDED": padded}
    shape |= {"VALUE_WIDTH": value_width, "VALUE_PADDED": value_padded}
    grid = len(tiles.tiles), triton.cdiv(max(QUERIES, group), shape["QUERIES"]), key_heads
    options = float(scoring.scale), scoring.cap and float(scoring.cap), scoring.window or _NO_WINDOW
    launch(attend_tile, grid, aligned(queries), keys, values, result, *tiles, *options, **shape)
    return result


@triton.jit(do_not_specialize=["window"])
def attend_tile(
    queries, keys, values, result, tiles, segments, slots, positions, scale, cap, window,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr,
    VALUE_WIDTH: tl.constexpr, VALUE_PADDED: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    tile, head = tiles + tl.program_id(0) * 4, tl.program_id(2)
    first_query, end_query = tl.load(tile) * GROUP + tl.program_id(1) * QUERIES, tl.load(tile + 1) * GROUP
    if first_query < end_query:
        numbers = tl.minimum(first_query + tl.arange(0, QUERIES), end_query - 1)  # spare rows repeat the last query
        rows = numbers // GROUP
        vectors = (rows * KEY_HEADS + head) * GROUP + numbers % GROUP
        query, own_positions = _load_vectors(queries, vectors, WIDTH, PADDED), tl.load(positions + rows)
        peak, mass = tl.full((QUERIES,), _NO_PEAK, tl.float32), tl.zeros((QUERIES,), tl.float32)
        mixed = tl.zeros((QUERIES, VALUE_PADDED), tl.float32)

        for number in range(tl.load(tile + 2), tl.load(tile + 3)):
            segment = segments + number * 5
            # The last position that each query sees of this segment.
            reach = tl.where((tl.load(segment) <= rows) & (rows < tl.load(segment + 1)), own_positions, -1)
            end, path = tl.minimum(tl.load(segment + 3), tl.max(reach, 0) + 1), slots + tl.load(segment + 4)
            for start in range(tl.load(segment + 2), end, KEYS):
                seen = start + tl.arange(0, KEYS)
                # Past the end the last key repeats: a slot that was never written may hold a NaN.
                places = tl.load(path + tl.minimum(seen, end - 1)) * KEY_HEADS + head
                key = tl.trans(_load_vectors(keys, places, WIDTH, PADDED))
                scores = add_product(query, key, tl.zeros((QUERIES, KEYS), tl.float32)) * scale
                if cap is not None:
                    scores = soft_cap(scores, cap)
                distance = reach[:, None] - seen[None, :]
                scores = tl.where((distance >= 0) & (distance < window), scores, -float("inf"))
                higher = tl.maximum(peak, tl.max(scores, 1))
                weights, decay = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
                peak, mass = higher, mass * decay + tl.sum(weights, 1)
                value = _load_vectors(values, places, VALUE_WIDTH, VALUE_PADDED)
                mixed = add_product(weights.to(value.dtype), value, mixed * decay[:, None])

        columns = tl.arange(0, VALUE_PADDED)[None, :]
        real = (first_query + tl.arange(0, QUERIES)[:, None] < end_query) & (columns < VALUE_WIDTH)
        places_out = result + vectors.to(tl.int64)[:, None] * VALUE_WIDTH + columns
        tl.store(places_out, (mixed / mass[:, None]).to(result.dtype.element_ty), real)


@triton.jit
def _load_vectors(store, numbers, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    columns = tl.arange(0, PADDED)[None, :]
    return tl.load(store + numbers.to(tl.int64)[:, None] * WIDTH + columns, columns < WIDTH, 0.0)
