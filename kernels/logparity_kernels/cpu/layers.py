"""Norms, activations and rotary positions."""

import math

import numpy as np
import torch
from torch import Tensor

from logparity_kernels.arrays import as_floats, as_tensor
from logparity_kernels.cpu.compiling import helper, kernel
from logparity_kernels.cpu.functions import exp, load_until, maximum, store_until, total
from logparity_kernels.cpu.lanes import LANES, fma, if_less, splat
from logparity_kernels.cpu.threads import threaded
from logparity_kernels.layers import Activation, Norm, Rotation

_SILU, _GELU = int(Activation.SILU), int(Activation.GELU)


def normalize(rows: Tensor, norm: Norm, added: Tensor | None = None) -> Tensor:
    """What is `added` goes into the rows first, and stays there."""
    norm.check(rows)
    if added is not None:
        rows += added
    floats = as_floats(rows)
    result = np.empty(floats.shape, np.float32)
    _normalize(floats.ravel(), *norm.arrays, result.ravel(), norm.epsilon, norm.centred)
    return as_tensor(result, rows.dtype)


def activate(values: Tensor, activation: Activation) -> Tensor:
    floats = as_floats(values)
    result = np.empty(floats.shape, np.float32)
    _activate(result.size, floats.ravel(), result.ravel(), int(activation))
    return as_tensor(result, values.dtype)


def gate(values: Tensor, activation: Activation) -> Tensor:
    """The first half of each row, activated, times the second."""
    floats = as_floats(values)
    result = np.empty((len(floats), floats.shape[1] // 2), np.float32)
    _gate(result.size, floats.ravel(), result.ravel(), result.shape[1], int(activation))
    return as_tensor(result, values.dtype)


def rotate_and_store(
    projected: Tensor, rotation: Rotation, positions: Tensor, slots: Tensor, keys: Tensor, values: Tensor
) -> Tensor:
    """Each row has a token's queries, keys and values. Returns the queries, and puts the rest into its slot."""
    _, key_heads, width = keys.shape
    heads = projected.view(len(projected), -1, width)
    turning = heads[:, :-key_heads].float()
    if rotation.query_norm is not None and rotation.key_norm is not None:
        parts = (
            normalize(turning[:, :-key_heads], rotation.query_norm),
            normalize(turning[:, -key_heads:], rotation.key_norm),
        )
        turning = torch.cat(parts, 1)
    (first, second), (cos, sin) = turning.chunk(2, -1), rotation.table[positions].chunk(2, 1)
    turned = torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(keys.dtype)
    keys.index_copy_(0, slots, turned[:, -key_heads:])
    values.index_copy_(0, slots, heads[:, -key_heads:])
    return turned[:, :-key_heads]


@kernel
def _normalize(rows, weight, bias, result, epsilon, centred):
    width = len(weight)
    for start in range(0, len(rows), width):
        end, mean = start + width, np.float32(0)
        if centred:
            sums = splat(0.0)
            for index in range(start, end, LANES):
                sums = sums + load_until(rows, index, end, 0.0)
            mean = np.float32(total(sums) / width)
        squares = splat(0.0)
        for index in range(start, end, LANES):
            offset = load_until(rows, index, end, mean) - mean
            squares = fma(offset, offset, squares)
        factor = 1 / math.sqrt(total(squares) / width + epsilon)
        for column in range(0, width, LANES):
            normal = (load_until(rows, start + column, end, 0.0) - mean) * factor
            scaled = fma(normal, load_until(weight, column, width, 0.0), load_until(bias, column, width, 0.0))
            store_until(result, start + column, end, scaled)


@helper
def _normal_share(x):
    """The normal distribution's mass below x, to 8e-8: formula 7.1.26 of Abramowitz and Stegun."""
    t = 1.0 / fma(maximum(x, 0.0 - x), 0.3275911 / math.sqrt(2), 1.0)
    series = fma(fma(fma(fma(t, 1.061405429, -1.453152027), t, 1.421413741), t, -0.284496736), t, 0.254829592)
    tail = series * t * 0.5 * exp(x * x * -0.5)
    return if_less(x, 0.0, tail, 1.0 - tail)


@helper
def _activated(x, activation):
    if activation == _SILU:
        return x / (1.0 + exp(0.0 - x))
    if activation == _GELU:
        return x * _normal_share(x)
    # (1 + tanh(u)) / 2 is the sigmoid of 2u
    return x / (1.0 + exp(fma(x * x, 0.044715, 1.0) * x * (-2 * math.sqrt(2 / math.pi))))


@threaded
def _gate(part, parts, values, result, width, activation):
    for row in range(part, len(result) // width, parts):
        start, end = 2 * row * width, 2 * (row + 1) * width
        for column in range(0, width, LANES):
            gates = _activated(load_until(values, start + column, start + width, 0.0), activation)
            gated = gates * load_until(values, start + width + column, end, 0.0)
            store_until(result, row * width + column, (row + 1) * width, gated)


@threaded
def _activate(part, parts, values, result, activation):
    vectors, end = -(-len(values) // LANES), len(values)
    for index in range(vectors * part // parts * LANES, vectors * (part + 1) // parts * LANES, LANES):
        store_until(result, index, end, _activated(load_until(values, index, end, 0.0), activation))
