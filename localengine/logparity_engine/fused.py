"""The forward pass of Llama and its closest kin, in nine launches for each layer.

Other families differ in ways that a short text does not show, such as a scale that grows with the position. So only
those that are named here take this path, and `path_choice` still holds it against the model's own.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from logparity_engine.attention import Mismatch
from logparity_engine.passes import Pass
from logparity_engine.replacing import Replacements
from logparity_kernels.layers import Activation, Matrix, Norm, Rotation
from logparity_kernels.tiles import Scoring

# Where each family keeps the window of a layer's attention.
WINDOWS: dict[str, Callable[[Any], int | None]] = {
    "llama": lambda _attention: None,
    "mistral": lambda attention: attention.config.sliding_window,
    "qwen2": lambda attention: attention.sliding_window,
    "qwen3": lambda attention: attention.sliding_window,
}


@dataclass(frozen=True, slots=True, kw_only=True)
class _Layer:
    attention_norm: Norm
    queries_keys_values: Matrix
    rotation: Rotation
    scoring: Scoring
    output: Matrix
    mlp_norm: Norm
    gate_and_up: Matrix
    activation: Activation
    down: Matrix


class FusedDecoder:
    """The model must be on the CPU. No token may lie at `positions` or past it."""

    def __init__(self, model: Any, parts: Replacements, positions: int) -> None:
        base, config = model.base_model, model.config
        table = _rotary_table(base.rotary_emb, positions).to(parts.device)
        self._group = config.num_attention_heads // config.num_key_value_heads
        self._key_shape = config.num_key_value_heads, base.layers[0].self_attn.head_dim
        self._layers = [_layer(layer, parts, table, WINDOWS[config.model_type]) for layer in base.layers]
        self._last_norm = parts.norm(base.norm)
        self.embeddings = base.embed_tokens.weight.data.to(parts.device)

    def __call__(self, step: Pass) -> Tensor:
        kernels, added = step.kernels, None
        rows = self.embeddings.index_select(0, step.tokens)
        for layer in self._layers:
            projected = kernels.multiply(
                kernels.normalize(rows, layer.attention_norm, added), layer.queries_keys_values
            )
            keys, values = step.next_stores(rows, self._key_shape, self._key_shape)
            queries = kernels.rotate_and_store(projected, layer.rotation, step.positions, step.slots, keys, values)
            tiles = step.tiles_for((self._group, layer.scoring.window))
            mixed = kernels.attend(queries, keys, values, tiles, layer.scoring)
            added = kernels.multiply(mixed.flatten(1), layer.output)
            inner = kernels.multiply(kernels.normalize(rows, layer.mlp_norm, added), layer.gate_and_up)
            added = kernels.multiply(kernels.gate(inner, layer.activation), layer.down)
        return kernels.normalize(rows, self._last_norm, added)


def _rotary_table(rotary: Any, positions: int) -> Tensor:
    """By the model's own code, which writes each angle twice."""
    cos, sin = rotary(torch.empty(0), torch.arange(positions)[None])
    half = cos.shape[-1] // 2
    return torch.stack([cos[0, :, :half], sin[0, :, :half]], 1)


def _layer(layer: Any, parts: Replacements, table: Tensor, window_of: Callable[[Any], int | None]) -> _Layer:
    attention, mlp = layer.self_attn, layer.mlp
    if 2 * table.shape[-1] != attention.head_dim:
        raise Mismatch("it turns only a part of each head")
    head_norms = (attention.q_norm, attention.k_norm) if hasattr(attention, "q_norm") else ()
    return _Layer(
        attention_norm=parts.norm(layer.input_layernorm),
        queries_keys_values=parts.take(attention.q_proj, attention.k_proj, attention.v_proj),
        rotation=Rotation(table, *map(parts.norm, head_norms)),
        scoring=Scoring(attention.scaling, window=window_of(attention)),
        output=parts.take(attention.o_proj),
        mlp_norm=parts.norm(layer.post_attention_layernorm),
        gate_and_up=parts.take(mlp.gate_proj, mlp.up_proj),
        activation=parts.activation(mlp.act_fn),
        down=parts.take(mlp.down_proj),
    )
