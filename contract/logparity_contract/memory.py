"""Shares the memory for requests among them. Each asks before it spends, and is admitted, queued or refused."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from logparity_contract.errors import ApiError, ErrorCode, overloaded

MIB = 2**20
_LARGEST_SHARE = 0.9  # of one request, so that small ones still pass


def cost_of_parsing(data: bytes | bytearray) -> int:
    """The most that JSON takes while it is parsed, checked and written again. One emoji makes a string four times as
    wide. Marks inside strings are counted too, which errs on the safe side."""
    return 7 * len(data) + 400 * count_marks(data, b"[{") + 80 * count_marks(data, b",:")


def count_marks(data: bytes | bytearray, marks: bytes) -> int:
    """A slice at a time, so that other threads get their turns."""
    return sum(data.count(mark, start, start + MIB) for start in range(0, len(data), MIB) for mark in marks)


@dataclass(slots=True)
class _Waiter:
    allowance: "Allowance"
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

    def take_if_free(self, allowance: "Allowance", amount: int) -> bool:
        if self.reserved + amount > self.capacity:
            return False
        self._move(allowance, amount)
        return True

    async def take(self, allowance: "Allowance", amount: int) -> None:
        if (needed := allowance.reserved + amount) > (most := _LARGEST_SHARE * self.capacity):
            problem = f"The request needs over {needed // MIB} MiB of memory, and one may have {int(most) // MIB} MiB."
            remedy = "Split it, ask for fewer alternatives, or raise --max-memory."
            raise ApiError(413, f"{problem} {remedy}", code=ErrorCode.MEMORY_LIMIT_EXCEEDED)
        if self.take_if_free(allowance, amount):
            return
        waiter = _Waiter(allowance, amount, asyncio.get_running_loop().create_future())
        self._waiters.append(waiter)
        try:
            self._wake()
            await asyncio.wait([waiter.is_granted], timeout=self._queue_seconds)
        finally:
            self._waiters.remove(waiter)
        if not (waiter.is_granted.done() and waiter.is_granted.result()):
            raise overloaded("other requests hold its memory (--max-memory)")

    def give_back(self, allowance: "Allowance", amount: int) -> None:
        self._move(allowance, -amount)
        self.on_release(amount)
        if self._waiters:
            self._wake()

    def release(self, allowance: "Allowance") -> None:
        for waiter in self._waiters:
            if waiter.allowance is allowance and not waiter.is_granted.done():
                waiter.is_granted.set_result(False)
        self.give_back(allowance, allowance.reserved)

    def _move(self, allowance: "Allowance", amount: int) -> None:
        self.reserved += amount
        allowance.reserved += amount
        self._on_change()

    def _wake(self) -> None:
        waiting = []
        for waiter in (waiter for waiter in self._waiters if not waiter.is_granted.done()):
            if self.take_if_free(waiter.allowance, waiter.amount):
                waiter.is_granted.set_result(True)
            else:
                waiting.append(waiter)
        # If those who wait hold so much that none could ever go on, the latest one that holds much gives way.
        holders = {waiter.allowance: waiter for waiter in waiting}
        held = sum(allowance.reserved for allowance in holders)
        if waiting and held + min(waiter.amount for waiter in waiting) > _LARGEST_SHARE * self.capacity:
            large = [waiter for allowance, waiter in holders.items() if allowance.reserved * len(holders) >= held]
            large[-1].is_granted.set_result(False)


class Allowance:
    """One request's part of a budget. What is reserved and not yet used is its credit. With no budget, all is free."""

    def __init__(self, budget: MemoryBudget | None = None) -> None:
        self.reserved = 0
        self._budget = budget
        self._used = 0
        self._freed: deque[int] = deque(maxlen=0 if budget is None else None)

    async def reserve(self, credit: int) -> None:
        """For what is foreseen, so that a request waits or is refused before any work is done for it."""
        if self._budget is not None and (lacking := self._in_use() + credit - self.reserved) > 0:
            await self._budget.take(self, lacking)

    def reserve_if_free(self, credit: int) -> bool:
        return self._budget is None or self._budget.take_if_free(self, credit)

    async def use(self, amount: int) -> None:
        self._used += amount
        if self._used > self.reserved and self._budget is not None:
            # No more than this amount: the rest is what other calls of the same request are waiting for.
            lacking = min(amount, self._in_use() - self.reserved)
            if lacking > 0:
                await self._budget.take(self, lacking)

    def free(self, amount: int) -> None:
        """Makes it credit again. Any thread may call this."""
        self._freed.append(amount)

    @asynccontextmanager
    async def using(self, amount: int) -> AsyncIterator[None]:
        """For a passing need, which others may have afterwards."""
        before = self.reserved
        await self.use(amount)
        try:
            yield
        finally:
            self.free(amount)
            self.trim(before)

    def trim(self, least: int = 0) -> None:
        """Gives the credit back."""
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
