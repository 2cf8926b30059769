"""A transformers model as a function from tokens to float32 logits, with a KV cache where that is exact."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

# Tokens per forward pass. It bounds the logits held at once, and how long a cancelled request keeps the device.
CHUNK = 256
_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")  # by architecture and transformers release
_FALLBACK_CONTEXT = 2048


@dataclass(slots=True)
class Context:
    """The tokens that one sequence has read so far."""

    tokens: list[int] = field(default_factory=list)
    cache: Any = None


class Network:
    def __init__(self, model: Any) -> None:
        self._model = model.eval()
        parameters = inspect.signature(model.forward).parameters
        self._trims_logits = "logits_to_keep" in parameters
        self._cache_argument = next((name for name in _CACHE_ARGUMENTS if name in parameters), None)
        if self._cache_argument and not self._cache_is_exact():
            self._cache_argument = None

        self.device: torch.device = model.device
        self.vocabulary_size: int = self.extend(Context(), [0], rows=1).shape[-1]
        config = model.config.get_text_config()
        self.context_length: int = getattr(config, "max_position_embeddings", None) or _FALLBACK_CONTEXT
        end = model.generation_config.eos_token_id
        self.end_tokens = frozenset([] if end is None else [end] if isinstance(end, int) else end)

    @property
    def caches(self) -> bool:
        return self._cache_argument is not None

    @torch.inference_mode()
    def extend(self, context: Context, tokens: Sequence[int], *, rows: int) -> torch.Tensor:
        """Read `tokens`, and return the logits after each of the last `rows` of them."""
        context.tokens += tokens
        options: dict[str, Any] = {"use_cache": self.caches}
        if self._trims_logits:
            options["logits_to_keep"] = rows
        if self._cache_argument:
            options[self._cache_argument] = context.cache
        ids = torch.tensor([tokens if self.caches else context.tokens], device=self._model.device)
        output = self._model(input_ids=ids, **options)
        if self._cache_argument:
            context.cache = getattr(output, self._cache_argument)
        logits: torch.Tensor = output.logits[0, -rows:].float()
        return logits

    def _cache_is_exact(self) -> bool:
        """Some architectures cannot continue from a cache by several tokens, and do not say so."""
        tokens = list(range(3, 12))
        whole = self.extend(Context(), tokens, rows=len(tokens))
        context = Context()
        try:
            parts = [self.extend(context, part, rows=len(part)) for part in (tokens[:4], tokens[4:8], tokens[8:])]
        except (RuntimeError, ValueError, TypeError, AttributeError, IndexError):
            return False
        return torch.allclose(torch.cat(parts).log_softmax(-1), whole.log_softmax(-1), atol=1e-3, rtol=0)
