"""Tensors as the CPU's kernels take them, and back. A step does this hundreds of times, so it spares torch calls."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_AS_INTEGERS = {torch.bfloat16: torch.uint16, torch.float16: torch.int16}


def flat(tensor: Tensor) -> NDArray[Any]:
    """The same memory if it is contiguous, and otherwise a copy."""
    if tensor.dtype in _AS_INTEGERS:
        tensor = tensor.view(_AS_INTEGERS[tensor.dtype])
    return tensor.numpy().ravel()


def as_floats(tensor: Tensor) -> NDArray[np.float32]:
    return (tensor if tensor.dtype is torch.float32 else tensor.float()).numpy()


def as_tensor(floats: NDArray[np.float32], dtype: torch.dtype) -> Tensor:
    tensor = torch.from_numpy(floats)
    return tensor if dtype is torch.float32 else tensor.to(dtype)
