"""Launches a kernel so that the same code runs whatever the batch is."""

from typing import Any

import torch
from torch import Tensor

from logparity_kernels.uploading import ALIGNMENT


def aligned(tensor: Tensor) -> Tensor:
    """Triton compiles other code for an unaligned tensor, which may sum in another order."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % ALIGNMENT else tensor


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *arguments: object, **constants: object) -> None:
    with torch.cuda.device_of(first):  # Triton launches on the thread's current device
        # Where the compiler copies a loop's body, it could fuse a multiplication and an addition in one copy alone.
        kernel[grid](first, *arguments, **constants, enable_fp_fusion=False)
