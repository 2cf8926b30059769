"""What a handler returns: a JSON document, or a stream of events."""

from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any, Self

import orjson
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from logparity_contract.errors import ApiError
from logparity_contract.events import DONE, encode_event
from logparity_proxy.web.context import SCOPE_KEY

# The data of the events that are ready together, which go out in one write.
Batches = AsyncGenerator[list[bytes], None]

MODE_HEADER = "x-logparity-mode"
REPAIRS_HEADER = "x-logparity-repairs"
NO_REPAIRS = "none"

_ERROR_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    408: {"connection": "close"},
    429: {"retry-after": "1"},
    503: {"retry-after": "1"},
}


class JsonResponse(Response):
    """Of a document, or of bytes that are JSON already."""

    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return content if isinstance(content, bytes) else orjson.dumps(content)


def error_response(error: ApiError) -> Response:
    return JsonResponse(error.body(), error.status, _ERROR_HEADERS.get(error.status))


def plan_headers(mode: str, repairs: tuple[str, ...]) -> dict[str, str]:
    """What the values mean, and what was done to get them (V7, F3)."""
    return {MODE_HEADER: mode, REPAIRS_HEADER: ", ".join(repairs) or NO_REPAIRS}


class EventStream(Response):
    """Ends with `[DONE]` only if all was sent, and otherwise with the error (F4).

    Starlette's `StreamingResponse` would send its headers before the first event, and watch the client a second time.
    """

    media_type = "text/event-stream"
    last_event = encode_event(DONE)

    def __init__(self, first: list[bytes], rest: Batches, headers: Mapping[str, str]) -> None:
        self.status_code = 200
        self.init_headers({"cache-control": "no-cache", **headers})
        self._first = b"".join(map(self.encode, first))
        self._rest = rest

    @classmethod
    async def open(cls, batches: Batches, headers: Mapping[str, str]) -> Self:
        """Waits for the first events, so that a fault before them gets a real status."""
        try:
            return cls(await anext(batches, []), batches, headers)
        except BaseException:
            await batches.aclose()
            raise

    @staticmethod
    def encode(data: bytes) -> bytes:
        return encode_event(data)

    def encode_error(self, error: ApiError) -> bytes:
        return self.encode(orjson.dumps(error.body()))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[SCOPE_KEY].encode_error = self.encode_error
        async with aclosing(self._rest) as batches:
            await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
            await send({"type": "http.response.body", "body": self._first, "more_body": True})
            async for batch in batches:
                body = b"".join(map(self.encode, batch))
                await send({"type": "http.response.body", "body": body, "more_body": True})
        await send({"type": "http.response.body", "body": self.last_event})
