"""Decides at load whether a model can be batched, by comparing the batched path with its own forward pass."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from logparity_engine import attention
from logparity_engine.attention import Mismatch
from logparity_engine.fused import WINDOWS, FusedDecoder
from logparity_engine.invariance import varying_operations
from logparity_engine.packed import PackedNetwork
from logparity_engine.passes import Decoder
from logparity_engine.plain import agree
from logparity_engine.replacing import Replacements, drop_weight
from logparity_kernels.head import Head
from logparity_kernels.selection import choose
from logparity_kernels.tiles import Chain

_LENGTH = 12
# In 16 bits a random text can put a model on a knife edge, where its own logits are tens of nats from float32's. A
# wrong reading of the model shows on every text, so there one of several must agree.
_TEXTS_IN_16_BITS = 3
# The positions of two sequences that each pass reads.
_WHOLE = (((0, _LENGTH), (0, _LENGTH)),)
_INTERLEAVED = (((0, 5), (0, 2)), ((5, 6), (2, 11)), ((6, _LENGTH), (11, _LENGTH)))
_log = logging.getLogger("logparity.engine")


class Fit(NamedTuple):
    network: PackedNetwork  # with a tiny cache
    variance: str | None  # why a value's last bits may depend on the batch


def fit(model: Any, device: torch.device, positions: int) -> Fit:
    """The model must be on the CPU. A `Mismatch` leaves it computing as it did, though perhaps on the device.

    `positions` is the length of the longest sequence.
    """
    own_attention = model.config._attn_implementation
    with _as_mismatch(undo=partial(model.set_attn_implementation, own_attention)):
        layer, scale, cap = _find_head(model)
        shape = (1 if model.dtype == torch.float32 else _TEXTS_IN_16_BITS, 2, _LENGTH)
        texts = torch.randint(layer.out_features, shape, generator=torch.Generator().manual_seed(0))
        # The eager attention is the definition; the faster ones may leave out a soft cap.
        model.set_attn_implementation("eager")
        truths = model(input_ids=texts.flatten(0, 1), use_cache=False).logits.float().view(len(texts), 2 * _LENGTH, -1)
        kernels = choose(device, model.dtype, layer.out_features)
        parts = Replacements(kernels, device)
        head = Head(parts.pack(layer), scale, cap)

        def tried(make_decoder: Callable[[], Decoder]) -> Fit:
            with _as_mismatch(undo=parts.undo):
                states = torch.zeros(2 * _LENGTH + 1, layer.in_features, dtype=model.dtype, device=device)
                network = PackedNetwork(make_decoder(), head, kernels, states)
                layers = model.config.get_text_config().num_hidden_layers
                return Fit(network, _try_out(network, layers, texts.tolist(), truths))

        found = None
        try:
            if model.config.model_type in WINDOWS:
                found = tried(partial(FusedDecoder, model, parts, max(positions, _LENGTH)))
        except Mismatch as mismatch:
            _log.warning("This model runs without fused layers: %s.", mismatch)
        found = found or tried(partial(_own_decoder, model, parts))
    drop_weight(layer)
    return found


def _own_decoder(model: Any, parts: Replacements) -> Decoder:
    model.set_attn_implementation(attention.NAME)
    parts.make(model.base_model)
    return partial(attention.decode, model.base_model.to(parts.device))


@contextmanager
def _as_mismatch(undo: Callable[[], None]) -> Iterator[None]:
    """Model code that meets what it does not expect fails in any way, and so may a compiler."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        undo()
        reason = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        raise error if isinstance(error, Mismatch) else Mismatch(reason) from None


def _find_head(model: Any) -> tuple[torch.nn.Linear, float, float | None]:
    """Its layer, scale and cap."""
    layer, config = model.get_output_embeddings(), model.config.get_text_config()
    if type(layer) is not torch.nn.Linear or model.base_model is model:
        raise Mismatch("its head is not one linear layer")
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    cap = getattr(config, "final_logit_softcapping", None)

    # A cap hardly shows on the logits of a few random tokens, so see what the model makes of very large ones.
    ramp = torch.linspace(-100, 100, layer.out_features).to(layer.weight)
    with layer.register_forward_hook(lambda _layer, _inputs, output: ramp.expand_as(output).clone()):
        shaped = model(input_ids=torch.ones(1, 1, dtype=torch.int64), use_cache=False).logits[0, 0]
    scaled = ramp.float() * scale
    expected = scaled if cap is None else cap * torch.tanh(scaled / cap)
    if not torch.allclose(shaped.float(), expected, rtol=8 * torch.finfo(model.dtype).eps, atol=1e-5):
        raise Mismatch("it changes its logits in a way that the head's kernel does not know")
    return layer, scale, cap


def _try_out(network: PackedNetwork, layers: int, texts: list[list[list[int]]], truths: Tensor) -> str | None:
    """Raises if the network is wrong. Returns why it is not invariant, or None."""
    for sequences, truth in zip(texts, truths, strict=True):
        # In uneven parts, anything but attention that mixes tokens goes wrong.
        _read(network, sequences, _INTERLEAVED)
        if len(network.stores) < layers:
            raise Mismatch("not every layer has an attention that can be replaced")
        logits = network.logits(rows := torch.arange(2 * _LENGTH))
        if agree(logits.values.cpu(), truth, network.states.dtype):
            break
    else:
        raise Mismatch("batched logits differ from its own")
    # Compiled now, and not in the first request
    network.kernels.read(logits, rows, truth.argmax(1), 1)
    network.kernels.read_drawn(logits, rows.to(network.device) % truth.shape[1], 1)

    in_parts = network.states.clone()
    if names := varying_operations(lambda: _read(network, sequences, _WHOLE)):
        return f"it leaves {', '.join(names)} to torch"
    return None if torch.equal(network.states, in_parts) else "two batches of the same tokens gave other bits"


def _read(network: PackedNetwork, sequences: list[list[int]], passes: tuple[tuple[tuple[int, int], ...], ...]) -> None:
    paths = np.arange(2 * _LENGTH, dtype=np.int32).reshape(2, -1)
    for parts in passes:
        cases = zip(paths, sequences, parts, strict=True)
        network.compute([Chain(path[:end], tokens[start:end]) for path, tokens, (start, end) in cases])
