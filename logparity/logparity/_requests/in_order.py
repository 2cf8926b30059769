"""Works on several items at once and hands the results on in input order, holding only a window of them."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_WINDOW = 8  # times the concurrency, so that one slow item does not idle the rest


async def in_order(
    items: Iterable[Item], work: Callable[[Item], Awaitable[Result]], concurrency: int
) -> AsyncGenerator[Result, None]:
    slots = asyncio.Semaphore(concurrency)

    async def one(item: Item) -> Result:
        async with slots:
            return await work(item)

    window: deque[asyncio.Task[Result]] = deque()
    try:
        for item in items:
            window.append(asyncio.create_task(one(item)))
            if len(window) >= _WINDOW * concurrency:
                yield await window.popleft()
        while window:
            yield await window.popleft()
    finally:
        for task in window:
            task.cancel()
        await asyncio.gather(*window, return_exceptions=True)
