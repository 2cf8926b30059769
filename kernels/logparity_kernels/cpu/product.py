"""The matrix product. Weights lie in panels of 16 or 32 outputs, and are widened to float32 in registers.

Each output is summed along its inputs in chains of `_CHAIN`, which are then added up in order. So the panels'
width changes no bit.
"""

import numpy as np
import torch
from torch import Tensor

from logparity_kernels.arrays import as_floats, as_tensor
from logparity_kernels.cpu.compiling import helper
from logparity_kernels.cpu.functions import load_until, store_until
from logparity_kernels.cpu.lanes import HAS_WIDE_REGISTERS, LANES, add_products, load, prefetch, splat, store, zero_sums
from logparity_kernels.cpu.threads import threaded
from logparity_kernels.layers import Matrix
from logparity_kernels.memory import large_empty

_CHAIN = 96
# Where there are registers for it, each number read from a row serves two vectors of weights.
_WIDTH = 2 * LANES if HAS_WIDE_REGISTERS else LANES
# This much of a panel stays in a core's first cache while the rows pass.
_SPAN = (2 if HAS_WIDE_REGISTERS else 3) * _CHAIN
# Six rows of sums and one of weights fill the registers of AVX2.
_HEIGHT = 6
# Rows go in bands that stay in a core's second cache while the panels pass.
_BAND_VALUES = 2**16
_LEAST_BAND = 4 * _HEIGHT


def _lane_order(dtype: torch.dtype) -> Tensor:
    """The output at each place of a panel's line, so that `load` gives them in order."""
    places = torch.arange(_WIDTH)
    return places.view(-1, 2, LANES // 2).mT.flatten() if dtype == torch.bfloat16 else places


def pack(weight: Tensor, bias: Tensor | None) -> Matrix:
    outputs, inputs = weight.shape
    panels = -(-outputs // _WIDTH)
    order = (torch.arange(panels)[:, None] * _WIDTH + _lane_order(weight.dtype)).clamp_(max=outputs - 1)
    packed = large_empty((panels, inputs, _WIDTH), weight.dtype, weight.device)
    return Matrix(packed.copy_(weight[order].mT), None if bias is None else bias.float(), outputs, inputs)


def unpack(matrix: Matrix) -> Tensor:
    return matrix.packed.mT[:, _lane_order(matrix.packed.dtype).argsort()].flatten(0, 1)[: matrix.outputs]


def multiply(rows: Tensor, matrix: Matrix, dtype: torch.dtype | None = None) -> Tensor:
    """The result is rounded to `dtype`, or to that of the rows."""
    matrix.check(rows)
    floats, inputs, outputs = as_floats(rows), matrix.inputs, matrix.outputs
    # For a result as large as logits, NumPy asks Linux for huge pages.
    result = np.empty((*floats.shape[:-1], outputs), np.float32)
    _multiply(result.size * inputs, floats.ravel(), *matrix.arrays, result.ravel(), inputs, outputs)
    return as_tensor(result, dtype or rows.dtype)


@helper
def _add_to(sums, place, chain):
    for row in range(len(chain)):
        store(sums, place + row * _WIDTH, load(sums, place + row * _WIDTH) + chain[row])


@helper
def _add_chains(sums, place, rows, starts, weights, panel, start, end, ahead, pace):
    for first in range(start, end, _CHAIN):
        left = right = zero_sums(starts)
        for depth in range(first, min(first + _CHAIN, end)):
            prefetch(weights, ahead + (depth - start) * pace)
            line = panel + depth * _WIDTH
            left = add_products(left, rows, starts, depth, load(weights, line))
            if HAS_WIDE_REGISTERS:
                right = add_products(right, rows, starts, depth, load(weights, line + LANES))
        _add_to(sums, place, left)
        if HAS_WIDE_REGISTERS:
            _add_to(sums, place + LANES, right)


@helper
def _add_span(sums, rows, top, bottom, inputs, weights, panel, start, end):
    # While one span is worked on the next is fetched, a share of it with each group of rows.
    pace = -(-_WIDTH // -(-(bottom - top) // _HEIGHT))
    ahead, share = panel + end * _WIDTH, (end - start) * pace
    for row in range(top, bottom, _HEIGHT):
        height = min(_HEIGHT, bottom - row)
        first, last = row * inputs, (row + height - 1) * inputs
        into, walk = (sums, (row - top) * _WIDTH, rows), (weights, panel, start, end, ahead, pace)
        # Where rows are missing, the last stands in for them.
        if height > 4:
            six = first, first + inputs, first + 2 * inputs, first + 3 * inputs, first + 4 * inputs, last
            _add_chains(*into, six, *walk)
        elif height > 2:
            _add_chains(*into, (first, first + inputs, first + 2 * inputs, last), *walk)
        else:
            _add_chains(*into, (first, last), *walk)
        ahead += share


@helper
def _move_sums(sums, shift, biases, result, top, bottom, column, outputs):
    """Into one vector's columns of the result, which leaves them zero."""
    bias = load_until(biases, column, len(biases), 0.0)
    for row in range(top, bottom):
        place = (row - top) * _WIDTH + shift
        store_until(result, row * outputs + column, (row + 1) * outputs, load(sums, place) + bias)
        store(sums, place, splat(0.0))


@threaded
def _multiply(part, parts, rows, weights, biases, result, inputs, outputs):
    count, panels = len(rows) // inputs, -(-outputs // _WIDTH)
    bands = -(-count // max(_LEAST_BAND, _BAND_VALUES // inputs))
    band = -(-count // (max(bands, 1) * _HEIGHT)) * _HEIGHT
    sums = np.zeros(band * _WIDTH, np.float32)
    for top in range(0, count, max(band, 1)):
        bottom = min(top + band, count)
        for number in range(panels * part // parts, panels * (part + 1) // parts):
            panel, column = number * inputs * _WIDTH, number * _WIDTH
            for start in range(0, inputs, _SPAN):
                _add_span(sums, rows, top, bottom, inputs, weights, panel, start, min(start + _SPAN, inputs))
            for shift in range(0, _WIDTH, LANES):
                _move_sums(sums, shift, biases, result, top, bottom, column + shift, outputs)
