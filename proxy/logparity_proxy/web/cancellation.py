"""Ends the work behind a request when its client leaves, or when the proxy must stop.

Neither Starlette nor the server cancels a handler whose client has gone, and the upstream would go on generating.
"""

import asyncio
from collections.abc import Awaitable
from types import TracebackType
from typing import Self

from starlette.types import Message, Receive, Send

from logparity_contract.errors import ApiError, ErrorCode

CLIENT_LEFT_STATUS = 499  # nginx's; it is counted, and never sent


def client_left() -> ApiError:
    return ApiError(CLIENT_LEFT_STATUS, "The client left.", code=ErrorCode.CLIENT_LEFT)


class Cancellation:
    """A block that `cancel` ends from outside. It then raises the reason, as `asyncio.timeout` raises its error."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._task: asyncio.Task[object] | None = None
        self._watcher: asyncio.Task[None] | None = None
        self._reason: ApiError | None = None

    def __enter__(self) -> Self:
        self._task = asyncio.current_task()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        task = self._task
        self._disarm()
        if kind is asyncio.CancelledError and self._reason is not None and task is not None and not task.uncancel():
            raise self._reason from None

    def cancel(self, reason: ApiError) -> None:
        if self._task is not None and self._reason is None:
            self._reason = reason
            self._task.cancel()

    def watch_client(self, receive: Receive) -> None:
        """For after the body has been read."""

        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            self.cancel(client_left())

        self._watcher = asyncio.create_task(watch())

    def send(self, message: Message) -> Awaitable[None]:
        """From the reply's last message on, a disconnect only means that the reply is over."""
        if message["type"] == "http.response.body" and not message.get("more_body"):
            self._disarm()
        return self._send(message)

    def _disarm(self) -> None:
        self._task = None
        if self._watcher is not None:
            self._watcher.cancel()
            self._watcher = None  # it refers back to us, and a cycle would outlive the request
