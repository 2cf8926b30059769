"""Bounds how many requests are worked on, how many wait for that, and the memory that they share."""

import asyncio

from logparity_contract.errors import ApiError, ErrorCode, overloaded
from logparity_contract.memory import MIB
from logparity_proxy.config import Limits
from logparity_proxy.web.cancellation import Cancellation
from logparity_proxy.web.memory import MemoryBudget
from logparity_proxy.web.metrics import Metrics

# What is not the requests': the program, each token of a loaded vocabulary, and the allocator's gaps.
_PROGRAM_BYTES, _VOCABULARY_TOKEN_BYTES, _USABLE_SHARE = 112 * MIB, 1024, 0.75
_LEAST_FOR_REQUESTS = 32 * MIB


class Admission:
    """A request is present from its headers to its end, so that uploads count too. With its body it takes a slot."""

    def __init__(self, limits: Limits, metrics: Metrics) -> None:
        self._limits = limits
        self._metrics = metrics
        self._slots = asyncio.Semaphore(limits.in_flight)
        self._holds_slot: dict[Cancellation, bool] = {}  # for each request that is present
        self._is_report_due = False
        self._vocabulary_sizes: dict[str, int] = {}
        self.most_present = limits.in_flight + limits.queued
        self.memory = MemoryBudget(0, limits.queue_seconds, self._note_change)
        self._size_budget()

    def note_vocabulary(self, model: str, size: int) -> None:
        self._vocabulary_sizes[model] = size
        self._size_budget()

    def _size_budget(self) -> None:
        fixed = _PROGRAM_BYTES + _VOCABULARY_TOKEN_BYTES * sum(self._vocabulary_sizes.values())
        self.memory.capacity = max(_LEAST_FOR_REQUESTS, int(_USABLE_SHARE * (self._limits.memory_bytes - fixed)))
        self._metrics.memory_budget.set(self.memory.capacity)

    def enter(self, request: Cancellation) -> None:
        if len(self._holds_slot) >= self.most_present:
            raise overloaded("--max-in-flight and --max-queued are reached, or the limit on open files")
        self._holds_slot[request] = False
        self._note_change()

    async def take_slot(self, request: Cancellation) -> None:
        if self._slots.locked():
            await self._wait_for_slot()
        else:  # the usual case, which needs no timer
            await self._slots.acquire()
        self._holds_slot[request] = True
        self._note_change()

    def leave(self, request: Cancellation) -> None:
        if self._holds_slot.pop(request):
            self._slots.release()
        self._note_change()

    def cancel_all(self) -> None:
        for request in self._holds_slot:
            request.cancel(ApiError(503, "The proxy is shutting down. Send it again.", code=ErrorCode.SHUTTING_DOWN))

    def _note_change(self) -> None:
        """The gauges are set once in a turn of the loop, which under load serves many requests."""
        if not self._is_report_due:
            self._is_report_due = True
            asyncio.get_running_loop().call_soon(self._report)

    def _report(self) -> None:
        self._is_report_due = False
        in_flight = sum(self._holds_slot.values())
        self._metrics.in_flight.set(in_flight)
        self._metrics.queued.set(len(self._holds_slot) - in_flight)
        self._metrics.memory_reserved.set(self.memory.reserved)

    async def _wait_for_slot(self) -> None:
        try:
            async with asyncio.timeout(self._limits.queue_seconds):
                await self._slots.acquire()
        except TimeoutError:
            raise overloaded("no slot came free within --queue-timeout") from None
