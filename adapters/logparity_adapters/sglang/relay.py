"""What SGLang's own routes can be left to answer."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from logparity_adapters.client.upstream import Upstream
from logparity_adapters.common.relay import VLLM_FIELDS, ServerRelay
from logparity_adapters.sglang.gate import Gate
from logparity_contract import paths
from logparity_contract.caller import Caller
from logparity_contract.clauses import Clause
from logparity_contract.entries import Json
from logparity_contract.fields import first_set

_NOT_READ = ServerRelay.ignored_fields | VLLM_FIELDS | {"include_stop_str_in_output"}
_NOT_READ_ON = {paths.CHAT: {"echo"}, paths.COMPLETIONS: {"add_special_tokens"}}
# The server puts these into tensors unchecked, and ends if one does not fit.
_BOUNDS = {"top_k": 2**31, "seed": 2**63, "sampling_seed": 2**63, "min_tokens": 2**31, "min_new_tokens": 2**31}
_EMPTY: tuple[object, ...] = ("", [])


class SglangRelay(ServerRelay):
    def __init__(self, upstream: Upstream, gate: Gate) -> None:
        super().__init__(upstream)
        self._gate = gate
        self._fatal: frozenset[str] = frozenset()
        self._cuts_prompts = True

    def note_launch(
        self, ignored: frozenset[str], fatal: frozenset[str], *, cuts_prompts: bool, gives_ids: bool
    ) -> None:
        self.ignored_fields = _NOT_READ | ignored | fatal
        self.routes = ServerRelay.routes | ({paths.GENERATE} if gives_ids else set())
        self._fatal, self._cuts_prompts = fatal, cuts_prompts

    def ignores(self, path: str, fields: Json) -> bool:
        if _has_empty_prompt(fields):
            return True
        if path != paths.GENERATE:
            is_dropped = first_set(fields, _NOT_READ_ON[path]) is not None
            return is_dropped or self._is_harmful(fields) or super().ignores(path, fields)
        given = fields.get("sampling_params") or {}
        each = given if isinstance(given, list) else [given]
        return not all(isinstance(sampling, dict) and self._is_plain(sampling) for sampling in each)

    def _is_plain(self, sampling: Json) -> bool:
        # SGLang's client begins a `select` with a call that generates nothing, which the proxy must see.
        return not (self._is_harmful(sampling) or sampling.get("logit_bias") or sampling.get("max_new_tokens") == 0)

    def _is_harmful(self, sampling: Json) -> bool:
        numbers = ((sampling.get(name), bound) for name, bound in _BOUNDS.items())
        fit = (
            value is None or (isinstance(value, int | float) and -bound <= value < bound) for value, bound in numbers
        )
        return not all(fit) or first_set(sampling, self._fatal) is not None

    def misses(self, path: str, fields: Json) -> Clause | None:
        if self._cuts_prompts:
            return Clause.C6
        return None if fields.get("input_ids") else super().misses(path, fields)

    def defuse(self, path: str, fields: Json) -> Json:
        if path not in ServerRelay.routes:
            return fields
        fields = {name: value for name, value in super().defuse(path, fields).items() if value is not None}
        return fields | {"min_p": 0.0} if "min_p" in self._fatal else fields  # the model may have one as a default

    async def whole(self, path: str, body: bytes, caller: Caller) -> bytes | bytearray:
        async with self._gate.shared():
            return await super().whole(path, body, caller)

    async def events(self, path: str, body: bytes, caller: Caller) -> AsyncGenerator[list[bytes], None]:
        async with self._gate.shared(), aclosing(super().events(path, body, caller)) as batches:
            async for batch in batches:
                yield batch

    def choices_in(self, reply: Any) -> list[Json]:
        if isinstance(reply, list):
            return [result["meta_info"] | {"index": index} for index, result in enumerate(reply)]
        if "meta_info" in reply:
            return [reply["meta_info"] | {"index": reply.get("index", 0)}]
        return super().choices_in(reply)


def _has_empty_prompt(fields: Json) -> bool:
    given = [fields[name] for name in ("prompt", "text", "input_ids") if fields.get(name) is not None]
    return any(
        prompt in _EMPTY or (isinstance(prompt, list) and any(item in _EMPTY for item in prompt)) for prompt in given
    )
