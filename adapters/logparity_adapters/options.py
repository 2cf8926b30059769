"""What the operator has told the adapters."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class ServerOptions:
    tokenizer: str | None = None
    lists_chosen_ids: bool = False  # whether vLLM's `logprob_token_ids` may be used


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineOptions:
    device: str = "auto"
    dtype: str = "float32"
    cache_tokens: int | None = None
    images: bool = False  # whether a model that could be batched for text alone is to read images
