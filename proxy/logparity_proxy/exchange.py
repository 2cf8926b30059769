"""Sends one answer, and ends the work behind it when its client leaves or the proxy must stop."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import aclosing

from logparity_contract.asgi import Receive, Send
from logparity_contract.errors import ApiError, ErrorCode
from logparity_proxy.answers import Answer, EventStream
from logparity_proxy.calls import ClientLeft

CLIENT_LEFT = ApiError(499, "The client left.", code=ErrorCode.CLIENT_LEFT)  # nginx's status; it is counted, never sent


class Exchange:
    def __init__(self, request_id: str, receive: Receive, send: Send) -> None:
        self.answer: Answer | None = None  # once its headers are sent
        self.error: ApiError | None = None
        self.receive = receive
        self._send = send
        self._request_id = request_id
        self._work = asyncio.current_task()
        self._watcher: asyncio.Task[None] | None = None
        self._interruption: ApiError | None = None

    async def run(self, work: Callable[[], Awaitable[None]], explain: Callable[[Exception], ApiError]) -> None:
        """`work` calls `deliver`. Whatever stops it, the client is told, as a status or as the stream's last event."""
        try:
            await work()
            return
        except asyncio.CancelledError:
            if self._interruption is None or self._work is None or self._work.uncancel():
                raise
            self.error = self._interruption
        except ClientLeft:
            self.error = CLIENT_LEFT
        except Exception as error:
            self.error = explain(error)
        finally:
            self._stop_watching()
        if self.error is CLIENT_LEFT:
            return
        if self.answer is None:
            await self.deliver(Answer.failure(self.error))
        elif isinstance(self.answer, EventStream):
            await self._send({"type": "http.response.body", "body": self.answer.ending(self.error)})

    def watch_client(self) -> None:
        """For after the body has been read. A server does not cancel a handler whose client has gone."""

        async def watch() -> None:
            while (await self.receive())["type"] != "http.disconnect":
                pass
            self.interrupt(CLIENT_LEFT)

        self._watcher = asyncio.create_task(watch())

    def interrupt(self, reason: ApiError) -> None:
        if self._work is not None and self._interruption is None:
            self._interruption = reason
            self._work.cancel()

    async def deliver(self, answer: Answer) -> None:
        send, last = self._send, answer.body
        if isinstance(answer, EventStream):
            async with aclosing(answer.rest) as batches:
                await self._start(answer, {})
                await send({"type": "http.response.body", "body": answer.body, "more_body": True})
                async for batch in batches:
                    body = b"".join(map(answer.encode, batch))
                    await send({"type": "http.response.body", "body": body, "more_body": True})
            last = answer.ending(None)
        else:
            await self._start(answer, {"content-length": str(len(last))})
        self._stop_watching()  # from here on, a disconnect only means that the reply is over
        await send({"type": "http.response.body", "body": last})

    async def _start(self, answer: Answer, headers: dict[str, str]) -> None:
        headers["x-request-id"] = self._request_id
        encoded = [(name.encode(), value.encode()) for name, value in (answer.headers | headers).items()]
        await self._send({"type": "http.response.start", "status": answer.status, "headers": encoded})
        self.answer = answer

    def _stop_watching(self) -> None:
        self._work = None
        if self._watcher is not None:
            self._watcher.cancel()
