"""Compiles kernels."""

import zlib
from pathlib import Path
from typing import Any

import numba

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
