"""Shares the memory for requests among them. Each asks before it spends, and is admitted, queued or refused."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from logparity_contract.errors import ApiError, ErrorCode, overloaded
from logparity_contract.memory import MIB, Allowance

_LARGEST_SHARE = 0.9  # of one request, so that small ones still pass


@dataclass(slots=True)
class _Waiter:
    share: "Share"
    amount: int
    is_granted: asyncio.Future[bool]


class MemoryBudget:
    """`capacity` may be changed at any time. `on_change` is called whenever `reserved` changes."""

    def __init__(self, capacity: int, queue_seconds: float, on_change: Callable[[], None]) -> None:
        self.capacity = capacity
        self.on_release: Callable[[int], None] = lambda amount: None
        self._queue_seconds = queue_seconds
        self._on_change = on_change
        self.reserved = 0
        self._waiters: list[_Waiter] = []

    def share_if_free(self, credit: int) -> "Share | None":
        share = Share(self)
        return share if self.take_if_free(share, credit) else None

    def take_if_free(self, share: "Share", amount: int) -> bool:
        if self.reserved + amount > self.capacity:
            return False
        self._move(share, amount)
        return True

    async def take(self, share: "Share", amount: int) -> None:
        if (needed := share.reserved + amount) > (most := _LARGEST_SHARE * self.capacity):
            problem = f"The request needs over {needed // MIB} MiB of memory, and one may have {int(most) // MIB} MiB."
            remedy = "Split it, ask for fewer alternatives, or raise --max-memory."
            raise ApiError(413, f"{problem} {remedy}", code=ErrorCode.MEMORY_LIMIT_EXCEEDED)
        if self.take_if_free(share, amount):
            return
        waiter = _Waiter(share, amount, asyncio.get_running_loop().create_future())
        self._waiters.append(waiter)
        try:
            self._wake()
            await asyncio.wait([waiter.is_granted], timeout=self._queue_seconds)
        finally:
            self._waiters.remove(waiter)
        if not (waiter.is_granted.done() and waiter.is_granted.result()):
            raise overloaded("other requests hold its memory (--max-memory)")

    def give_back(self, share: "Share", amount: int) -> None:
        self._move(share, -amount)
        self.on_release(amount)
        if self._waiters:
            self._wake()

    def release(self, share: "Share") -> None:
        for waiter in self._waiters:
            if waiter.share is share and not waiter.is_granted.done():
                waiter.is_granted.set_result(False)
        self.give_back(share, share.reserved)

    def _move(self, share: "Share", amount: int) -> None:
        self.reserved += amount
        share.reserved += amount
        self._on_change()

    def _wake(self) -> None:
        waiting = []
        for waiter in (waiter for waiter in self._waiters if not waiter.is_granted.done()):
            if self.take_if_free(waiter.share, waiter.amount):
                waiter.is_granted.set_result(True)
            else:
                waiting.append(waiter)
        # If those who wait hold so much that none could ever go on, the latest one that holds much gives way.
        holders = {waiter.share: waiter for waiter in waiting}
        held = sum(share.reserved for share in holders)
        if waiting and held + min(waiter.amount for waiter in waiting) > _LARGEST_SHARE * self.capacity:
            large = [waiter for share, waiter in holders.items() if share.reserved * len(holders) >= held]
            large[-1].is_granted.set_result(False)


class Share(Allowance):
    """One request's part of a budget. What is reserved and not yet used is its credit."""

    def __init__(self, budget: MemoryBudget) -> None:
        self.reserved = 0
        self._budget: MemoryBudget | None = budget
        self._used = 0
        self._freed: deque[int] = deque()

    async def reserve(self, credit: int) -> None:
        if self._budget is not None and (lacking := self._in_use() + credit - self.reserved) > 0:
            await self._budget.take(self, lacking)

    async def use(self, amount: int) -> None:
        self._used += amount
        if self._used > self.reserved and self._budget is not None:
            # No more than this amount: the rest is what other calls of the same request are waiting for.
            lacking = min(amount, self._in_use() - self.reserved)
            if lacking > 0:
                await self._budget.take(self, lacking)

    def free(self, amount: int) -> None:
        self._freed.append(amount)

    @asynccontextmanager
    async def using(self, amount: int) -> AsyncIterator[None]:
        before = self.reserved
        await self.use(amount)
        try:
            yield
        finally:
            self.free(amount)
            self.trim(before)

    def trim(self, least: int = 0) -> None:
        if self._budget is not None and (spare := self.reserved - max(least, self._in_use())) > 0:
            self._budget.give_back(self, spare)

    def close(self) -> None:
        if self._budget is not None:
            self._budget.release(self)
            self._budget = None

    def _in_use(self) -> int:
        while self._freed:
            self._used -= self._freed.pop()
        return self._used
