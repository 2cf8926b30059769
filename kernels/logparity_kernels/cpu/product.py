"""The matrix product. Weights lie in panels of 16 outputs, and are widened to float32 in registers.

Each output is summed along its inputs in chains of `_CHAIN`, which are then added up in order.
"""

import numpy as np
import torch
from torch import Tensor

from logparity_kernels.cpu.compiling import flat, helper
from logparity_kernels.cpu.functions import load_until, store_until
from logparity_kernels.cpu.lanes import LANES, add_products, add_sums, load, prefetch, zero_sums
from logparity_kernels.cpu.threads import threaded
from logparity_kernels.layers import Matrix
from logparity_kernels.memory import large_empty

_CHAIN = 96
# Six rows of sums and one of weights fill the registers of AVX2.
_HEIGHT = 6
# Rows go in bands that stay in a core's second cache while the panels pass.
_BAND_VALUES = 2**16
_LEAST_BAND = 4 * _HEIGHT
_NO_BIAS = np.empty(0, np.float32)


def _lane_order(dtype: torch.dtype) -> Tensor:
    """The output at each place of a panel's line, so that `load` gives them in order."""
    places = torch.arange(LANES)
    return places.view(2, -1).T.flatten() if dtype == torch.bfloat16 else places


def pack(weight: Tensor, bias: Tensor | None) -> Matrix:
    outputs, inputs = weight.shape
    panels = -(-outputs // LANES)
    order = (torch.arange(panels)[:, None] * LANES + _lane_order(weight.dtype)).clamp_(max=outputs - 1)
    packed = large_empty((panels, inputs, LANES), weight.dtype, weight.device)
    return Matrix(packed.copy_(weight[order].mT), None if bias is None else bias.float(), outputs, inputs)


def unpack(matrix: Matrix) -> Tensor:
    return matrix.packed.mT[:, _lane_order(matrix.packed.dtype).argsort()].flatten(0, 1)[: matrix.outputs]


def multiply(rows: Tensor, matrix: Matrix, dtype: torch.dtype | None = None) -> Tensor:
    """The result is rounded to `dtype`, or to that of the rows."""
    matrix.check(rows)
    # For a result as large as logits, NumPy asks Linux for huge pages.
    result = torch.from_numpy(np.empty((*rows.shape[:-1], matrix.outputs), np.float32))
    bias = _NO_BIAS if matrix.bias is None else flat(matrix.bias)
    arrays = flat(rows.float()), flat(matrix.packed), bias, flat(result)
    _multiply(result.numel() * matrix.inputs, *arrays, matrix.inputs, matrix.outputs)
    return result.to(dtype or rows.dtype)


@helper
def _sum_products(rows, starts, weights, panel, inputs, ahead, pace):
    sums = zero_sums(starts)
    for first in range(0, inputs, _CHAIN):
        chain = zero_sums(starts)
        for depth in range(first, min(first + _CHAIN, inputs)):
            prefetch(weights, ahead + depth * pace)
            chain = add_products(chain, rows, starts, depth, load(weights, panel + depth * LANES))
        sums = add_sums(sums, chain)
    return sums


@helper
def _store_rows(sums, count, bias, result, start, end, outputs):
    for row in range(count):
        store_until(result, start + row * outputs, end + row * outputs, sums[row] + bias)


@threaded
def _multiply(part, parts, rows, weights, biases, result, inputs, outputs):
    count, panels, panel_size = len(rows) // inputs, -(-outputs // LANES), inputs * LANES
    bands = -(-count // max(_LEAST_BAND, _BAND_VALUES // inputs))
    band = -(-count // (max(bands, 1) * _HEIGHT)) * _HEIGHT
    for top in range(0, count, max(band, 1)):
        bottom = min(top + band, count)
        # While one panel is worked on the next is fetched, a share of it with each group of rows.
        pace = -(-LANES // -(-(bottom - top) // _HEIGHT))
        for number in range(panels * part // parts, panels * (part + 1) // parts):
            panel, column = number * panel_size, number * LANES
            bias = load_until(biases, column, len(biases), 0.0)
            ahead = panel + panel_size
            for row in range(top, bottom, _HEIGHT):
                height = min(_HEIGHT, bottom - row)
                first, last = row * inputs, (row + height - 1) * inputs
                walk = weights, panel, inputs, ahead, pace
                place = result, row * outputs + column, (row + 1) * outputs, outputs
                # Where rows are missing, the last stands in for them.
                if height > 4:
                    six = first, first + inputs, first + 2 * inputs, first + 3 * inputs, first + 4 * inputs, last
                    _store_rows(_sum_products(rows, six, *walk), height, bias, *place)
                elif height > 2:
                    four = first, first + inputs, first + 2 * inputs, last
                    _store_rows(_sum_products(rows, four, *walk), height, bias, *place)
                else:
                    _store_rows(_sum_products(rows, (first, last), *walk), height, bias, *place)
                ahead = min(ahead + inputs * pace, panel + 2 * panel_size - inputs * pace)
