"""Who attends to whom in one packed forward pass. It is worked out once, and serves every layer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Numbers = NDArray[np.int64]
# Queries go in blocks, each with only the keys up to its last, which saves nearly half of a causal attention.
_CPU_BLOCK, _GPU_BLOCK = 96, 1024
# Single queries are batched where that pads their keys by no more than this share, plus a few.
_PADDING, _FREE_PADDING = 0.25, 32


@dataclass(frozen=True, slots=True)
class Span:
    """One task's tokens, ancestors first, up to the last that this pass computes."""

    slots: Numbers
    positions: Numbers
    ends: Numbers  # a token is seen by those from its own index to before this one
    queries: Numbers  # the indices to compute, ascending

    def keys(self, window: int | None) -> Numbers:
        """The indices that any of the queries may see."""
        seen = self.ends > self.queries[0]
        if window is not None:
            seen &= self.positions > self.positions[self.queries].min() - window
        return np.flatnonzero(seen)


class Singles(NamedTuple):
    """Queries from different tasks, one from each."""

    rows: Tensor
    slots: Tensor  # [queries * keys]
    mask: Tensor  # [queries, 1, 1, keys]


class Stretch(NamedTuple):
    """Queries from one task."""

    slots: Tensor
    blocks: list[tuple[slice, Tensor]]  # rows, and their mask over the leading keys


@dataclass(frozen=True, slots=True)
class Layout:
    singles: list[Singles]
    stretches: list[Stretch]

    @classmethod
    def of(cls, spans: Sequence[Span], window: int | None, like: Tensor) -> "Layout":
        singles, stretches, row = [], [], 0
        for span in spans:
            if len(span.queries) == 1:
                singles.append((row, span.slots[span.keys(window)]))
            else:
                stretches.append(_stretch(span, row, window, like))
            row += len(span.queries)
        return cls(list(_batch_singles(singles, like)), stretches)


def _stretch(span: Span, first_row: int, window: int | None, like: Tensor) -> Stretch:
    keys, height, blocks = span.keys(window), _CPU_BLOCK if like.is_cpu else _GPU_BLOCK, []
    indices, ends, positions = (_tensor(part, like) for part in (keys, span.ends[keys], span.positions[keys]))
    for start in range(0, len(span.queries), height):
        block = span.queries[start : start + height]
        count = int(np.searchsorted(keys, block[-1], side="right"))
        queries = _tensor(block, like)[:, None]
        visible = (indices[:count] <= queries) & (queries < ends[:count])
        if window is not None:
            visible &= _tensor(span.positions[block], like)[:, None] - window < positions[:count]
        blocks.append((slice(first_row + start, first_row + start + len(block)), _mask(visible, like)))
    return Stretch(_tensor(span.slots[keys], like), blocks)


def _batch_singles(singles: list[tuple[int, Numbers]], like: Tensor) -> Iterator[Singles]:
    singles.sort(key=lambda single: len(single[1]))
    while singles:
        limit = len(singles[0][1]) * (1 + _PADDING) + _FREE_PADDING
        count = sum(len(slots) <= limit for _, slots in singles)
        batch, singles = singles[:count], singles[count:]
        lengths = np.array([len(slots) for _, slots in batch])
        padded = np.empty((count, lengths[-1]), np.int64)
        for line, (_, slots) in zip(padded, batch, strict=True):
            # Padding repeats a real slot: one that was never written may hold a NaN, which no mask removes.
            line[: len(slots)], line[len(slots) :] = slots, slots[-1]
        visible = torch.from_numpy(np.arange(lengths[-1]) < lengths[:, None]).to(like.device)
        rows = np.array([row for row, _ in batch])
        yield Singles(_tensor(rows, like), _tensor(padded.ravel(), like), _mask(visible, like)[:, None, None])


def _tensor(numbers: Numbers, like: Tensor) -> Tensor:
    return torch.from_numpy(numbers).to(like.device)


def _mask(visible: Tensor, like: Tensor) -> Tensor:
    return like.new_zeros(visible.shape).masked_fill_(~visible, -torch.inf)
