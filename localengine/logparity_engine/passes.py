"""One forward pass: what the device is told about it, and what a layer needs of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from logparity_kernels.memory import large_empty
from logparity_kernels.selection import Kernels
from logparity_kernels.tiles import Chain, Tiles, plan_tiles, tile_tables
from logparity_kernels.uploading import Arrays

Reach = tuple[int, int | None]  # of a layer's attention: how many query heads share a key head, and its window
Stores = tuple[Tensor, Tensor]  # a layer's keys and values, [slots, heads, width]


@dataclass(slots=True, kw_only=True)
class Pass:
    """The n-th attention uses the n-th pair of stores. All rows are written there before any is read, so a row may
    attend to one that another task brought to this pass."""

    kernels: Kernels
    chains: Sequence[Chain]
    tokens: Tensor  # of each row, as the next two
    positions: Tensor
    slots: Tensor
    tiles: dict[Reach, Tiles]
    stores: list[Stores]
    slot_count: int
    attentions: int = 0

    def tiles_for(self, reach: Reach) -> Tiles:
        """Only a network's first pass finds one that was not foreseen."""
        if reach not in self.tiles:
            self.tiles[reach] = plan_tiles(self.chains, *reach, self.slots.device)
        return self.tiles[reach]

    def next_stores(self, like: Tensor, key_shape: Sequence[int], value_shape: Sequence[int]) -> Stores:
        """The shapes are those of one token."""
        if self.attentions == len(self.stores):
            self.stores.append(new_stores(like, key_shape, value_shape, self.slot_count))
        self.attentions += 1
        return self.stores[self.attentions - 1]


# Gives each row's last hidden state.
Decoder = Callable[[Pass], Tensor]


def new_stores(like: Tensor, key_shape: Sequence[int], value_shape: Sequence[int], slot_count: int) -> Stores:
    keys, values = (large_empty((slot_count, *shape), like.dtype, like.device) for shape in (key_shape, value_shape))
    return keys, values


def describe(chains: Sequence[Chain], reaches: Sequence[Reach]) -> Arrays:
    """The number of rows decides the shape of each array but the last, which has the slots that attention reads."""
    tokens = np.array([token for chain in chains for token in chain.tokens], np.int64)
    positions = np.array([position for chain in chains for position in chain.positions], np.int64)
    slots = np.concatenate([chain.path[chain.first :] for chain in chains], dtype=np.int64)
    arrays: list[NDArray[Any]] = [tokens, positions, slots, positions.astype(np.int32)]
    paths = np.empty(0, np.int32)
    for reach in reaches:
        tiles, segments, path, _ = tile_tables(chains, *reach)
        segments[:, 4] += len(paths)
        paths = np.concatenate([paths, path])
        arrays += [_lengthened(tiles, len(tokens)), _lengthened(segments, 2 * len(tokens))]
    return [*arrays, paths]


def tiles_in(described: Sequence[Tensor], reaches: Sequence[Reach]) -> dict[Reach, Tiles]:
    _, _, _, positions, *tables, paths = described
    pairs = zip(reaches, tables[::2], tables[1::2], strict=True)
    return {reach: Tiles(tiles, segments, paths, positions) for reach, tiles, segments in pairs}


def _lengthened(table: NDArray[np.int32], length: int) -> NDArray[np.int32]:
    return np.concatenate([table, np.zeros((length - len(table), table.shape[1]), np.int32)])
