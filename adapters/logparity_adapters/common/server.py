"""What adapters for servers with OpenAI's routes share."""

from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

import orjson

from logparity_adapters.client.reading import cut_short, expected_shape, parse_reply
from logparity_adapters.client.upstream import Upstream
from logparity_contract.backend import Backend, Caller, Chunks, ModelInfo
from logparity_contract.entries import Chunk, Json
from logparity_contract.errors import InvalidRequest, Unsupported, UpstreamFault

CHAT_PATH = "/v1/chat/completions"
COMPLETIONS_PATH = "/v1/completions"
# OpenAI's fields that change a reply, and that none of these servers acts on.
UNIMPLEMENTED_FIELDS = frozenset(
    {"audio", "modalities", "web_search_options", "verbosity", "functions", "function_call", "suffix"}
)
# vLLM's and SGLang's additions that steer generation, where a server has nothing like them.
VENDOR_STEERING_FIELDS = frozenset(
    {"min_tokens", "stop_token_ids", "allowed_token_ids", "bad_words", "stop_regex", "lora_path", "chat_template"}
)
# What a renderer writes itself, or what only our own options asked for. The rest of a reply is passed on.
_RENDERED = frozenset(
    {"id", "object", "created", "model", "choices", "usage", "index", "text", "message", "delta", "logprobs"}
    | {"finish_reason", "token_ids", "prompt_token_ids", "prompt_logprobs", "meta_info"}
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Options:
    """What the operator has told the adapters."""

    tokenizer: str | None = None
    lists_chosen_ids: bool = False  # whether vLLM's `logprob_token_ids` may be used


class ServerBackend(Backend):
    def __init__(self, upstream: Upstream, options: Options) -> None:
        self.upstream = upstream
        self.options = options

    async def list_models(self, caller: Caller) -> list[ModelInfo]:
        listed = await self.upstream.get("/v1/models", caller)
        with expected_shape():
            first_name_of_root: dict[str, str] = {}
            bases = {
                listing["id"]: first_name_of_root.setdefault(listing.get("root") or listing["id"], listing["id"])
                for listing in listed["data"]
            }
            return [
                ModelInfo(listing["id"], bases.get(listing.get("parent"), bases[listing["id"]]), listing)
                for listing in listed["data"]
            ]

    async def relay(self, path: str, body: bytes, caller: Caller) -> bytes:
        reply = await self.upstream.read(path, body, caller)
        endings: dict[int, bool] = {}
        _note_endings(parse_reply(reply), endings)
        _check_ended(endings)
        return reply

    async def relay_stream(self, path: str, body: bytes, caller: Caller) -> AsyncGenerator[list[bytes], None]:
        endings: dict[int, bool] = {}
        async with aclosing(self.upstream.events(path, body, caller)) as batches:
            async for batch in batches:
                for data in batch:
                    _note_endings(parse_reply(data), endings)
                yield batch
        _check_ended(endings)

    async def forward(self, path: str, body: bytes, caller: Caller) -> bytes:
        reply = await self.upstream.read(path, body, caller)
        parse_reply(reply)
        return reply

    def forward_stream(self, path: str, body: bytes, caller: Caller) -> AsyncGenerator[list[bytes], None]:
        return self.upstream.events(path, body, caller, ends_with_done=False)

    def tokenizer_sources(self, *reported: str | None) -> list[str]:
        return [self.options.tokenizer] if self.options.tokenizer else [source for source in reported if source]


def _note_endings(reply: Json, endings: dict[int, bool]) -> None:
    """Notes for each choice whether it has had a proper finish."""
    with expected_shape():
        for choice in reply.get("choices") or ():
            index = choice.get("index", 0)
            endings[index] = finish_reason(choice) is not None or endings.get(index, False)


def _check_ended(endings: dict[int, bool]) -> None:
    if not (endings and all(endings.values())):
        raise cut_short()


def finish_reason(choice: Mapping[str, Any]) -> str | None:
    reason: str | None = choice.get("finish_reason")
    if reason in ("abort", "error"):
        raise UpstreamFault("The upstream gave up on this request before it was complete.")
    return "stop" if reason in ("eos", "eos_token", "stop_sequence") else reason or None


def extra_fields(part: Mapping[str, Any]) -> Json:
    return {name: value for name, value in part.items() if value is not None and name not in _RENDERED}


def json_schema_of(response_format: Json) -> Json:
    if response_format["type"] not in ("json_schema", "json_object"):
        raise InvalidRequest("response_format", "`type` must be text, json_object or json_schema")
    schema: Json = response_format["json_schema"]["schema"] if response_format["type"] == "json_schema" else {}
    return schema or {"type": "object"}


def withheld() -> Unsupported:
    return Unsupported(
        "C3", "The server withheld some of the reply's tokens", "Ask for the reasoning, or for no logprobs"
    )


async def openai_chunks(
    upstream: Upstream,
    path: str,
    body: Json,
    caller: Caller,
    read: Callable[[Json, Json], Chunk],
    *,
    stream: bool,
    counts_entries: bool = False,
) -> Chunks:
    """Chunks from one of OpenAI's routes. `read` makes a chunk of a reply or event and its only choice.

    With `counts_entries` the usage must count exactly the entries, so that a lost event is noticed.
    """
    entries = 0

    def chunk_of(reply: Json) -> Chunk:
        nonlocal entries
        with expected_shape():
            (choice,) = reply["choices"]
            chunk = read(reply, choice)
            chunk.choice_fields, chunk.reply_fields = extra_fields(choice), extra_fields(reply)
            chunk.usage = dict(reply.get("usage") or {})
        entries += len(chunk.entries)
        return chunk

    last: Chunk | None = None
    if stream:
        streamed = orjson.dumps(body | {"stream": True, "stream_options": {"include_usage": True}})
        async with aclosing(upstream.events(path, streamed, caller)) as batches:
            async for batch in batches:
                for event in map(parse_reply, batch):
                    if last is not None:  # usage comes after the finish
                        with expected_shape():
                            last.usage = dict(event.get("usage") or last.usage)
                            last.reply_fields |= extra_fields(event)
                    elif isinstance(event, dict) and event.get("choices") == []:  # some servers open with such an event
                        continue
                    elif (chunk := chunk_of(event)).finish:
                        last = chunk
                    else:
                        yield chunk
    else:
        last = chunk_of(await upstream.post(path, body, caller))
    if last is None or not last.finish:
        raise cut_short()
    if counts_entries and last.usage.get("completion_tokens", entries) != entries:
        raise UpstreamFault("The upstream's reply lacks some of the tokens that it counted (clause V5).")
    yield last


def message_chunks(upstream: Upstream, path: str, body: Json, caller: Caller, *, stream: bool) -> Chunks:
    """For a job that needs only text: the server's message, or its deltas, with no entries."""

    def read(_reply: Json, choice: Json) -> Chunk:
        message = choice.get("message") or choice.get("delta") or {}
        return Chunk(message={"content": choice["text"]} if "text" in choice else message, finish=finish_reason(choice))

    return openai_chunks(upstream, path, body | {"model": caller.model}, caller, read, stream=stream)
