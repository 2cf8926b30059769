"""Keeps asking whether the server is still the one that was probed, for as long as requests come."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

Spawn = Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]]

_LONGEST_WAIT, _LONGEST_CHECK = 15, 30  # seconds
_SOONER_AFTER_A_FAULT = 4


class Verifier:
    """`check` returns whether it was answered. What it finds is its own business."""

    def __init__(self, check: Callable[[], Awaitable[bool]], seconds: float, spawn: Spawn) -> None:
        self._check, self._seconds, self._spawn = check, seconds, spawn
        self._task: asyncio.Task[None] | None = None
        self._begun_at = self._answered_at = time.monotonic()
        self._trusted_until = self._begun_at + 2 * seconds
        self._unverified_at = -math.inf
        self._is_renewing = False

    @property
    def is_in_doubt(self) -> bool:
        return bool(self._seconds) and self._answered_at < self._unverified_at

    async def when_due(self) -> None:
        """A request waits only after a pause in the traffic, or after a fault."""
        now = time.monotonic()
        if not self._seconds or (now < self._answered_at + self._seconds and now < self._trusted_until):
            return
        if self._task is None or self._task.done():
            self._start(is_renewing=now < self._trusted_until)  # on a busy server it queues like any request
        if not self._is_renewing:
            await self.now(since=self._unverified_at)

    async def now(self, *, since: float) -> None:
        """Returns after a check that began after that time."""
        if not self._seconds:
            return
        deadline = time.monotonic() + _LONGEST_WAIT
        while (left := deadline - time.monotonic()) > 0:
            if self._task is None or (self._task.done() and self._begun_at <= since):
                self._start(is_renewing=time.monotonic() < self._trusted_until)
            assert self._task is not None
            is_late_enough = self._begun_at > since
            await asyncio.wait([task := self._task], timeout=left)
            if is_late_enough or task.cancelled():
                return

    def unverify(self, *, is_certain: bool = False) -> None:
        """After something that a change would explain. A gateway that fails all the time must not cost a check each."""
        now = time.monotonic()
        if is_certain or now > self._begun_at + self._seconds / _SOONER_AFTER_A_FAULT:
            self._unverified_at, self._trusted_until, self._is_renewing = now, -math.inf, False

    def _start(self, *, is_renewing: bool) -> None:
        self._begun_at, self._is_renewing = time.monotonic(), is_renewing
        self._task = self._spawn(self._run())

    async def _run(self) -> None:
        try:
            is_answered = await asyncio.wait_for(self._check(), _LONGEST_CHECK)
        except TimeoutError:
            return
        if is_answered and self._begun_at > self._unverified_at:
            self._answered_at = time.monotonic()
            self._trusted_until = self._answered_at + 2 * self._seconds
