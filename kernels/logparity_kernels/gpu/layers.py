"""Norms and activations."""

import math

import triton
import triton.language as tl
from torch import Tensor

from logparity_kernels.gpu.launching import aligned, launch
from logparity_kernels.layers import Activation, Norm

_VALUES = 2048  # that one program takes, unless a norm's row is longer
_SILU, _GELU = tl.constexpr(int(Activation.SILU)), tl.constexpr(int(Activation.GELU))
_ROOT_OF_HALF, _SLOPE = tl.constexpr(math.sqrt(0.5)), tl.constexpr(2 * math.sqrt(2 / math.pi))


def normalize(rows: Tensor, norm: Norm) -> Tensor:
    norm.check(rows)
    result, width = rows.new_empty(rows.shape), len(norm.weight)
    count, padded = rows.numel() // width, triton.next_power_of_2(width)
    height = max(1, _VALUES // padded)
    shape = {"WIDTH": width, "PADDED": padded, "ROWS": height, "CENTRED": norm.centred, "num_warps": 8}
    arguments = aligned(rows), norm.weight, norm.bias, result, count, float(norm.epsilon)
    launch(normalize_rows, (triton.cdiv(count, height),), *arguments, **shape)
    return result


def activate(values: Tensor, activation: Activation) -> Tensor:
    result, count = values.new_empty(values.shape), values.numel()
    shape = {"WIDTH": values.shape[-1], "KIND": int(activation), "VALUES": _VALUES, "num_warps": 8}
    launch(activate_values, (triton.cdiv(count, _VALUES),), aligned(values), result, count // values.shape[-1], **shape)
    return result


@triton.jit(do_not_specialize=["count"])
def normalize_rows(
    rows, weight, bias, result, count, epsilon,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, CENTRED: tl.constexpr,
):  # fmt: skip
    numbers, columns = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
    places, real = numbers * WIDTH + columns, (numbers < count) & (columns < WIDTH)
    x = tl.load(rows + places, real, 0.0).to(tl.float32)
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
    if KIND == _SILU:
        y = x / (1 + tl.exp(-x))
    elif KIND == _GELU:
        y = 0.5 * x * (1 + tl.erf(x * _ROOT_OF_HALF))
    else:  # (1 + tanh(u)) / 2 is the sigmoid of 2u
        y = x / (1 + tl.exp(-x * _SLOPE * (1 + 0.044715 * x * x)))
    tl.store(result + places, y.to(result.dtype.element_ty), real)
