"""Relays to a server's OpenAI routes."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from logparity_adapters.client.large import parse_any_size
from logparity_adapters.client.reading import cut_short, expected_shape, parse_reply
from logparity_adapters.client.upstream import Upstream
from logparity_contract import paths
from logparity_contract.backend import Relay
from logparity_contract.caller import Caller
from logparity_contract.clauses import Clause
from logparity_contract.entries import Json
from logparity_contract.fields import first_set
from logparity_contract.requests import MAX_SEQUENCES, SMALLEST_TOP_P, has_usual_ending
from logparity_contract.sampling import NEUTRAL_SAMPLING

# The contract's own fields about where a text ends and how it is written, which few servers have.
TEXT_FIELDS = frozenset(
    {"stop_token_ids", "skip_special_tokens", "include_stop_str_in_output", "no_stop_trim", "add_special_tokens"}
)
# These change which tokens are read or picked, and only vLLM has them.
VLLM_FIELDS = frozenset({"truncate_prompt_tokens", "use_beam_search", "prompt_embeds"})
_EXTENSIONS = ("top_k", "min_p", "repetition_penalty")


class ServerRelay(Relay):
    routes = frozenset({paths.CHAT, paths.COMPLETIONS})
    ignored_fields = frozenset({"return_token_ids"})
    ends_streams_with_done = True

    def __init__(self, upstream: Upstream) -> None:
        self.upstream = upstream

    def ignores(self, path: str, fields: Json) -> bool:
        if path == paths.CHAT and not _has_messages(fields):
            return True
        if fields.get("best_of") not in (None, 1, fields.get("n")) or count_sequences(fields) > MAX_SEQUENCES:
            return True
        asks_for_none = 0 in (fields.get("max_tokens"), fields.get("max_completion_tokens"))
        return asks_for_none or first_set(fields, self.ignored_fields) is not None

    def misses(self, path: str, fields: Json) -> Clause | None:
        return Clause.C6 if path == paths.CHAT and not has_usual_ending(fields) else None

    def defuse(self, path: str, fields: Json) -> Json:
        """OpenAI takes each of these to ask for nothing, or for the best token alone. Servers refuse them."""
        idle: set[str] = {name for name in ("tools", "top_logprobs") if name in fields and not fields[name]}
        if not fields.get("tools") and fields.get("tool_choice") in ("auto", "none"):
            idle.add("tool_choice")
        if fields.get("logprobs") is False or fields.get("stop") == "":
            idle |= {name for name in ("logprobs", "stop") if not fields.get(name)}
        fields = {name: value for name, value in fields.items() if name not in idle} if idle else fields
        if isinstance(fields.get("stop"), list) and "" in fields["stop"]:
            fields = fields | {"stop": [stop for stop in fields["stop"] if stop != ""]}
        return fields | {"top_p": SMALLEST_TOP_P} if fields.get("top_p") == 0 else fields

    async def whole(self, path: str, body: bytes, caller: Caller) -> bytes | bytearray:
        reply = await self.upstream.read(path, body, caller)
        endings: dict[int, bool] = {}
        self._note_endings(await parse_any_size(reply, caller), endings)
        _check_ended(endings)
        return reply

    async def events(self, path: str, body: bytes, caller: Caller) -> AsyncGenerator[list[bytes], None]:
        endings: dict[int, bool] = {}
        events = self.upstream.events(path, body, caller, ends_with_done=self.ends_streams_with_done)
        async with aclosing(events) as batches:
            async for batch in batches:
                for data in batch:
                    self._note_endings(parse_reply(data), endings)
                yield batch
        _check_ended(endings)

    def choices_in(self, reply: Any) -> list[Json]:
        return reply.get("choices") or []

    def has_ended(self, choice: Json, reply: Json) -> bool:
        return bool(choice.get("finish_reason"))

    def _note_endings(self, reply: Any, endings: dict[int, bool]) -> None:
        """Notes for each choice whether it has had a finish."""
        with expected_shape():
            for choice in self.choices_in(reply):
                index = choice.get("index", 0)
                endings[index] = self.has_ended(choice, reply) or endings.get(index, False)


class UnknownRelay(ServerRelay):
    """A server may reject sampling fields that OpenAI lacks. Its probe shows whether neutral ones can be sent."""

    def ignores(self, path: str, fields: Json) -> bool:
        return super().ignores(path, fields) or all(fields.get(name) == NEUTRAL_SAMPLING[name] for name in _EXTENSIONS)


def count_sequences(fields: Json) -> float:
    prompts, choices = fields.get("prompt"), fields.get("n")
    is_batch = isinstance(prompts, list) and bool(prompts) and not isinstance(prompts[0], int)
    return (len(prompts or ()) if is_batch else 1) * (choices if isinstance(choices, int | float) else 1)


def _has_messages(fields: Json) -> bool:
    match fields.get("messages"):
        case [*_, {"role": str()}]:
            return True
    return False


def _check_ended(endings: dict[int, bool]) -> None:
    if not (endings and all(endings.values())):
        raise cut_short()
