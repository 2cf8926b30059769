"""Finds what in a forward pass may round a token's values by its company.

A comparison of a few batches would miss a sum that changes its order only at some size. So every operation that is left
to torch must be of a kind that cannot.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

# These make or move numbers, and round none but by a change of dtype.
_MOVES = {
    *("empty", "empty_like", "new_empty", "zeros", "zeros_like", "new_zeros", "ones", "ones_like", "new_ones"),
    *("full", "full_like", "scalar_tensor", "arange", "lift_fresh", "fill_", "set_", "_unsafe_view"),
    *("clone", "copy_", "_to_copy", "cat", "stack", "repeat", "repeat_interleave", "constant_pad_nd", "roll", "flip"),
    *("embedding", "index", "index_select", "index_copy_", "gather", "masked_fill", "where"),
}
_PROBED_VALUES, _SHORT = 1536, 3


def varying_operations(forward_pass: Callable[[], None]) -> list[str]:
    with _Audit() as audit:
        forward_pass()
    return sorted({name for (name, *_), is_fixed in audit.verdicts.items() if not is_fixed})


class _Audit(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.verdicts: dict[tuple[Any, ...], bool] = {}

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        with self:  # judge what an operation is made of, where it is made of others
            result = operation.decompose(*arguments, **options)
        if result is not NotImplemented:
            return result
        result = operation(*arguments, **options)
        name, first = operation.overloadpacket.__name__, result[0] if isinstance(result, tuple | list) else result
        if operation.is_view or name in _MOVES or not (isinstance(first, Tensor) and _is_real(first)):
            return result
        if name == "bmm" and arguments[0].shape[-1] == 1:  # rotary angles: products without a sum
            return result
        case = name, operation, *(part.dtype if isinstance(part, Tensor) else repr(part) for part in arguments)
        if case not in self.verdicts:
            is_pointwise = torch.Tag.pointwise in operation.tags
            self.verdicts[case] = is_pointwise and _rounds_alike_anywhere(operation, arguments, options, first.device)
        return result


def _is_real(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _rounds_alike_anywhere(operation: Any, arguments: Any, options: Any, device: torch.device) -> bool:
    """torch has one routine for whole vectors and may have another for a tensor's last elements."""
    random = torch.Generator().manual_seed(0)

    def filled(argument: Any) -> Any:
        if not isinstance(argument, Tensor):
            return argument
        kind = torch.complex64 if argument.is_complex() else torch.float32
        return (4 * torch.rand(_PROBED_VALUES, generator=random, dtype=kind) + 1).to(device, argument.dtype)

    def apply(inputs: list[Any], part: slice) -> Tensor:
        result: Tensor = operation(
            *(one[part].clone() if isinstance(one, Tensor) else one for one in inputs), **options
        )
        return result

    inputs = [filled(argument) for argument in arguments]
    pieces = [apply(inputs, slice(start, start + _SHORT)) for start in range(0, _PROBED_VALUES, _SHORT)]
    return torch.equal(torch.cat(pieces), apply(inputs, slice(None)))
