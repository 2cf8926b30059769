"""Attention over the shared cache, plugged into transformers' own model definitions."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch import Tensor

from logparity_kernels.memory import large_empty
from logparity_kernels.selection import Kernels
from logparity_kernels.tiles import Chain, Scoring, Tiles, plan_tiles

NAME = "logparity"
# Models pass these on to any attention, and they do not change its result here.
_IDLE_ARGUMENTS = {"dropout", "position_ids", "cache_position", "use_cache", "output_attentions", "return_dict"}


class Mismatch(Exception):
    """The model does something that the batched path would get wrong."""


@dataclass(frozen=True, slots=True)
class _Window:
    """Stands in for a mask, so that each layer's reach is the one that the model itself gives it."""

    size: int | None
    is_known: bool  # models also make masks that no layer uses, so another kind is no fault until it is used


@dataclass(slots=True)
class Pass:
    """One forward pass. The n-th attention call uses the n-th pair of stores."""

    kernels: Kernels
    chains: Sequence[Chain]
    slots: Tensor  # for each row
    stores: list[tuple[Tensor, Tensor]]  # keys and values, [capacity, heads, width]
    capacity: int
    calls: int = 0
    tiles: dict[tuple[int, int | None], Tiles] = field(default_factory=dict)  # by group of heads, and window


current: ContextVar[Pass] = ContextVar("pass")


def _describe_mask(*, mask_function: Callable[..., Any], local_size: int | None = None, **_: Any) -> _Window:
    def sees(query: int, key: int) -> bool:
        return bool(mask_function(*torch.tensor([0, 0, query, key])))

    slides = local_size is None or (sees(local_size, 1) and not sees(local_size, 0))
    return _Window(local_size, slides and not sees(0, 1))


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    scaling: float | None = None,
    softcap: float | None = None,
    sliding_window: int | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, rows, width] and returns [1, rows, heads, width], as transformers expects."""
    if not isinstance(attention_mask, _Window) or sliding_window not in (None, attention_mask.size):
        raise Mismatch("it makes its own attention mask")
    if not attention_mask.is_known:
        raise Mismatch("its attention is neither causal nor a sliding window")
    for name in others.keys() - _IDLE_ARGUMENTS:
        if others[name] is not None and others[name] is not False:
            raise Mismatch(f"its attention takes {name}")
    step, window = current.get(), attention_mask.size
    keys, values = _store(step, key[0].transpose(0, 1), value[0].transpose(0, 1))
    _, heads, _, width = query.shape
    kind = heads // keys.shape[1], window
    if kind not in step.tiles:
        step.tiles[kind] = plan_tiles(step.chains, *kind, keys.device)
    scoring = Scoring(scaling or width**-0.5, softcap, window)
    return step.kernels.attend(query[0].transpose(0, 1), keys, values, step.tiles[kind], scoring)[None], None


def new_stores(key: Tensor, value: Tensor, capacity: int) -> tuple[Tensor, Tensor]:
    keys, values = (large_empty((capacity, *like.shape[1:]), like.dtype, like.device) for like in (key, value))
    return keys, values


def _store(step: Pass, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """All rows are written before any is read, so a row may attend to one that another task brought to this pass."""
    if step.calls == len(step.stores):
        step.stores.append(new_stores(key, value, step.capacity))
    keys, values = step.stores[step.calls]
    step.calls += 1
    return keys.index_copy_(0, step.slots, key), values.index_copy_(0, step.slots, value)


transformers.AttentionInterface.register(NAME, _attend)
transformers.AttentionMaskInterface.register(NAME, _describe_mask)
