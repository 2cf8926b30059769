"""Who attends to whom in one packed forward pass. It is worked out once, and serves every layer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from logparity_engine.singles import Gathered, InPlace, Numbers, additive, batch

# Queries go in blocks, each with only the keys up to its last, which saves nearly half of a causal attention.
_CPU_BLOCK, _GPU_BLOCK = 96, 1024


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


class Stretch(NamedTuple):
    """Queries from one task."""

    slots: Tensor
    blocks: list[tuple[slice, Tensor]]  # rows, and their mask over the leading keys


@dataclass(frozen=True, slots=True)
class Layout:
    singles: list[tuple[Tensor, Gathered | InPlace]]
    stretches: list[Stretch]

    @classmethod
    def of(cls, spans: Sequence[Span], window: int | None, heads: int, store: Tensor) -> "Layout":
        singles, stretches, row = {}, [], 0
        for span in spans:
            if len(span.queries) == 1:
                singles[row] = span.slots[span.keys(window)]
            else:
                stretches.append(_stretch(span, row, window, store))
            row += len(span.queries)
        return cls(list(batch(singles, heads, store)), stretches)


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
        blocks.append((slice(first_row + start, first_row + start + len(block)), additive(visible, like)))
    return Stretch(_tensor(span.slots[keys], like), blocks)


def _tensor(numbers: Numbers, like: Tensor) -> Tensor:
    return torch.from_numpy(numbers).to(like.device)
