"""Transports for other httpx clients, such as the openai package's. They stream, from any thread or loop."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import TypeVar

import httpx

from logparity._requests import background
from logparity._requests.connection import Connection

Result = TypeVar("Result")

ROOT = "http://logparity.invalid"  # no host has this name, so a client that lacks the transport reaches nobody
_NOT_PASSED = ("host", "connection", "content-length", "transfer-encoding")


class _Exchange(httpx.SyncByteStream, httpx.AsyncByteStream):
    """One request, and then the body of its reply."""

    _reply: httpx.Response
    _parts: AsyncIterator[bytes]

    def __init__(self, connection: Connection, request: httpx.Request) -> None:
        self._connection, self._request = connection, request

    async def begin(self) -> httpx.Response:
        request = self._request
        headers = {name: value for name, value in request.headers.items() if name not in _NOT_PASSED}
        sending = self._connection.send(request.method, request.url.raw_path.decode(), request.content, headers)
        self._reply = await self._in_time(sending)
        assert isinstance(self._reply.stream, httpx.AsyncByteStream)
        self._parts = aiter(self._reply.stream)
        return httpx.Response(self._reply.status_code, headers=self._reply.headers, stream=self)

    def __iter__(self) -> Iterator[bytes]:
        while (part := background.run(self._next())) is not None:
            yield part

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while (part := await background.wait_for(self._next())) is not None:
            yield part

    def close(self) -> None:
        background.submit(self._reply.aclose())  # without waiting, since a garbage collection may call it

    async def aclose(self) -> None:
        self.close()

    async def _next(self) -> bytes | None:
        return await self._in_time(anext(self._parts, None))

    async def _in_time(self, work: Awaitable[Result]) -> Result:
        try:
            async with asyncio.timeout(self._request.extensions.get("timeout", {}).get("read")):
                return await work
        except TimeoutError:
            raise httpx.ReadTimeout("The reply did not come in time.", request=self._request) from None


class Bridge(httpx.BaseTransport, httpx.AsyncBaseTransport):
    def __init__(self, connection: Callable[[], Connection]) -> None:
        self._connection = connection

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        request.read()
        return background.run(_Exchange(self._connection(), request).begin())

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        await request.aread()
        return await background.wait_for(_Exchange(self._connection(), request).begin())
