"""What a handler returns: a whole reply, or a stream of events."""

from collections.abc import AsyncGenerator, Mapping
from typing import Any, Self

import orjson

from logparity_contract.errors import ApiError
from logparity_contract.events import DONE, encode_event

Batches = AsyncGenerator[list[bytes], None]
REPAIRS_HEADER = "x-logparity-repairs"


class Answer:
    def __init__(self, body: bytes, headers: Mapping[str, str] | None = None, status: int = 200) -> None:
        self.body = body
        self.headers = {"content-type": "application/json", **(headers or {})}
        self.status = status

    @classmethod
    def of(cls, document: Any, headers: Mapping[str, str] | None = None) -> Self:
        return cls(orjson.dumps(document), headers)

    @classmethod
    def failure(cls, error: ApiError) -> Self:
        return cls(orjson.dumps(error.body()), _ERROR_HEADERS.get(error.status), error.status)


_ERROR_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    408: {"connection": "close"},
    429: {"retry-after": "1"},
    503: {"retry-after": "1"},
}


class EventStream(Answer):
    """`body` holds the first events. It ends with `[DONE]` only if all was sent, and otherwise with the error (F4)."""

    rest: Batches

    @classmethod
    async def open(cls, batches: Batches, headers: Mapping[str, str]) -> Self:
        """Waits for the first events, so that a fault before them is raised here."""
        own = {"content-type": "text/event-stream; charset=utf-8", "cache-control": "no-cache"}
        try:
            stream = cls(b"".join(map(cls.encode, await anext(batches, []))), own | dict(headers))
        except BaseException:
            await batches.aclose()
            raise
        stream.rest = batches
        return stream

    encode = staticmethod(encode_event)

    def ending(self, error: ApiError | None) -> bytes:
        return encode_event(DONE if error is None else orjson.dumps(error.body()))
