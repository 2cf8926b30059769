"""Reads replies and streams of a server's OpenAI routes into chunks."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import aclosing
from itertools import filterfalse
from typing import Any

import orjson

from logparity_adapters.client.large import Parse, read_any_size
from logparity_adapters.client.reading import cut_short, expected_shape, parse_reply
from logparity_adapters.client.upstream import Upstream
from logparity_adapters.common.joining import BEHIND, join_runs
from logparity_contract.backend import Chunks
from logparity_contract.caller import Caller
from logparity_contract.clauses import Clause
from logparity_contract.entries import Chunk, Json, add_fields
from logparity_contract.errors import Unsupported, UpstreamFault, quoted

# Makes a chunk of a reply or an event, and its only choice.
ReadChoice = Callable[[Json, Json], Chunk]

# What a renderer writes itself. The rest of a reply is passed on.
_RENDERED = frozenset(
    {"object", "created", "model", "choices", "usage", "index", "text", "message", "delta", "logprobs"}
    | {"finish_reason", "meta_info"}
)
# Our own options ask for these. They stay as the nulls that a server writes when nobody has.
_ASKED_BY_US = frozenset({"token_ids", "prompt_token_ids", "prompt_logprobs"})


def finish_reason(choice: Mapping[str, Any]) -> str | None:
    reason: str | None = choice.get("finish_reason")
    if reason in ("abort", "error"):
        raise UpstreamFault("The upstream gave up on this request before it was complete.")
    return "stop" if reason in ("eos", "eos_token", "stop_sequence") else reason or None


def extra_fields(part: Mapping[str, Any]) -> Json:
    extra = {}
    for name in filterfalse(_RENDERED.__contains__, part):
        value = extra[name] = None if name in _ASKED_BY_US else part[name]
        if value and "logprob" in name:
            problem = f"The backend's reply has values in {quoted(name)}, which the proxy cannot vouch for"
            raise Unsupported(Clause.V1, problem, "Leave out the field that asks for them", param=name)
    return extra


def withheld() -> Unsupported:
    return Unsupported(
        Clause.C3, "The server withheld some of the reply's tokens", "Ask for the reasoning, or for no logprobs"
    )


async def whole_chunk(
    upstream: Upstream, path: str, body: Json, caller: Caller, read: ReadChoice, parse: Parse = parse_reply
) -> Chunk:
    whole = {name: value for name, value in body.items() if name != "stream_options"}
    data = await upstream.read(path, orjson.dumps(whole), caller)
    chunk = await read_any_size(data, caller, lambda reply: _chunk_of(reply, read), parse)
    if not chunk.finish:
        raise cut_short()
    return chunk


async def openai_chunks(
    upstream: Upstream,
    path: str,
    body: Json,
    caller: Caller,
    read: ReadChoice,
    *,
    stream: bool,
    joins: bool = False,
    parse_whole: Parse = parse_reply,
) -> Chunks:
    """With `joins`, many events that come at once may become one chunk."""
    if not stream:
        yield await whole_chunk(upstream, path, body, caller, read, parse_whole)
        return
    options = body.get("stream_options", {}) | {"include_usage": True}
    streamed, reader = orjson.dumps(body | {"stream": True, "stream_options": options}), _EventReader(read)
    async with aclosing(upstream.events(path, streamed, caller)) as batches:
        async for batch in batches:
            chunks = reader.before_last(batch)
            for chunk in join_runs(chunks) if joins and len(batch) >= BEHIND else chunks:
                yield chunk
    if reader.last is None:
        raise cut_short()
    yield reader.last


class _EventReader:
    """The last chunk waits for the stream's end."""

    def __init__(self, read: ReadChoice) -> None:
        self.last: Chunk | None = None
        self._read = read
        self._apart: Json = {}  # the fields of events without a choice, which go with the next one

    def before_last(self, batch: list[bytes]) -> Iterator[Chunk]:
        for event in map(parse_reply, batch):
            if self.last is not None:
                _add_trailing(self.last, event)
            elif isinstance(event, dict) and event.get("choices") == []:
                add_fields(self._apart, extra_fields(event))
            else:
                chunk = _chunk_of(event, self._read)
                if self._apart:
                    chunk.reply_fields, self._apart = self._apart | chunk.reply_fields, {}
                if chunk.finish:
                    self.last = chunk
                else:
                    yield chunk


def message_chunks(upstream: Upstream, path: str, body: Json, caller: Caller, *, stream: bool) -> Chunks:
    """For a job that needs only text: the server's message, or its deltas, with no entries."""

    def read(_reply: Json, choice: Json) -> Chunk:
        message = choice.get("message") or choice.get("delta") or {}
        return Chunk(message={"content": choice["text"]} if "text" in choice else message, finish=finish_reason(choice))

    return openai_chunks(upstream, path, body | {"model": caller.model}, caller, read, stream=stream)


def _chunk_of(reply: Json, read: ReadChoice) -> Chunk:
    with expected_shape():
        (choice,) = reply["choices"]
        chunk = read(reply, choice)
        chunk.choice_fields, chunk.reply_fields = extra_fields(choice) | chunk.choice_fields, extra_fields(reply)
        if usage := reply.get("usage"):
            chunk.usage = dict(usage)
    return chunk


def _add_trailing(last: Chunk, event: Json) -> None:
    """The usage comes in an event of its own after the finish, and so may other things."""
    with expected_shape():
        last.usage = dict(event.get("usage") or last.usage)
        add_fields(last.reply_fields, extra_fields(event))
        for choice in event.get("choices") or ():
            add_fields(last.choice_fields, extra_fields(choice))
            if last.message is not None:
                add_fields(last.message, {name: said for name, said in choice.get("delta", {}).items() if said})
