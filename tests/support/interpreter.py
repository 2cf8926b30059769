"""The Triton kernels, on a GPU or in Triton's interpreter."""

import os
import warnings
from contextlib import contextmanager

import numpy as np
import pytest
import torch

from logparity_kernels.selection import in_triton

# scripts/test-gpu turns the interpreter off.
ON_GPU = os.environ.get("TRITON_INTERPRET") == "0"
DEVICE = torch.device("cuda" if ON_GPU else "cpu")


@contextmanager
def triton_kernels():
    """The interpreter is corrected where it differs from a GPU.

    It cannot multiply bfloat16, and cuts digits off where a GPU rounds to it. Its products are NumPy's, whose BLAS may
    round a row by its place in a tile. And NumPy warns of infinities that a GPU passes over in silence.
    """
    language = pytest.importorskip("triton.language", reason="Triton is built for Linux only")
    from triton.runtime import interpreter

    cast = interpreter.InterpreterBuilder.cast_impl

    def widened(handle):
        if handle.dtype.scalar == language.bfloat16:
            return (handle.data.astype(np.uint32) << 16).view(np.float32)
        return handle.data.astype(np.float32)

    def dot(_builder, left, right, sums, *_):
        products = widened(left).T[:, :, None] * widened(right)[:, None, :]
        return interpreter.TensorHandle(np.ascontiguousarray(products).sum(0) + sums.data, language.float32)

    def convert(builder, handle, kind):
        if kind.scalar == language.bfloat16:
            rounded = torch.from_numpy(widened(handle)).bfloat16().view(torch.uint16).numpy()
            return interpreter.TensorHandle(rounded, kind.scalar)
        if handle.dtype.scalar == language.bfloat16:
            handle = interpreter.TensorHandle(widened(handle), language.float32)
        return cast(builder, handle, kind)

    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        patch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)
        patch.setattr(interpreter.InterpreterBuilder, "cast_impl", convert)
        yield in_triton()
