"""Norms, activations and rotary positions."""

import math

import triton
import triton.language as tl
from torch import Tensor

from logparity_kernels.gpu.launching import aligned, launch
from logparity_kernels.layers import Activation, Norm, Rotation

_VALUES = 2048  # that one program takes, unless a norm's row is longer
_SILU, _GELU = tl.constexpr(int(Activation.SILU)), tl.constexpr(int(Activation.GELU))
_ROOT_OF_HALF, _SLOPE = tl.constexpr(math.sqrt(0.5)), tl.constexpr(2 * math.sqrt(2 / math.pi))


def normalize(rows: Tensor, norm: Norm, added: Tensor | None = None) -> Tensor:
    """What is `added` goes into the rows first, and stays there. They must then be a tensor of their own."""
    norm.check(rows)
    result, width = rows.new_empty(rows.shape), len(norm.weight)
    count, padded = rows.numel() // width, triton.next_power_of_2(width)
    height = max(1, _VALUES // padded)
    shape = {"WIDTH": width, "PADDED": padded, "ROWS": height, "CENTRED": norm.centred, "num_warps": 8}
    arguments = (
        aligned(rows),
        None if added is None else aligned(added),
        norm.weight,
        norm.bias,
        result,
        count,
        float(norm.epsilon),
    )
    launch(normalize_rows, (triton.cdiv(count, height),), *arguments, **shape)
    return result


def activate(values: Tensor, activation: Activation) -> Tensor:
    result, count = values.new_empty(values.shape), values.numel()
    shape = {"WIDTH": values.shape[-1], "KIND": int(activation), "VALUES": _VALUES, "num_warps": 8}
    launch(activate_values, (triton.cdiv(count, _VALUES),), aligned(values), result, count // values.shape[-1], **shape)
    return result


def gate(values: Tensor, activation: Activation) -> Tensor:
    """The first half of each row, activated, times the second."""
    count, width = len(values), values.shape[1] // 2
    result = values.new_empty((count, width))
    shape = {"WIDTH": width, "KIND": int(activation), "VALUES": _VALUES, "num_warps": 8}
    launch(gate_values, (count, triton.cdiv(width, _VALUES)), aligned(values), result, **shape)
    return result


def rotate_and_store(
    projected: Tensor, rotation: Rotation, positions: Tensor, slots: Tensor, keys: Tensor, values: Tensor
) -> Tensor:
    """Each row has a token's queries, keys and values. Returns the queries, and puts the rest into its slot."""
    _, key_heads, width = keys.shape
    count, heads = len(projected), projected.shape[1] // width - 2 * key_heads
    queries = projected.new_empty((count, heads, width))
    norms = [
        part
        for norm in (rotation.query_norm, rotation.key_norm)
        for part in ((None, 0.0) if norm is None else (norm.weight, float(norm.epsilon)))
    ]
    shape = {"HEADS": heads, "KEY_HEADS": key_heads, "HALF": width // 2}
    shape |= {f"PADDED_{name}": triton.next_power_of_2(size) for name, size in shape.items()}
    arguments = rotation.table, positions, slots, queries, keys, values, *norms
    launch(rotate_row, (count,), aligned(projected), *arguments, **shape, num_warps=8)
    return queries


@triton.jit(do_not_specialize=["count"])
def normalize_rows(
    rows, added, weight, bias, result, count, epsilon,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, CENTRED: tl.constexpr,
):  # fmt: skip
    numbers, columns = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
    places, real = numbers * WIDTH + columns, (numbers < count) & (columns < WIDTH)
    x = tl.load(rows + places, real, 0.0).to(tl.float32)
    if added is not None:
        total = (x + tl.load(added + places, real, 0.0).to(tl.float32)).to(rows.dtype.element_ty)
        tl.store(rows + places, total, real)
        x = total.to(tl.float32)
    if CENTRED:
        x = tl.where(real, x - tl.sum(x, 1)[:, None] / WIDTH, 0.0)
    x *= 1 / tl.sqrt_rn(tl.sum(x * x, 1) / WIDTH + epsilon)[:, None]
    x = x * tl.load(weight + columns, columns < WIDTH, 0.0) + tl.load(bias + columns, columns < WIDTH, 0.0)
    tl.store(result + places, x.to(result.dtype.element_ty), real)


@triton.jit(do_not_specialize=["rows"])
def activate_values(values, result, rows, WIDTH: tl.constexpr, KIND: tl.constexpr, VALUES: tl.constexpr):
    places = tl.program_id(0).to(tl.int64) * VALUES + tl.arange(0, VALUES)
    real = places < rows.to(tl.int64) * WIDTH
    x = tl.load(values + places, real, 0.0).to(tl.float32)
    tl.store(result + places, _activated(x, KIND).to(result.dtype.element_ty), real)


@triton.jit
def gate_values(values, result, WIDTH: tl.constexpr, KIND: tl.constexpr, VALUES: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * VALUES + tl.arange(0, VALUES)
    places, real = values + row * 2 * WIDTH + columns, columns < WIDTH
    gates = _activated(tl.load(places, real, 0.0).to(tl.float32), KIND)
    gated = gates * tl.load(places + WIDTH, real, 0.0).to(tl.float32)
    tl.store(result + row * WIDTH + columns, gated.to(result.dtype.element_ty), real)


@triton.jit
def _activated(x, KIND: tl.constexpr):
    if KIND == _SILU:
        y = x / (1 + tl.exp(-x))
    elif KIND == _GELU:
        y = 0.5 * x * (1 + tl.erf(x * _ROOT_OF_HALF))
    else:  # (1 + tanh(u)) / 2 is the sigmoid of 2u
        y = x / (1 + tl.exp(-x * _SLOPE * (1 + 0.044715 * x * x)))
    return y


@triton.jit
def rotate_row(
    projected, table, positions, slots, queries, keys, values, query_weight, query_epsilon, key_weight, key_epsilon,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, HALF: tl.constexpr,
    PADDED_HEADS: tl.constexpr, PADDED_KEY_HEADS: tl.constexpr, PADDED_HALF: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    angles, slot = table + tl.load(positions + row) * 2 * HALF, tl.load(slots + row) * KEY_HEADS * 2 * HALF
    projected += row * (HEADS + 2 * KEY_HEADS) * 2 * HALF
    queries += row * HEADS * 2 * HALF
    _rotate(projected, queries, angles, query_weight, query_epsilon, HEADS, PADDED_HEADS, HALF, PADDED_HALF)
    projected += HEADS * 2 * HALF
    _rotate(projected, keys + slot, angles, key_weight, key_epsilon, KEY_HEADS, PADDED_KEY_HEADS, HALF, PADDED_HALF)
    projected += KEY_HEADS * 2 * HALF
    places = tl.arange(0, PADDED_KEY_HEADS * 2 * PADDED_HALF)
    real = places < KEY_HEADS * 2 * HALF
    tl.store(values + slot + places, tl.load(projected + places, real, 0.0), real)


@triton.jit
def _rotate(
    source, target, angles, weight, epsilon,
    HEADS: tl.constexpr, PADDED_HEADS: tl.constexpr, HALF: tl.constexpr, PADDED_HALF: tl.constexpr,
):  # fmt: skip
    heads, columns = tl.arange(0, PADDED_HEADS)[:, None], tl.arange(0, PADDED_HALF)[None, :]
    places, inside = heads * 2 * HALF + columns, columns < HALF
    real = (heads < HEADS) & inside
    first = tl.load(source + places, real, 0.0).to(tl.float32)
    second = tl.load(source + places + HALF, real, 0.0).to(tl.float32)
    if weight is not None:
        factor = 1 / tl.sqrt_rn(tl.sum(first * first + second * second, 1) / (2 * HALF) + epsilon)[:, None]
        first = first * factor * tl.load(weight + columns, inside, 0.0)
        second = second * factor * tl.load(weight + HALF + columns, inside, 0.0)
    cos, sin = tl.load(angles + columns, inside, 0.0), tl.load(angles + HALF + columns, inside, 0.0)
    tl.store(target + places, (first * cos - second * sin).to(target.dtype.element_ty), real)
    tl.store(target + places + HALF, (second * cos + first * sin).to(target.dtype.element_ty), real)
