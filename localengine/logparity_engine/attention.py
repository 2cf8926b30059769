"""Attention over the shared cache, plugged into transformers' own model definitions."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

from logparity_engine.passes import Pass
from logparity_kernels.tiles import Scoring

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


_current: ContextVar[Pass] = ContextVar("pass")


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
    step, window = _current.get(), attention_mask.size
    query, key, value = (part[0].transpose(0, 1) for part in (query, key, value))
    keys, values = step.next_stores(key, key.shape[1:], value.shape[1:])
    keys.index_copy_(0, step.slots, key)
    values.index_copy_(0, step.slots, value)
    _, heads, width = query.shape
    tiles = step.tiles_for((heads // key.shape[1], window))
    return step.kernels.attend(query, keys, values, tiles, Scoring(scaling or width**-0.5, softcap, window))[None], None


def decode(base_model: Any, step: Pass) -> Tensor:
    """The model's own forward pass, with the rows of many tasks as one sequence. Its attention must be `NAME`."""
    previous, tokens = _current.set(step), step.tokens[None]
    try:
        # Without a padding mask, transformers would read the jumps in position as borders and alter its mask.
        output = base_model(
            input_ids=tokens, position_ids=step.positions[None], attention_mask=torch.ones_like(tokens), use_cache=False
        )
    finally:
        _current.reset(previous)
    states: Tensor = output.last_hidden_state[0]
    return states


transformers.AttentionInterface.register(NAME, _attend)
transformers.AttentionMaskInterface.register(NAME, _describe_mask)
