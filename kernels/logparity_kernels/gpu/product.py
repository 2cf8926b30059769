"""The matrix product. One program sums a tile's whole depth in order, however few the rows are."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from logparity_kernels.gpu.functions import add_product
from logparity_kernels.gpu.launching import aligned, launch
from logparity_kernels.layers import Matrix

# With fewer outputs, wide tiles would leave most of a GPU idle while it generates.
_WIDE = 8192


def pack(weight: Tensor, bias: Tensor | None) -> Matrix:
    return Matrix(aligned(weight), None if bias is None else bias.float().clone(), *weight.shape)


def unpack(matrix: Matrix) -> Tensor:
    return matrix.packed


def tile_shape(dtype: torch.dtype, columns: int) -> dict[str, int]:
    """Rows in float32 need registers for their three terms and for a second set of sums."""
    if dtype == torch.float32:
        return {"ROWS": 64, "COLUMNS": columns, "STEP": 32, "num_warps": columns // 16, "num_stages": 3}
    return {"ROWS": 128, "COLUMNS": columns, "STEP": 64, "num_warps": columns // 16, "num_stages": 3}


def multiply(rows: Tensor, matrix: Matrix) -> Tensor:
    matrix.check(rows)
    result = rows.new_empty((*rows.shape[:-1], matrix.outputs))
    count, shape = result.numel() // matrix.outputs, tile_shape(rows.dtype, 128 if matrix.outputs >= _WIDE else 64)
    grid = triton.cdiv(count, shape["ROWS"]), triton.cdiv(matrix.outputs, shape["COLUMNS"])
    sizes = {"INPUTS": matrix.inputs, "OUTPUTS": matrix.outputs}
    launch(multiply_tile, grid, aligned(rows), matrix.packed, matrix.bias, result, count, **sizes, **shape)
    return result


@triton.jit(do_not_specialize=["count"])
def multiply_tile(
    rows, weight, bias, result, count,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    sums = sum_tile(rows, weight, bias, count, INPUTS, OUTPUTS, ROWS, COLUMNS, STEP)
    store_tile(result, sums, count, OUTPUTS, ROWS, COLUMNS)


@triton.jit
def sum_tile(
    rows, weight, bias, count,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Neighbouring programs have the same weights, which are then read from memory once."""
    top, first = tl.program_id(0) * ROWS, tl.program_id(1) * COLUMNS
    down, across, depth = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :], tl.arange(0, STEP)
    lefts = rows + top.to(tl.int64) * INPUTS + (down * INPUTS + depth[None, :])
    rights = weight + first.to(tl.int64) * INPUTS + (across * INPUTS + depth[:, None])
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, INPUTS, STEP):
        inside = (start + depth < INPUTS) | (INPUTS % STEP == 0)
        left = tl.load(lefts + start, (top + down < count) & inside[None, :], 0.0)
        right = tl.load(rights + start, (first + across < OUTPUTS) & inside[:, None], 0.0)
        sums = add_product(left, right, sums)
    if bias is not None:
        sums += tl.load(bias + first + across, first + across < OUTPUTS, 0.0)
    return sums


@triton.jit
def store_tile(result, sums, count, OUTPUTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    top, columns = tl.program_id(0) * ROWS, tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    down = tl.arange(0, ROWS)[:, None]
    places = result + top.to(tl.int64) * OUTPUTS + (down * OUTPUTS + columns)
    tl.store(places, sums.to(result.dtype.element_ty), (top + down < count) & (columns < OUTPUTS))
