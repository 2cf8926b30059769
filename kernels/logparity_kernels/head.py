"""The output head: from hidden states to logits, and from logits to logprobs, ranks and the top k.

Logits come with a summary of each block of them. Reading then needs the summaries and a few blocks, not the whole row.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from logparity_kernels.layers import Matrix

MAX_TOP = 128
BLOCK = 128
# A block's peak is never below this, so that a block without any mass gives no NaN.
LOWEST = torch.finfo(torch.float32).min


@dataclass(frozen=True, slots=True)
class Head:
    """logits = cap * tanh(matrix(hidden) * scale / cap), in float32."""

    matrix: Matrix
    scale: float = 1.0
    cap: float | None = None


class Logits(NamedTuple):
    values: Tensor  # [rows, vocabulary]
    peaks: Tensor  # [rows, blocks]
    masses: Tensor  # the sum of exp(value - peak) over each block

    @classmethod
    def around(cls, values: Tensor) -> "Logits":
        """With room for the summaries."""
        shape = len(values), -(-values.shape[1] // BLOCK)
        return cls(values, values.new_empty(shape), values.new_empty(shape))


class Reading(NamedTuple):
    """What a row of logits says about a target."""

    logprob: Tensor
    rank: Tensor  # one more than the number of tokens that are strictly more likely than the target
    top_logprobs: Tensor  # [targets, k], best first
    top_ids: Tensor  # among equals, the lower id first; any id where the value is minus infinity

    @classmethod
    def empty(cls, logits: Logits, count: int, k: int) -> "Reading":
        if not 0 <= k <= MAX_TOP:
            raise ValueError(f"k must be from 0 to {MAX_TOP}, not {k}")
        new, top = logits.values.new_empty, (count, min(k, logits.values.shape[1]))
        return cls(new(count), new(count, dtype=torch.int32), new(top), new(top, dtype=torch.int32))


def check_targets(logits: Logits, rows: Tensor, targets: Tensor) -> None:
    """What the kernels take on trust. `rows` and `targets` are on the CPU, so this waits for no device."""
    (height, size), count = logits.values.shape, len(targets)
    if not count or len(rows) != count or not 0 <= rows.numpy().min() <= rows.numpy().max() < height:
        raise ValueError(f"{count} targets need as many numbers of rows, each below {height}")
    if not 0 <= targets.numpy().min() <= targets.numpy().max() < size:
        raise ValueError(f"a target is outside the vocabulary, which has {size} tokens")
