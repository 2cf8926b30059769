"""How float32 weights lie in a CPU's memory. Matrix products are four fifths of a step, and this sets their pace."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from logparity_kernels.memory import large_empty

# One cache line. Rows that lie a multiple of 4 KB apart, as a vocabulary's often do, evict each other from the cache.
_ROW_GAP = 16
# Fewer rows only stream the weights, which is faster from the transposed ones.
_BLOCKED_FROM_ROWS = 4
_USUAL_ROWS = 64
# The blocked weights are a second copy, so a large model goes without.
_MOST_BLOCKED_BYTES = 2 * 2**30


def transpose(model: Any) -> None:
    """Only the order in memory changes. A CPU then multiplies a few rows without first copying the weights."""
    weights = list(dict.fromkeys(layer.weight for layer in _layers(model)))
    if not weights:
        return
    sizes = [weight.shape[1] * (len(weight) + _ROW_GAP) for weight in weights]
    for weight, place in zip(weights, large_empty((sum(sizes),), model.dtype, model.device).split(sizes), strict=True):
        weight.data = place.view(weight.shape[1], -1)[:, : len(weight)].copy_(weight.T).T


def add_blocked(model: Any) -> None:
    """Give each linear layer its weights in oneDNN's blocks, which BLAS would otherwise form anew in every product."""
    layers = _layers(model)
    if not _has_onednn() or sum(layer.weight.nbytes for layer in layers) > _MOST_BLOCKED_BYTES:
        return
    for layer in layers:
        blocked = torch.ops.mkldnn._reorder_linear_weight(layer.weight.contiguous(), _USUAL_ROWS)
        layer.forward = partial(_product, layer.weight, blocked, layer.bias)


def _layers(model: Any) -> list[Any]:
    if model.device.type != "cpu" or model.dtype != torch.float32:
        return []
    return [layer for layer in model.modules() if type(layer) is torch.nn.Linear]


def _has_onednn() -> bool:
    """The two operators are those that `torch.compile` emits, and torch does not promise to keep them."""
    operators = all(hasattr(torch.ops.mkldnn, name) for name in ("_reorder_linear_weight", "_linear_pointwise"))
    return operators and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def _product(weight: Tensor, blocked: Tensor, bias: Tensor | None, states: Tensor) -> Tensor:
    count = math.prod(states.shape[:-1])
    if count < _BLOCKED_FROM_ROWS:
        return torch.nn.functional.linear(states, weight, bias)
    rows = states.reshape(count, -1)
    # oneDNN compiles and keeps megabytes of code for each number of rows that it meets, so it meets only round ones.
    if missing := -count % (4 if count <= _USUAL_ROWS else 16):
        rows = torch.cat([rows, rows.new_zeros(missing, rows.shape[1])])
    product: Tensor = torch.ops.mkldnn._linear_pointwise(rows, blocked, bias, "none", [], "")
    return product[:count].view(*states.shape[:-1], -1)
