"""A time-out for each of a reply's reads, on one timer. A timer for each read costs a fifteenth of a streamed token."""

import asyncio
from types import TracebackType


class IdleTimeout:
    """Like `asyncio.timeout`, but for one block after another. It must be closed."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._task: asyncio.Task[object] | None = None  # while it is in a block
        self._since = 0.0
        self._has_expired = False

    def __enter__(self) -> None:
        self._task, self._since = asyncio.current_task(self._loop), self._loop.time()
        if self._timer is None:
            self._timer = self._loop.call_later(self._seconds, self._check)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        task, self._task = self._task, None
        if self._has_expired and task is not None:
            self._has_expired = False
            if not task.uncancel() and kind is asyncio.CancelledError:
                raise TimeoutError from error

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _check(self) -> None:
        self._timer = None
        if self._task is None:
            return
        if (left := self._since + self._seconds - self._loop.time()) > 0:
            self._timer = self._loop.call_later(left, self._check)
        else:
            self._has_expired = True
            self._task.cancel()
