"""Attention for tasks that have one query each in a pass, which is every generating task."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Numbers = NDArray[np.int64]
# Queries are batched where that pads their keys by no more than this share, plus a few.
_PADDING, _FREE_PADDING = 0.25, 32


@dataclass(frozen=True, slots=True)
class Scoring:
    scale: float
    cap: float | None

    def capped(self, scores: Tensor) -> Tensor:
        return scores if self.cap is None else scores.div_(self.cap).tanh_().mul_(self.cap)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
        if self.cap is None:
            return torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=self.scale)
        scores = self.capped(query @ key.mT * self.scale) + mask
        return scores.softmax(-1, dtype=torch.float32).to(value.dtype) @ value


def additive(visible: Tensor, like: Tensor) -> Tensor:
    return like.new_zeros(visible.shape).masked_fill_(~visible, -torch.inf)


class Gathered:
    """Copies each query's keys and values side by side, for torch's own attention."""

    def __init__(self, slots: Numbers, real: NDArray[np.bool_], like: Tensor) -> None:
        self._slots = torch.from_numpy(slots).to(like.device)
        self._mask = additive(torch.from_numpy(real).to(like.device), like)[:, None, None]

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        """Queries are [rows, heads, width], and the stores [slots, key heads, width]."""
        key, value = (
            torch.embedding(store.flatten(1), self._slots).unflatten(2, store.shape[1:]) for store in (keys, values)
        )
        # The queries that share a key head stand in for a sequence, so that its keys are read once.
        shared = queries.unflatten(1, (keys.shape[1], -1))
        return scoring.attend(shared, key.transpose(1, 2), value.transpose(1, 2), self._mask).flatten(1, 2)


class InPlace:
    """Reads keys and values where they lie, as two sparse products. On a CPU that takes under half the time."""

    def __init__(self, slots: Numbers, real: NDArray[np.bool_], heads: int, store: Tensor) -> None:
        capacity, key_heads, _ = store.shape
        shape = len(slots), heads, slots.shape[1]
        places = np.flatnonzero(np.broadcast_to(real[:, None], shape))
        vectors = slots[:, None] * key_heads + (np.arange(heads) // (heads // key_heads))[:, None]
        self._vectors = torch.from_numpy(vectors.ravel()[places])
        self._starts = torch.from_numpy(np.concatenate([[0], real.sum(1).repeat(heads).cumsum()]))
        self._places = torch.from_numpy(places)
        self._padded = torch.full((len(slots) * heads, slots.shape[1]), -torch.inf, dtype=store.dtype)
        size = len(self._padded), capacity * key_heads
        self._pattern = torch.sparse_csr_tensor(
            self._starts, self._vectors, store.new_zeros(len(places)), size, check_invariants=False
        )

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        scores = torch.sparse.sampled_addmm(
            self._pattern, queries.flatten(0, 1), keys.flatten(0, 1).T, alpha=scoring.scale
        ).values()
        weights = self._padded.put_(self._places, scoring.capped(scores)).softmax(1).take(self._places)
        mixed = torch.embedding_bag(values.flatten(0, 1), self._vectors, self._starts, False, 0, False, weights, True)
        return mixed[0].view(*queries.shape[:2], -1)


def batch(seen: dict[int, Numbers], heads: int, store: Tensor) -> Iterator[tuple[Tensor, Gathered | InPlace]]:
    """`seen` has the slots that each row attends to. Yields rows, and the way to attend for them."""
    left = sorted(seen, key=lambda row: len(seen[row]))
    while left:
        limit = len(seen[left[0]]) * (1 + _PADDING) + _FREE_PADDING
        count = sum(len(seen[row]) <= limit for row in left)
        rows, left = sorted(left[:count]), left[count:]
        lengths = np.array([len(seen[row]) for row in rows])
        real = np.arange(lengths.max()) < lengths[:, None]
        # Padding repeats a real slot: one that was never written may hold a NaN, which no mask removes.
        slots = np.array([seen[row][0] for row in rows])[:, None].repeat(lengths.max(), 1)
        slots[real] = np.concatenate([np.sort(seen[row]) for row in rows])
        in_place = store.is_cpu and store.dtype == torch.float32
        way = InPlace(slots, real, heads, store) if in_place else Gathered(slots, real, store)
        yield torch.tensor(rows, device=store.device), way


# torch calls its sparse tensors a beta, once in a process. That is no news for an operator, so let it happen here.
with warnings.catch_warnings(action="ignore"):
    torch.zeros(1, 1).to_sparse_csr()
