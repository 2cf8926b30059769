"""The parts of a transformer's layer that are computed a row at a time."""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from logparity_kernels.arrays import flat


@dataclass(frozen=True)
class Matrix:
    """`rows @ weight.T + bias`, accumulated in float32."""

    packed: Tensor  # the weight, laid out as the kernel that packed it wants
    bias: Tensor | None  # float32
    outputs: int
    inputs: int

    @cached_property
    def arrays(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """The weight and the bias for the CPU's kernel, to which an empty bias is none."""
        return flat(self.packed), np.empty(0, np.float32) if self.bias is None else flat(self.bias)

    def check(self, rows: Tensor) -> None:
        if rows.shape[-1] != self.inputs:
            raise ValueError(f"a matrix with {self.inputs} inputs does not fit rows of {rows.shape[-1]}")


@dataclass(frozen=True)
class Norm:
    """RMSNorm, or LayerNorm if it is centred."""

    weight: Tensor  # float32, as the bias is
    bias: Tensor
    epsilon: float
    centred: bool

    @cached_property
    def arrays(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """The weight and the bias for the CPU's kernel."""
        return flat(self.weight), flat(self.bias)

    def check(self, rows: Tensor) -> None:
        if rows.shape[-1] != self.weight.numel():
            raise ValueError(f"a norm of width {len(self.weight)} does not fit rows of {rows.shape[-1]}")


@dataclass(frozen=True)
class Rotation:
    """Rotary positions, which turn each number in a head's first half with the one at its place in the second."""

    table: Tensor  # float32, [positions, 2, half a head]: the cosines and the sines
    query_norm: Norm | None = None  # RMSNorms over each head, which come first
    key_norm: Norm | None = None


class Activation(IntEnum):
    SILU = 0
    GELU = 1
    GELU_TANH = 2


def narrowest(weight: Tensor) -> Tensor:
    """In 16 bits where that loses nothing, as is so for a 16-bit checkpoint that was loaded in float32."""
    if weight.dtype == torch.float32:
        for dtype in (torch.bfloat16, torch.float16):
            narrow = weight.to(dtype)
            if torch.equal(narrow.float(), weight):
                return narrow
    return weight
