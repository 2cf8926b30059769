"""Keeps a message the bare server's where a reply is cut inside a call or a delimiter (C3).

To get every entry, the server may have been asked for a whole reply in place of a stream, or without the stop
strings. Some parsers make another message of a cut then.
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from logparity_contract.entries import Chunk, Kind
from logparity_proxy.reading.spans import Span


async def at_stop(chunk: Chunk, spans: Sequence[Span], run_with_stops: Callable[[], Awaitable[Chunk | None]]) -> Chunk:
    """Only the server knows what its parser makes of the markup before a stop string."""
    call = spans[-1].call if spans else None
    if not spans or (_has_words(spans) and (call is None or call.is_closed)):
        return chunk
    other = await run_with_stops()
    if other is None or other.usage.get("completion_tokens") != chunk.usage["completion_tokens"]:
        return chunk
    return replace(chunk, message=other.message, finish=other.finish, is_stopped=False)


def without_lone_markup(chunk: Chunk, spans: Sequence[Span]) -> Chunk:
    """Where the parser finds nothing, a whole reply has the raw text as its content, and a stream has none."""
    is_raw = (chunk.message or {}).get("content") == "".join(span.text() for span in spans)
    return (
        replace(chunk, message=(chunk.message or {}) | {"content": None}) if is_raw and not _has_words(spans) else chunk
    )


def _has_words(spans: Sequence[Span]) -> bool:
    return any(span.kind in (Kind.REASONING, Kind.CONTENT) and span.text().strip() for span in spans)
