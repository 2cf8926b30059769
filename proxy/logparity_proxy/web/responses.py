"""What a handler returns: a JSON document, or a stream of events."""

from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import aclosing
from itertools import chain
from typing import Any, Self

import orjson
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from logparity_contract.errors import ApiError
from logparity_contract.events import DONE, encode_event
from logparity_contract.offload import take_turn
from logparity_proxy.web.context import SCOPE_KEY

# The data of the events that are ready together, which go out in one write; or the pieces of one large event.
Batch = list[bytes] | Iterator[bytes]
Batches = AsyncGenerator[Batch, None]
_PIECE_BYTES = 2**18

MODE_HEADER = "x-logparity-mode"
REPAIRS_HEADER = "x-logparity-repairs"
TIMING_HEADER = "x-logparity-timing"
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


class _InPieces(Response):
    media_type = "application/json"

    def __init__(self, pieces: Iterator[bytes], headers: Mapping[str, str] | None) -> None:
        self.status_code = 200
        self.init_headers(headers)
        self._pieces = pieces

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        await _send_pieces(self._pieces, send)
        await send({"type": "http.response.body"})


async def _send_pieces(pieces: Iterator[bytes], send: Send) -> None:
    """Each is rendered only once the client has taken those before it."""
    for piece in pieces:
        await send({"type": "http.response.body", "body": piece, "more_body": True})
        await take_turn()


def written_response(data: bytes | bytearray | Iterator[bytes], headers: Mapping[str, str] | None = None) -> Response:
    """Of JSON that is written already, or that is written as it is sent."""
    if not isinstance(data, bytes | bytearray):
        return _InPieces(data, headers)
    if len(data) <= 4 * _PIECE_BYTES:
        return JsonResponse(bytes(data), headers=headers)
    slices = (bytes(data[start : start + _PIECE_BYTES]) for start in range(0, len(data), _PIECE_BYTES))
    return _InPieces(slices, {"content-length": str(len(data)), **(headers or {})})


def error_response(error: ApiError, body: Any = None) -> Response:
    return JsonResponse(body or error.body(), error.status, _ERROR_HEADERS.get(error.status))


def plan_headers(mode: str, repairs: tuple[str, ...]) -> dict[str, str]:
    """What the values mean, and what was done to get them (V7, F3)."""
    return {MODE_HEADER: mode, REPAIRS_HEADER: ", ".join(repairs) or NO_REPAIRS}


class EventStream(Response):
    """Ends with `[DONE]` only if all was sent, and otherwise with the error (F4).

    Starlette's `StreamingResponse` would send its headers before the first event, and watch the client a second time.
    """

    media_type = "text/event-stream"
    last_event = encode_event(DONE)

    def __init__(self, first: Batch, rest: Batches, headers: Mapping[str, str]) -> None:
        self.status_code = 200
        self.init_headers({"cache-control": "no-cache", **headers})
        self._first = first
        self._rest = rest

    @classmethod
    async def open(cls, batches: Batches, headers: Mapping[str, str]) -> Self:
        """Waits for the first events, so that a fault before them gets a real status."""
        try:
            return cls(await anext(batches, []), batches, headers)
        except BaseException:
            await batches.aclose()
            raise

    def encode(self, data: bytes) -> bytes:
        return encode_event(data)

    def encode_pieces(self, parts: Iterator[bytes]) -> Iterator[bytes]:
        return chain([b"data: "], parts, [b"\n\n"])

    def encode_error(self, error: ApiError) -> bytes:
        return self.encode(orjson.dumps(error.body()))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[SCOPE_KEY].encode_error = self.encode_error
        async with aclosing(self._rest) as batches:
            await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
            batch: Batch | None = self._first
            del self._first
            while batch is not None:
                if isinstance(batch, list):
                    body = b"".join(map(self.encode, batch))
                    await send({"type": "http.response.body", "body": body, "more_body": True})
                else:
                    await _send_pieces(self.encode_pieces(batch), send)
                batch = await anext(batches, None)
        await send({"type": "http.response.body", "body": self.last_event})
