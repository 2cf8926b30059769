"""HTTP around a handler: reads the body, writes errors in one shape, and cancels the work when its client leaves."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing
from typing import Any, Self

import orjson
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from logparity_contract.errors import ApiError
from logparity_contract.events import DONE, encode_event

MAX_BODY_BYTES = 64 * 2**20

_log = logging.getLogger("logparity")


class Call(Request):
    """A request whose body has been read."""

    content: bytes

    @property
    def authorization(self) -> str | None:
        return self.headers.get("authorization")

    async def read(self) -> None:
        declared = self.headers.get("content-length", "")
        size, parts = 0, []
        if declared.isdecimal() and int(declared) > MAX_BODY_BYTES:
            raise _too_large()
        async for part in self.stream():
            size += len(part)
            if size > MAX_BODY_BYTES:
                raise _too_large()
            parts.append(part)
        self.content = b"".join(parts)


def _too_large() -> ApiError:
    return ApiError(413, f"The body is larger than {MAX_BODY_BYTES} bytes.", code="body_too_large")


class Answer:
    def __init__(self, body: bytes, headers: Mapping[str, str] | None = None, status: int = 200) -> None:
        self._body = body
        self._headers = dict(headers or {})
        self._status = status

    @classmethod
    def of(cls, document: Any, headers: Mapping[str, str] | None = None) -> Self:
        return cls(orjson.dumps(document), headers)

    @classmethod
    def failure(cls, error: ApiError) -> Self:
        return cls(orjson.dumps(error.body()), {"retry-after": "1"} if error.status == 503 else {}, error.status)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._start(send, {"content-type": "application/json", "content-length": str(len(self._body))})
        await send({"type": "http.response.body", "body": self._body})

    async def _start(self, send: Send, headers: dict[str, str]) -> None:
        encoded = [(name.encode(), value.encode()) for name, value in (headers | self._headers).items()]
        await send({"type": "http.response.start", "status": self._status, "headers": encoded})


class EventStream(Answer):
    """Ends with `[DONE]` only if all of it was sent. Otherwise its last event is the error (F4)."""

    _rest: AsyncGenerator[list[bytes], None]

    @classmethod
    async def open(cls, batches: AsyncGenerator[list[bytes], None], headers: Mapping[str, str]) -> Self:
        """Waits for the first events, so that a fault before them is raised here."""
        stream = cls(b"".join(map(cls.encode, await anext(batches, []))), headers)
        stream._rest = batches
        return stream

    @staticmethod
    def encode(data: bytes) -> bytes:
        return encode_event(data)

    def ending(self, error: ApiError | None) -> bytes:
        return encode_event(DONE if error is None else orjson.dumps(error.body()))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._rest):
            await self._start(send, {"content-type": "text/event-stream; charset=utf-8", "cache-control": "no-cache"})
            await send({"type": "http.response.body", "body": self._body, "more_body": True})
            try:
                async for batch in self._rest:
                    await send(
                        {"type": "http.response.body", "body": b"".join(map(self.encode, batch)), "more_body": True}
                    )
                ending = self.ending(None)
            except Exception as error:
                ending = self.ending(_as_api_error(error))
        await send({"type": "http.response.body", "body": ending})


def _as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    _log.error("A request failed inside the proxy.", exc_info=error)
    return ApiError(500, "The request failed inside the proxy; its log has the cause.", code="internal_error")


class Endpoint:
    """A handler as an ASGI app."""

    def __init__(self, handler: Callable[[Call], Awaitable[Answer]]) -> None:
        self._handler = handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call = Call(scope, receive)
        try:
            await call.read()
        except ClientDisconnect:
            return
        except ApiError as error:
            await Answer.failure(error)(scope, receive, send)
            return

        work = asyncio.current_task()
        assert work is not None

        async def cancel_on_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            work.cancel()

        watcher = asyncio.create_task(cancel_on_disconnect())
        try:
            await (await self._answer(call))(scope, receive, send)
        except asyncio.CancelledError:
            if not watcher.done() or work.uncancel():
                raise
        finally:
            watcher.cancel()

    async def _answer(self, call: Call) -> Answer:
        try:
            return await self._handler(call)
        except Exception as error:
            return Answer.failure(_as_api_error(error))
