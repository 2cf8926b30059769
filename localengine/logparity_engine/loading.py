"""Loads a model and its tokenizer by name or from a folder, and chooses how the model is run."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from safetensors import SafetensorError

from logparity_contract.errors import SetupError, quoted
from logparity_engine import graphs
from logparity_engine.attention import Mismatch
from logparity_engine.batching import Batcher
from logparity_engine.fused import FusedDecoder
from logparity_engine.path_choice import Fit, fit
from logparity_engine.plain import Context, PlainNetwork, PlainRunner
from logparity_engine.tasks import Runner

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_FALLBACK_CONTEXT = 2048
_CPU_CACHE_BYTES = 2 * 2**30
_SHARE_OF_FREE_GPU_MEMORY = 0.6
# Each cached token also takes the host's memory, about half a kilobyte with 20 alternatives.
_MOST_CACHE_TOKENS = 2**18
_log = logging.getLogger("logparity.engine")


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    """None leaves a limit to the device."""

    cache_tokens: int | None = None
    step_tokens: int | None = None  # prompt tokens in one forward pass
    max_running: int | None = None


def load(name: str, tokenizer_name: str | None, dtype: str = "float32", *, sees: bool = False) -> tuple[Any, Any]:
    """The model, on the CPU, and its tokenizer."""
    if dtype not in _DTYPES:
        raise SetupError(f"--dtype is {quoted(dtype)}; use one of {', '.join(_DTYPES)}.")
    try:
        return load_model(name, dtype, sees=sees), load_tokenizer(tokenizer_name or name)
    except SetupError as error:
        raise SetupError(error.message, "Please check --model", setting="model") from error


def load_tokenizer(name: str) -> Any:
    with _named_if_unreadable(name):
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def load_model(name: str, dtype: str, *, sees: bool) -> Any:
    """One that `sees` is loaded with its vision tower."""
    transformers.logging.disable_progress_bar()
    kind: Any = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    with _named_if_unreadable(name):
        model, report = kind.from_pretrained(
            name, dtype=_DTYPES[dtype], trust_remote_code=False, output_loading_info=True
        )
        if missing := report["missing_keys"]:  # transformers has filled them with random numbers
            raise ValueError(f"It has no weights for {min(missing)}.")
    for weight in model.parameters():
        weight.data = weight.data.clone()  # they may be mapped from a file that a trainer will overwrite
    return model


@contextmanager
def _named_if_unreadable(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        reason = str(error).strip().splitlines()[0]
        raise SetupError(f"Cannot load {name!r} as a causal language model. {reason}") from error


def find_device(name: str) -> torch.device:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    usable = ["cpu", *(["cuda"] if gpus else []), *(f"cuda:{index}" for index in range(gpus))]
    if name == "auto":
        return torch.device("cuda" if gpus else "cpu")
    if name not in usable:
        raise SetupError(f"--device is {quoted(name)}; torch can use these here: auto, {', '.join(usable)}.")
    return torch.device(name)


@torch.inference_mode()
def prepare(model: Any, limits: Limits, device: torch.device, *, sees: bool = False) -> Runner:
    """The runner takes the model over: it is of no other use afterwards."""
    model.eval()
    try:
        runner = _plain(model.to(device), sees=True) if sees else _runner(model, limits, device)
    except torch.OutOfMemoryError:
        raise SetupError(f"The model does not fit on {device}; check --dtype and --device.") from None
    if runner.variance:
        _log.warning("With this model a value's last bits may depend on the batch and the cache: %s.", runner.variance)
    return runner


@torch.inference_mode()
def successor(old: Runner, model: Any, limits: Limits) -> Runner:
    """For new weights of the model that `old` runs. It takes over the cache's memory, and nothing that is in it."""
    model.eval()
    if not all(weight.isfinite().all() for weight in model.parameters()):
        raise SetupError("Some of its weights are not finite.")
    try:
        new = (
            _batched_like(old, model, limits)
            if isinstance(old, Batcher)
            else _plain(model.to(old.device), sees=old.sees)
        )
    except torch.OutOfMemoryError:
        raise SetupError(f"It does not fit on {old.device} beside the old weights; lower --cache-tokens.") from None
    if (new.vocabulary_size, new.context_length) != (old.vocabulary_size, old.context_length):
        raise SetupError("Its vocabulary or its context has another size than the served model's.")
    return new


def _batched_like(old: Batcher, model: Any, limits: Limits) -> Batcher:
    try:
        trial, variance = fit(model, old.device, _longest(model, limits))
    except Mismatch as mismatch:
        raise SetupError(f"It cannot be batched as the served model is: {mismatch}.") from None
    if trial.token_shapes != old.network.token_shapes:
        raise SetupError("Its layers have other shapes than the served model's.")
    if variance and not old.variance:
        raise SetupError(f"Its last bits may depend on the batch: {variance}.")
    old.empty_cache()  # recording writes to it, and the old runner goes on if the new one is refused
    network = trial.on_cache(old.network.states, old.network.stores)
    return _batcher(Fit(network, variance), limits, _context_length(model))


def _runner(model: Any, limits: Limits, device: torch.device) -> Runner:
    try:
        trial = fit(model, device, _longest(model, limits))
    except Mismatch as mismatch:
        _log.warning("This model runs without batching or prefix reuse: %s.", mismatch)
        return _plain(model.to(device))
    return _batched(trial, limits, _context_length(model))


def _batched(trial: Fit, limits: Limits, context_length: int) -> Runner:
    device, bytes_per_token = trial.network.device, trial.network.bytes_per_token
    on_gpu = device.type == "cuda"
    torch.cuda.empty_cache()  # what loading left with torch's allocator is free too
    budget = torch.cuda.mem_get_info(device)[0] * _SHARE_OF_FREE_GPU_MEMORY if on_gpu else _CPU_CACHE_BYTES
    capacity = limits.cache_tokens or min(int(budget // bytes_per_token), _MOST_CACHE_TOKENS)
    try:
        network = trial.network.resized(capacity)
    except (RuntimeError, MemoryError):
        size = f"{capacity * bytes_per_token / 2**30:.1f} GiB"
        raise SetupError(f"A cache of {capacity} tokens ({size}) does not fit; lower --cache-tokens.") from None
    if capacity < context_length:
        _log.warning("The context is cut to the cache's %d tokens. --cache-tokens raises it.", capacity)
    return _batcher(trial._replace(network=network), limits, context_length)


def _longest(model: Any, limits: Limits) -> int:
    return min(_context_length(model), limits.cache_tokens or _MOST_CACHE_TOKENS)


def _batcher(fitted: Fit, limits: Limits, context_length: int) -> Batcher:
    network = fitted.network
    on_gpu = network.device.type == "cuda"
    # transformers' own code may read a tensor on the host, which no recording can repeat.
    if isinstance(network.decoder, FusedDecoder) and (record := graphs.recorder_for(network.device)):
        graphs.record_passes(network, record, context_length)
    return Batcher(
        fitted,
        context_length=context_length,
        step_tokens=limits.step_tokens or (2048 if on_gpu else 1024),
        max_running=limits.max_running or (256 if on_gpu else 64),
    )


def _plain(model: Any, *, sees: bool = False) -> Runner:
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")
    network = PlainNetwork(model)
    size = network.extend(Context(), [0], rows=1).shape[-1]
    return PlainRunner(network, vocabulary_size=size, context_length=_context_length(model), sees=sees)


def _context_length(model: Any) -> int:
    config = model.config.get_text_config()
    length: int = getattr(config, "max_position_embeddings", None) or _FALLBACK_CONTEXT
    rope = getattr(config, "rope_parameters", None) or {}
    # Past its original length LongRoPE changes every position's encoding, so a value would depend on later tokens.
    return min(length, rope["original_max_position_embeddings"]) if rope.get("rope_type") == "longrope" else length


def end_tokens(model: Any) -> frozenset[int]:
    end = model.generation_config.eos_token_id
    return frozenset([] if end is None else [end] if isinstance(end, int) else end)
