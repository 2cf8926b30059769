"""Sends several arrays to a device in one copy, since each copy makes the host wait for the device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Arrays = Sequence[NDArray[Any]]

# Triton compiles other code for a tensor that starts elsewhere, which may sum in another order.
ALIGNMENT = 16
_DTYPES = {np.int32: torch.int32, np.int64: torch.int64, np.float32: torch.float32}


def bytes_needed(arrays: Arrays) -> int:
    return sum(map(_room_for, arrays))


def upload(arrays: Arrays, device: torch.device) -> list[Tensor]:
    return upload_into(torch.empty(bytes_needed(arrays), dtype=torch.uint8, device=device), arrays)


def upload_into(buffer: Tensor, arrays: Arrays) -> list[Tensor]:
    """An array's place in the buffer depends only on the sizes of those before it."""
    joined, places, start = np.empty(bytes_needed(arrays), np.uint8), [], 0
    for array in arrays:
        places.append(slice(start, start + array.nbytes))
        joined[places[-1]] = array.ravel().view(np.uint8)
        start += _room_for(array)
    buffer[:start].copy_(torch.from_numpy(joined))
    return [
        buffer[place].view(_DTYPES[array.dtype.type]).view(array.shape)
        for array, place in zip(arrays, places, strict=True)
    ]


def _room_for(array: NDArray[Any]) -> int:
    return -(-array.nbytes // ALIGNMENT) * ALIGNMENT
