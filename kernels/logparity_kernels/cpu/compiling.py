"""Compiles kernels, and hands them tensors."""

import zlib
from pathlib import Path
from typing import Any

import numba
import torch
from numpy.typing import NDArray
from torch import Tensor

_AS_INTEGERS = {torch.bfloat16: torch.uint16, torch.float16: torch.int16}
_SOURCES = zlib.crc32(b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))))


def helper(function: Any) -> Any:
    """For a function that only compiled code calls."""
    options = {"forceinline": True, "error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return numba.njit(function, **options)


def kernel(function: Any) -> Any:
    """Machine code is kept on disk, where there is a folder that can be written."""
    function.__qualname__ += f"_{_SOURCES:x}"  # Numba notices a change only in the kernel's own file
    try:
        return numba.njit(function, nogil=True, error_model="numpy", cache=True)
    except RuntimeError:
        return numba.njit(function, nogil=True, error_model="numpy")


def flat(tensor: Tensor) -> NDArray[Any]:
    """The same memory if it is contiguous, and otherwise a copy."""
    if tensor.dtype in _AS_INTEGERS:
        tensor = tensor.view(_AS_INTEGERS[tensor.dtype])
    return tensor.numpy().ravel()
