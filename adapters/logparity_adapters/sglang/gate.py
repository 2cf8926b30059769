"""Lets a call run with nothing else in flight, for releases that mix up the scores of a batch."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class Gate:
    def __init__(self) -> None:
        self.enforced = False
        self._turnstile = asyncio.Lock()  # first come, first served, so that neither kind of call starves
        self._sharing = 0
        self._empty = asyncio.Event()
        self._empty.set()

    @asynccontextmanager
    async def shared(self) -> AsyncIterator[None]:
        async with self._turnstile:
            self._sharing += 1
            self._empty.clear()
        try:
            yield
        finally:
            self._sharing -= 1
            if not self._sharing:
                self._empty.set()

    @asynccontextmanager
    async def alone(self) -> AsyncIterator[None]:
        if not self.enforced:
            yield
            return
        async with self._turnstile:
            await self._empty.wait()
            yield
