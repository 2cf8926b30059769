"""Decides at load whether a model can be batched, by comparing the batched path with its own forward pass."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from logparity_engine import attention
from logparity_engine.attention import Mismatch
from logparity_engine.layout import Span
from logparity_engine.packed import PackedNetwork
from logparity_engine.plain import agree
from logparity_kernels.head import Head
from logparity_kernels.memory import large_empty

_LENGTH = 12


def fit(model: Any) -> PackedNetwork:
    """A network that has passed the comparison, with a tiny cache. A `Mismatch` leaves the model's own attention."""
    own_attention = model.config._attn_implementation
    try:
        _store_weights_transposed(model)
        head = _find_head(model)
        sequences = torch.randint(len(head.weight), (2, _LENGTH), generator=torch.Generator().manual_seed(0))
        # The eager attention is the definition; the faster ones may leave out a soft cap.
        model.set_attn_implementation("eager")
        truth = model(input_ids=sequences.to(model.device), use_cache=False).logits.float().flatten(0, 1)
        model.set_attn_implementation(attention.NAME)
        network = PackedNetwork(model, head, 2 * _LENGTH)
        _read_interleaved(network, sequences.tolist())
        if len(network.stores) < model.config.get_text_config().num_hidden_layers:
            raise Mismatch("not every layer has an attention that can be replaced")
        if not agree(head.logits(network.states(range(2 * _LENGTH))), truth, model.dtype):
            raise Mismatch("batched logits differ from its own")
    except Exception as error:  # model code that meets what it does not expect fails in any way
        model.set_attn_implementation(own_attention)
        raise error if isinstance(error, Mismatch) else Mismatch(f"{type(error).__name__}: {error}") from None
    return network


def _store_weights_transposed(model: Any) -> None:
    """Only the order in memory changes. A CPU then multiplies a few rows without first copying the weights."""
    if model.device.type != "cpu" or model.dtype != torch.float32:
        return
    weights = list(dict.fromkeys(layer.weight for layer in model.modules() if type(layer) is torch.nn.Linear))
    sizes = [weight.numel() for weight in weights]
    for weight, place in zip(weights, large_empty((sum(sizes),), model.dtype, model.device).split(sizes), strict=True):
        weight.data = place.view(weight.T.shape).copy_(weight.T).T


def _find_head(model: Any) -> Head:
    layer, config = model.get_output_embeddings(), model.config.get_text_config()
    if type(layer) is not torch.nn.Linear or model.base_model is model:
        raise Mismatch("its head is not one linear layer")
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    head = Head(layer.weight.data, None if layer.bias is None else layer.bias.data, scale)
    head = replace(head, cap=getattr(config, "final_logit_softcapping", None))

    # A cap hardly shows on the logits of a few random tokens, so see what the model makes of very large ones.
    ramp = torch.linspace(-100, 100, len(head.weight)).to(head.weight)
    with layer.register_forward_hook(lambda _layer, _inputs, output: ramp.expand_as(output).clone()):
        shaped = model(input_ids=torch.ones(1, 1, dtype=torch.int64, device=model.device), use_cache=False).logits[0, 0]
    expected = head.shape(ramp.to(torch.float32, copy=True))
    if not torch.allclose(shaped.float(), expected, rtol=8 * torch.finfo(model.dtype).eps, atol=1e-5):
        raise Mismatch("it changes its logits in a way that the fused head does not know")
    # A CPU has no product of half-precision inputs with a float32 result.
    return replace(head, weight=head.weight.float()) if head.weight.is_cpu else head


def _read_interleaved(network: PackedNetwork, sequences: list[list[int]]) -> None:
    """Both sequences in each pass, in uneven parts. Anything but attention that mixes tokens then goes wrong."""
    positions = np.arange(_LENGTH)
    for parts in (((0, 5), (0, 2)), ((5, 6), (2, 11)), ((6, 12), (11, 12))):
        tokens, spans = [], []
        for number, (start, end) in enumerate(parts):
            tokens += sequences[number][start:end]
            seen = positions[:end]
            spans.append(Span(seen + number * _LENGTH, seen, np.full(end, _LENGTH), positions[start:end]))
        network.compute(tokens, spans)
