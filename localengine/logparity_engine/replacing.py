"""Puts the kernels in the place of a model's matrix products, norms and activations.

Each architecture has classes of its own for the last two, so they are recognised by what they compute.
"""

import inspect
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from logparity_engine.attention import Mismatch
from logparity_kernels.layers import Activation, Matrix, Norm, narrowest
from logparity_kernels.selection import TWINS, Kernels

_ACTIVATION_MODULES = ("transformers.activations", "torch.nn.modules.activation")


class Replacements:
    """The model must be on the CPU. Weights go to the device one at a time, and only in their narrowest form."""

    def __init__(self, kernels: Kernels, device: torch.device) -> None:
        self._kernels = kernels
        self.device = device
        self._modules: list[torch.nn.Module] = []
        self._matrices: list[tuple[Sequence[Any], list[int], Matrix]] = []  # with each layer's outputs

    def make(self, model: torch.nn.Module) -> None:
        for module in model.modules():
            # torch finds a child only after Python's own lookup has failed, and a small model feels that.
            vars(module).update(module.named_children())
            if forward := self._forward_for(module):
                module.forward = forward
                self._modules.append(module)

    def undo(self) -> None:
        while self._modules:
            del self._modules.pop().forward
        while self._matrices:
            layers, heights, matrix = self._matrices.pop()
            for layer, weight in zip(layers, self._kernels.unpack(matrix).split(heights), strict=True):
                _set_weight(layer, _by_output(layer, weight).to(layer.weight).contiguous())

    def pack(self, *layers: Any) -> Matrix:
        """One whose outputs are those of all the layers, which read the same inputs."""
        weight = narrowest(_joined([_by_output(layer, layer.weight.data) for layer in layers])).to(self.device)
        bias = None if layers[0].bias is None else _joined([layer.bias.data for layer in layers]).to(self.device)
        return self._kernels.pack(weight, bias)

    def take(self, *layers: Any) -> Matrix:
        """As `pack`, and the layers give up their weights."""
        matrix = self.pack(*layers)
        self._matrices.append((layers, [len(_by_output(layer, layer.weight)) for layer in layers], matrix))
        for layer in layers:
            drop_weight(layer)
        return matrix

    def norm(self, module: torch.nn.Module) -> Norm:
        if (norm := _as_norm(module)) is None:
            raise Mismatch(f"no kernel computes its {type(module).__name__}")
        return self._on_device(norm)

    def activation(self, module: torch.nn.Module) -> Activation:
        if (activation := _as_activation(module)) is None:
            raise Mismatch(f"no kernel computes its {type(module).__name__}")
        return activation

    def _on_device(self, norm: Norm) -> Norm:
        return Norm(norm.weight.to(self.device), norm.bias.to(self.device), norm.epsilon, norm.centred)

    def _forward_for(self, module: torch.nn.Module) -> Callable[[Tensor], Tensor] | None:
        multiply, normalize, activate = self._kernels.multiply, self._kernels.normalize, self._kernels.activate
        if type(module) in (torch.nn.Linear, Conv1D):
            matrix = self.take(module)
            return lambda rows: multiply(rows, matrix)
        if any(module.children()) or len(inspect.signature(module.forward).parameters) != 1:
            return None
        if norm := _as_norm(module):
            on_device = self._on_device(norm)
            return lambda rows: normalize(rows, on_device)
        if (activation := _as_activation(module)) is not None:
            return lambda values: activate(values, activation)
        return None


def _joined(parts: list[Tensor]) -> Tensor:
    """A head can take gigabytes, so a single part is not copied."""
    return torch.cat(parts) if len(parts) > 1 else parts[0]


def drop_weight(layer: Any) -> None:
    """Some models ask a weight for its dtype, so an empty one stays."""
    _set_weight(layer, layer.weight.new_empty(0))


def _set_weight(layer: torch.nn.Module, weight: Tensor) -> None:
    layer.weight = torch.nn.Parameter(weight, requires_grad=False)


def _by_output(layer: torch.nn.Module, weight: Tensor) -> Tensor:
    return weight.T if isinstance(layer, Conv1D) else weight


def _as_norm(module: torch.nn.Module) -> Norm | None:
    weight, bias = getattr(module, "weight", None), getattr(module, "bias", None)
    epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if not isinstance(weight, Tensor) or weight.ndim != 1 or not isinstance(epsilon, float):
        return None
    # Off centre, and one row so small that epsilon matters.
    noise = torch.randn(1, 2, len(weight), generator=torch.Generator().manual_seed(0))
    rows = ((noise + 1) * torch.tensor([[1], [epsilon**0.5]])).to(weight.dtype)
    try:
        own = module(rows)
    except (RuntimeError, ValueError):  # it works along another dimension
        return None
    bias = torch.zeros(len(weight)) if bias is None else bias.data.float()
    for offset, centred in product((0, 1), (False, True)):  # Gemma keeps its weights as differences from 1
        norm = Norm(weight.data.float() + offset, bias, epsilon, centred)
        ours = TWINS.normalize(rows, norm)
        if ours.dtype == own.dtype and (ours - own).norm() <= 4 * torch.finfo(own.dtype).eps * own.norm():
            return norm
    return None


def _as_activation(module: torch.nn.Module) -> Activation | None:
    if type(module).__module__ not in _ACTIVATION_MODULES or any(True for _ in module.parameters()):
        return None
    ramp = torch.linspace(-30, 30, 601)[None]
    own = module(ramp.clone())
    fitting = (kind for kind in Activation if torch.allclose(TWINS.activate(ramp, kind), own, atol=1e-5))
    return next(fitting, None) if own.shape == ramp.shape else None
