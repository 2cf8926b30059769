"""Attention over the shared cache, plugged into transformers' own model definitions."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch import Tensor

from logparity_engine.layout import Layout, Span

NAME = "logparity"
# Models pass these on to any attention, and they do not change its result here.
_IDLE_ARGUMENTS = {"dropout", "position_ids", "cache_position", "use_cache", "output_attentions", "return_dict"}


class Mismatch(Exception):
    """The model does something that the batched path would get wrong."""


@dataclass(frozen=True, slots=True)
class _Window:
    """Stands in for a mask, so that each layer's reach is the one that the model itself gives it."""

    size: int | None


@dataclass(slots=True)
class Pass:
    """One forward pass. The n-th attention call uses the n-th pair of stores."""

    spans: Sequence[Span]
    slots: Tensor  # for each row
    stores: list[tuple[Tensor, Tensor]]  # keys and values, [capacity, heads, width]
    capacity: int
    calls: int = 0
    layouts: dict[int | None, Layout] = field(default_factory=dict)


current: ContextVar[Pass] = ContextVar("pass")


def _describe_mask(*, mask_function: Callable[..., Any], local_size: int | None = None, **_: Any) -> _Window:
    def sees(query: int, key: int) -> bool:
        return bool(mask_function(*torch.tensor([0, 0, query, key])))

    if sees(0, 1) or (local_size is not None and (sees(local_size, 0) or not sees(local_size, 1))):
        raise Mismatch("its attention is neither causal nor a sliding window")
    return _Window(local_size)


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
    for name in others.keys() - _IDLE_ARGUMENTS:
        if others[name] is not None and others[name] is not False:
            raise Mismatch(f"its attention takes {name}")
    step, window = current.get(), attention_mask.size
    keys, values = _store(step, key[0].transpose(0, 1), value[0].transpose(0, 1))
    if window not in step.layouts:
        step.layouts[window] = Layout.of(step.spans, window, query)
    layout = step.layouts[window]

    heads = keys.shape[1]
    queries = query[0].unflatten(0, (heads, -1))  # [key heads, queries for each, rows, width]
    result = query.new_empty(query.shape[2], heads, queries.shape[1], values.shape[2])
    for rows, slots, mask in layout.singles:
        # The queries that share a key head stand in for a sequence, so that its keys are read once.
        seen = (store.index_select(0, slots).unflatten(0, (len(rows), -1)).transpose(1, 2) for store in (keys, values))
        result[rows] = _weigh(queries.permute(2, 0, 1, 3)[rows], next(seen), next(seen), mask, scaling, softcap)
    for slots, blocks in layout.stretches:
        its_keys, its_values = (
            store.index_select(0, slots).transpose(0, 1)[:, None].expand(-1, queries.shape[1], -1, -1)
            for store in (keys, values)
        )
        for block, mask in blocks:
            count = mask.shape[1]
            mixed = _weigh(
                queries[:, :, block], its_keys[:, :, :count], its_values[:, :, :count], mask, scaling, softcap
            )
            result[block] = mixed.permute(2, 0, 1, 3)
    return result.flatten(1, 2)[None], None


def new_stores(key: Tensor, value: Tensor, capacity: int) -> tuple[Tensor, Tensor]:
    return key.new_empty(capacity, *key.shape[1:]), value.new_empty(capacity, *value.shape[1:])


def _store(step: Pass, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """All rows are written before any is read, so a row may attend to one that another task brought to this pass."""
    if step.calls == len(step.stores):
        step.stores.append(new_stores(key, value, step.capacity))
    keys, values = step.stores[step.calls]
    step.calls += 1
    return keys.index_copy_(0, step.slots, key), values.index_copy_(0, step.slots, value)


def _weigh(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None, cap: float | None) -> Tensor:
    if cap is None:
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=scale)
    scores = query @ key.transpose(2, 3) * (scale or query.shape[3] ** -0.5)
    return ((scores / cap).tanh_() * cap + mask).softmax(-1, dtype=torch.float32).to(value.dtype) @ value


transformers.AttentionInterface.register(NAME, _attend)
transformers.AttentionMaskInterface.register(NAME, _describe_mask)
