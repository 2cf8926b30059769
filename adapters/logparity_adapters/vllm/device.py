"""What vLLM's version and metrics show of its launch. Neither names the device, on which several faults depend."""

import re
from dataclasses import dataclass
from typing import Self

from logparity_contract.clauses import Clause
from logparity_contract.entries import Json
from logparity_contract.errors import Unsupported

# On a GPU the engine's own loop raises an error past these, which ends it. The model's end tokens count as stops.
_MOST_IDS, _MOST_STOP_IDS, _MOST_BAD_BYTES = 1024, 120, 2048
_CPU_BLOCKS = ("128", "256")


@dataclass(frozen=True, slots=True, kw_only=True)
class Device:
    is_cpu: bool = False
    may_be_cpu: bool = False  # on weaker evidence
    is_hidden: bool = True  # whether there are no metrics to go by
    cache_block: int | None = None  # None without a prefix cache
    speculates: bool = False
    takes_adapters: bool = False

    @classmethod
    def of(cls, version: str, metrics: str) -> Self:
        """The makers' CPU build says so in its version. Others have large blocks, and mostly a stated cache size."""
        found = re.search(r"^vllm:cache_config_info\{(.*)\}", metrics, re.MULTILINE)
        cache = dict(re.findall(r'(\w+)="([^"]*)"', found[1] if found else ""))
        block = cache.get("block_size", "")
        is_chosen = cache.get("user_specified_block_size") == "True"
        has_cpu_blocks = block.isdecimal() and (int(block) % 32 == 0 if is_chosen else block in _CPU_BLOCKS)
        is_cpu = version.endswith("+cpu") or (has_cpu_blocks and cache.get("kv_cache_memory_bytes", "").isdecimal())
        return cls(
            is_cpu=is_cpu,
            may_be_cpu=is_cpu or (has_cpu_blocks and not is_chosen),
            is_hidden=not cache,
            cache_block=int(block) if cache.get("enable_prefix_caching") == "True" and block.isdecimal() else None,
            speculates="vllm:spec_decode" in metrics,
            takes_adapters="vllm:lora_requests_info" in metrics,
        )

    @property
    def garbles_drafts(self) -> bool:
        """The CPU build checks a draft with a temperature, top_p and top_k from uninitialised memory."""
        return self.speculates and self.is_cpu

    def defuse(self, fields: Json) -> Json:
        if not self.is_cpu:
            _check_sizes(fields)
        # Such a `top_k` can end the server. A caller's has been refused by now, but the model may have a default.
        return fields | {"top_k": -1} if self.garbles_drafts else fields


def _check_sizes(fields: Json) -> None:
    limits = {"logit_bias": _MOST_IDS, "allowed_token_ids": _MOST_IDS}
    if fields.get("min_tokens"):
        limits["stop_token_ids"] = _MOST_STOP_IDS
    for name, most in limits.items():
        if isinstance(fields.get(name), dict | list) and len(fields[name]) > most:
            raise _too_many(name, f"{most} tokens")
    words = fields.get("bad_words")
    if isinstance(words, list) and sum(len(str(word).encode()) for word in words) > _MOST_BAD_BYTES:
        raise _too_many("bad_words", f"{_MOST_BAD_BYTES} bytes")


def _too_many(name: str, limit: str) -> Unsupported:
    clause = Clause.B1 if name == "logit_bias" else Clause.F1
    return Unsupported(clause, f"More than {limit} in {name} could end vLLM on a GPU", "Send fewer", param=name)
