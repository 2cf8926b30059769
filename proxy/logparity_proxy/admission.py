"""Bounds how many requests are worked on, and how many wait for that."""

import asyncio

from logparity_contract.errors import ApiError, ErrorCode
from logparity_proxy.policy import Limits


class Slots:
    """A request is `present` from its headers to its end, so that uploads count too. With its body it takes a slot."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._free = asyncio.Semaphore(limits.in_flight)

    def check_room(self, present: int) -> None:
        if present >= self._limits.in_flight + self._limits.queued:
            raise _overloaded("--max-in-flight and --max-queued are reached")

    async def take(self) -> None:
        if not self._free.locked():
            await self._free.acquire()
            return
        try:
            async with asyncio.timeout(self._limits.queue_seconds):
                await self._free.acquire()
        except TimeoutError:
            raise _overloaded("no slot came free within --queue-timeout") from None

    def give_back(self) -> None:
        self._free.release()


def _overloaded(cause: str) -> ApiError:
    return ApiError(503, f"The proxy is overloaded: {cause}.", code=ErrorCode.OVERLOADED)
