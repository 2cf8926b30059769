"""How many requests may be in flight: halved when the server says that it is busy, and raised again one by one."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

PATIENCE = 600  # seconds for which a busy server may serve nothing
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 30.0  # seconds, where the server names none
_NOTICE = "The server is busy, so requests wait, and fewer are sent at once."


class Pacer:
    def __init__(self, most: int, say: Callable[[str], None] | None = None) -> None:
        self._most, self._say = most, say
        self._limit = float(most)
        self._in_flight = 0
        self._freed = asyncio.Event()
        self._cuts = 0
        self._pause = _FIRST_PAUSE
        self._resume_at = 0.0
        self._refused_since: float | None = None

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[int]:
        """Yields what `slow_down` takes."""
        while (wait := self._resume_at - time.monotonic()) > 0 or self._in_flight >= int(self._limit):
            self._freed.clear()
            await (asyncio.sleep(wait) if wait > 0 else self._freed.wait())
        self._in_flight += 1
        try:
            yield self._cuts
        finally:
            self._in_flight -= 1
            self._freed.set()

    def speed_up(self) -> None:
        self._limit = min(self._most, self._limit + 1 / self._limit)
        self._pause, self._refused_since = _FIRST_PAUSE, None

    def slow_down(self, cuts_before: int, retry_after: float | None) -> bool:
        """Returns whether the wait is within our patience."""
        now, pause = time.monotonic(), retry_after or 0.0
        if self._say and not self._cuts:
            self._say(_NOTICE)
        if cuts_before == self._cuts:  # requests that were refused together count once
            pause = retry_after or self._pause
            self._cuts += 1
            self._limit = max(1.0, self._limit / 2)
            self._pause = min(_LONGEST_PAUSE, 2 * self._pause)
        self._refused_since = self._refused_since or now
        if now + pause - self._refused_since > PATIENCE:
            return False
        self._resume_at = max(self._resume_at, now + pause)
        return True
