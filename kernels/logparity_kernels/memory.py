"""Large buffers."""

import math

import numpy as np
import torch
from torch import Tensor

_CACHE_LINE = 64


def large_empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Like `torch.empty`. But NumPy asks Linux for huge pages, which spare most page faults and TLB misses."""
    if device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    size = math.prod(shape) * dtype.itemsize
    memory = torch.from_numpy(np.empty(size + _CACHE_LINE, np.uint8))
    start = -memory.data_ptr() % _CACHE_LINE
    return memory[start : start + size].view(dtype).view(shape)
