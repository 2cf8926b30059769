"""The Triton product past 32-bit offsets. A tensor is 4 GB of address space, of which a CPU touches few pages."""

import pytest
import torch

from tests.support.interpreter import DEVICE

triton = pytest.importorskip("triton", reason="Triton is built for Linux only")
tl = pytest.importorskip("triton.language")
multiply_tile = pytest.importorskip("logparity_kernels.gpu.product").multiply_tile

WIDTH, SIDE = 16384, 64
FAR = 2**31 // WIDTH + 1


@triton.jit
def last_tile(rows, weight, result, count, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, SIDE: tl.constexpr):
    if (tl.program_id(0) == tl.num_programs(0) - 1) & (tl.program_id(1) == tl.num_programs(1) - 1):
        multiply_tile(rows, weight, None, result, count, INPUTS, OUTPUTS, SIDE, SIDE, 128)


def empty(*shape):
    return torch.empty(shape, dtype=torch.float16, device=DEVICE)


def test_triton_reaches_far_rows_and_their_results(in_triton):
    rows, weight, result = empty(FAR, WIDTH), empty(WIDTH, WIDTH), empty(FAR, WIDTH)
    rows[-1], weight[0] = 0.5, 0.25
    last_tile[triton.cdiv(FAR, SIDE), 1](rows, weight, result, FAR, WIDTH, WIDTH, SIDE)
    assert result[-1, 0] == WIDTH / 8


def test_triton_reaches_far_weights(in_triton):
    rows, weight, result = empty(1, WIDTH), empty(FAR, WIDTH), empty(1, FAR)
    rows[0], weight[-1] = 0.5, 0.25
    last_tile[1, triton.cdiv(FAR, SIDE)](rows, weight, result, 1, WIDTH, FAR, SIDE)
    assert result[0, -1] == WIDTH / 8
