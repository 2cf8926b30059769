"""Bounds how many requests are worked on, and how many wait for that."""

import asyncio

from logparity_contract.errors import ApiError, ErrorCode
from logparity_proxy.config import Limits
from logparity_proxy.web.cancellation import Cancellation
from logparity_proxy.web.metrics import Metrics


class Admission:
    """A request is present from its headers to its end, so that uploads count too. With its body it takes a slot."""

    def __init__(self, limits: Limits, metrics: Metrics) -> None:
        self._limits = limits
        self._metrics = metrics
        self._slots = asyncio.Semaphore(limits.in_flight)
        self._holds_slot: dict[Cancellation, bool] = {}  # for each request that is present

    def enter(self, request: Cancellation) -> None:
        if len(self._holds_slot) >= self._limits.in_flight + self._limits.queued:
            raise _overloaded("--max-in-flight and --max-queued are reached")
        self._holds_slot[request] = False
        self._metrics.queued.inc()

    async def take_slot(self, request: Cancellation) -> None:
        if self._slots.locked():
            await self._wait_for_slot()
        else:  # the usual case, which needs no timer
            await self._slots.acquire()
        self._holds_slot[request] = True
        self._metrics.queued.dec()
        self._metrics.in_flight.inc()

    def leave(self, request: Cancellation) -> None:
        if self._holds_slot.pop(request):
            self._slots.release()
            self._metrics.in_flight.dec()
        else:
            self._metrics.queued.dec()

    def cancel_all(self) -> None:
        for request in self._holds_slot:
            request.cancel(ApiError(503, "The proxy is shutting down. Send it again.", code=ErrorCode.SHUTTING_DOWN))

    async def _wait_for_slot(self) -> None:
        try:
            async with asyncio.timeout(self._limits.queue_seconds):
                await self._slots.acquire()
        except TimeoutError:
            raise _overloaded("no slot came free within --queue-timeout") from None


def _overloaded(cause: str) -> ApiError:
    return ApiError(503, f"The proxy is overloaded: {cause}.", code=ErrorCode.OVERLOADED)
