"""Who attends to whom in one forward pass. It is worked out once, and serves every layer.

Keys are read from their slots in blocks that start at a multiple of `BLOCK` positions, in order of position. A block
that a query may not see leaves its sums as they were, bit for bit. So any queries can share a tile, and those that
begin alike do: their common blocks are then read once.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from logparity_kernels.uploading import upload

BLOCK = 64
# A tile has this many queries for each key head, or one token's if those are more.
QUERIES = 64
# Where a running peak starts. Minus infinity would give a NaN in a block that a query sees nothing of.
NO_PEAK = -1e30


class Chain(NamedTuple):
    """Tokens to compute, each the child of the one before."""

    path: NDArray[np.int32]  # the slot at each position, from the first ancestor to the last of the tokens
    tokens: Sequence[int]

    @property
    def first(self) -> int:
        return len(self.path) - len(self.tokens)

    @property
    def positions(self) -> range:
        return range(self.first, len(self.path))

    @property
    def landmarks(self) -> NDArray[np.int32]:
        """The last slot of each whole block. A slot has one line of ancestors, so it stands for all before it."""
        return self.path[BLOCK - 1 :: BLOCK]


@dataclass(frozen=True, slots=True)
class Scoring:
    """score = cap * tanh(query . key * scale / cap)"""

    scale: float
    cap: float | None = None
    window: int | None = None  # a query sees this many positions, its own included


class Tiles(NamedTuple):
    """All int32. Rows are the chains' tokens, in order."""

    tiles: Tensor  # first row, end row, first segment, end segment; one without rows is skipped
    segments: Tensor  # first row, end row, first position, end position, where position 0 would be in `slots`
    slots: Tensor
    positions: Tensor  # of each row


class _Piece(NamedTuple):
    """As much of a chain as fits in a tile."""

    chain: int
    first_row: int
    end_row: int
    start: int  # the position of the first block that it sees
    end: int
    shared: int  # the positions, in whole blocks, that it has in common with the piece before


def by_kinship(chains: Sequence[Chain]) -> list[Chain]:
    """Chains that begin alike become neighbours."""
    return sorted(chains, key=lambda chain: chain.landmarks.tobytes())


def plan_tiles(chains: Sequence[Chain], group: int, window: int | None, device: torch.device) -> Tiles:
    return Tiles(*upload(tile_tables(chains, group, window), device))


def tile_tables(chains: Sequence[Chain], group: int, window: int | None) -> list[NDArray[np.int32]]:
    """The fields of `Tiles`. `group` query heads share a key head. A row has at most one tile, and two segments."""
    height = max(1, QUERIES // group)
    tiles: list[tuple[int, ...]] = []
    segments: list[tuple[int, ...]] = []
    for pieces, common in _gather(_pieces(chains, height, window), height):
        rows, first_segment = (pieces[0].first_row, pieces[-1].end_row), len(segments)
        start = min(piece.start for piece in pieces)
        if start < common:
            segments.append((*rows, start, common, pieces[0].chain))
        for piece in pieces:
            if common < piece.end:
                segments.append((piece.first_row, piece.end_row, max(piece.start, common), piece.end, piece.chain))
        tiles.append((*rows, first_segment, len(segments)))

    # Of each path, only the part that a segment reads is sent.
    lowest = [len(chain.path) for chain in chains]
    for _, _, start, _, number in segments:
        lowest[number] = min(lowest[number], start)
    parts = [chain.path[low:] for chain, low in zip(chains, lowest, strict=True)]
    origins = np.cumsum([len(part) for part in parts]) - [len(chain.path) for chain in chains]
    table = np.array(segments, np.int32)
    table[:, 4] = origins[table[:, 4]]
    positions = [position for chain in chains for position in chain.positions]
    return [np.array(tiles, np.int32), table, np.concatenate(parts), np.array(positions, np.int32)]


def _pieces(chains: Sequence[Chain], height: int, window: int | None) -> Iterator[_Piece]:
    row = 0
    for number, chain in enumerate(chains):
        shared = _shared(chains[number - 1], chain) if number else 0
        for first in chain.positions[::height]:
            end = min(first + height, len(chain.path))
            start = 0 if window is None else max(0, first - window + 1) // BLOCK * BLOCK
            yield _Piece(number, row, row + end - first, start, end, min(shared, end // BLOCK * BLOCK))
            row, shared = row + end - first, 0


def _shared(one: Chain, other: Chain) -> int:
    blocks = min(len(one.path), len(other.path)) // BLOCK
    return blocks and BLOCK * int(np.count_nonzero(one.landmarks[:blocks] == other.landmarks[:blocks]))


def _gather(pieces: Iterator[_Piece], height: int) -> Iterator[tuple[list[_Piece], int]]:
    """Each tile's pieces, and the positions that they have in common."""
    members = [next(pieces)]
    common = longest = members[0].end
    for piece in pieces:
        joint, reach = min(common, piece.shared), max(longest, piece.end)
        fits = piece.end_row - members[0].first_row <= height
        # What the members do not share is read one after another, where tiles of their own would run side by side.
        if fits and joint - piece.start >= reach - joint:
            members.append(piece)
            common, longest = joint, reach
        else:
            yield members, common
            members = [piece]
            common = longest = piece.end
    yield members, common
