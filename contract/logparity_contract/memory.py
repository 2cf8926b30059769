"""What an adapter knows of a request's memory: it asks before it spends."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

MIB = 2**20


def cost_of_parsing(data: bytes | bytearray) -> int:
    """The most that JSON takes while it is parsed, checked and written again. One emoji makes a string four times as
    wide. Marks inside strings are counted too, which errs on the safe side."""
    return 7 * len(data) + 400 * count_marks(data, b"[{") + 80 * count_marks(data, b",:")


def count_marks(data: bytes | bytearray, marks: bytes) -> int:
    """A slice at a time, so that other threads get their turns."""
    return sum(data.count(mark, start, start + MIB) for start in range(0, len(data), MIB) for mark in marks)


class Allowance:
    """One request's memory. This one has no limit; the proxy gives each request a share of its budget."""

    async def reserve(self, credit: int) -> None:
        """For what is foreseen, so that a request waits or is refused before any work is done for it."""

    async def use(self, amount: int) -> None:
        """Waits until that much is free, or raises."""

    def free(self, amount: int) -> None:
        """Makes it credit again. Any thread may call this."""

    @asynccontextmanager
    async def using(self, amount: int) -> AsyncIterator[None]:
        """For a passing need, which others may have afterwards."""
        yield

    def trim(self) -> None:
        """Gives the credit back."""

    def close(self) -> None:
        """Gives everything back."""
