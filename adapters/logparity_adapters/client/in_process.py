"""An httpx transport to an ASGI app. Unlike httpx's own, it streams, and tells the app when its client leaves."""

import asyncio
import logging
from typing import Any, Self

import httpx
from starlette.types import ASGIApp, Message, Scope

# How long an app may go on after it was told that its client has left.
_GRACE_SECONDS = 5
_log = logging.getLogger("logparity")


class InProcessTransport(httpx.AsyncBaseTransport):
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._inherited: dict[str, Any] = {}
        self._running: set[asyncio.Task[None]] = set()

    def inherit(self, scope: Scope) -> None:
        """A framework's inner layers find their application and its state in the scope."""
        self._inherited |= {name: scope[name] for name in ("app", "state") if name in scope}

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        body = request.read()
        headers = {**request.headers, "host": request.url.host, "content-length": str(len(body))}
        scope = self._inherited | {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.3"},
            "http_version": "1.1",
            "method": request.method,
            "scheme": "http",
            "path": request.url.path,
            "raw_path": request.url.raw_path.partition(b"?")[0],
            "root_path": "",
            "query_string": request.url.query,
            "headers": [(name.encode(), value.encode()) for name, value in headers.items()],
            "client": None,
            "server": None,
            "state": dict(self._inherited.get("state", ())),
        }
        exchange = _Exchange(self._app, scope, body)
        self._running.add(exchange.task)
        exchange.task.add_done_callback(self._running.discard)
        try:
            start = await exchange.next_message()
        except BaseException:
            await exchange.aclose()
            raise
        return httpx.Response(start["status"], headers=list(start.get("headers", ())), stream=exchange)

    async def aclose(self) -> None:
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)


class _Exchange(httpx.AsyncByteStream):
    """Runs the app for one request, and gives the parts of its reply's body."""

    def __init__(self, app: ASGIApp, scope: Scope, body: bytes) -> None:
        self._body: bytes | None = body
        self._messages: asyncio.Queue[Message | None] = asyncio.Queue()
        self._room = asyncio.Event()
        self._left = asyncio.Event()
        self._ended = False
        self.task = asyncio.create_task(self._run(app, scope))

    async def next_message(self) -> Message:
        if self._messages.empty():
            self._room.set()
        if (message := await self._messages.get()) is None:
            raise httpx.ReadError("the app ended before its reply did")
        return message

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        while not self._ended:
            message = await self.next_message()
            self._ended = not message.get("more_body")
            if message.get("body"):
                return bytes(message["body"])
        raise StopAsyncIteration

    async def aclose(self) -> None:
        self._left.set()
        self._room.set()
        if not (self._ended or self.task.done()):
            asyncio.get_running_loop().call_later(_GRACE_SECONDS, self.task.cancel)

    async def _run(self, app: ASGIApp, scope: Scope) -> None:
        try:
            await app(scope, self._give, self._take)
        except Exception as error:
            _log.error("The wrapped app raised %s.", type(error).__name__)
        finally:
            self._messages.put_nowait(None)

    async def _give(self) -> Message:
        if self._body is not None:
            body, self._body = self._body, None
            return {"type": "http.request", "body": body}
        await self._left.wait()
        return {"type": "http.disconnect"}

    async def _take(self, message: Message) -> None:
        """The app waits here until its reader wants more, which is back-pressure."""
        if self._left.is_set():
            await asyncio.sleep(0)  # an app that only sends must still be cancellable
            return
        self._room.clear()
        self._messages.put_nowait(message)
        if message.get("more_body"):
            await self._room.wait()
