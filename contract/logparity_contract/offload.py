"""Keeps long computations and crowds of calls from stalling the loop, which also answers the orchestrator's probes."""

import asyncio
import os
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar, TypeVarTuple
from weakref import WeakKeyDictionary

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

# A job's size is that of the JSON that it reads or stands for. These take about 1 ms and 20 ms.
SMALL, LARGE = 2**15, 2**19
_VALUE_BYTES = 80

# Python's threads take turns, so each further one would only lengthen the loop's wait.
_THREADS = 2
_TURNS: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = WeakKeyDictionary()


@cache
def thread_pool(size: int, name: str) -> Executor:
    return ThreadPoolExecutor(size, name)


if hasattr(os, "register_at_fork"):  # a child lacks its parent's threads, and would wait for them for ever
    os.register_at_fork(after_in_child=thread_pool.cache_clear)


def size_of_entries(count: int, alternatives: int | None = None) -> int:
    return count * (1 + (alternatives or 0)) * _VALUE_BYTES


async def offload(size: int, work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    """A small job runs at once, a middling one in a turn of the loop of its own, and a large one in a thread."""
    if size >= LARGE:
        return await in_thread(thread_pool(_THREADS, "logparity"), work, *arguments)
    if size >= SMALL:
        await take_turn()
    return work(*arguments)


async def take_turn() -> None:
    """Lets one task go on in each turn of the loop, so that many middling jobs do not add up to one long stall."""
    async with _TURNS.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
        await asyncio.sleep(0)


async def all_of(work: Iterable[Coroutine[Any, Any, T]], at_once: int) -> list[T]:
    """The results in order. The first failure cancels the rest, and is raised as it is."""
    items = list(work)
    results: dict[int, T] = {}
    unstarted = iter(enumerate(items))

    async def drain() -> None:
        for index, item in unstarted:
            results[index] = await item

    workers = [asyncio.create_task(drain()) for _ in range(min(at_once, len(items)))]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
        await asyncio.gather(*workers, return_exceptions=True)
        for item in items:
            item.close()
    return [results[index] for index in range(len(items))]


async def in_thread(workers: Executor, work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    """A thread cannot be stopped, so a cancelled caller waits for it, and keeps its share of memory until then."""
    job = workers.submit(work, *arguments)
    result = asyncio.wrap_future(job)
    try:
        return await asyncio.shield(result)
    except asyncio.CancelledError:
        if not job.cancel():
            await asyncio.gather(result, return_exceptions=True)
        raise
    finally:
        del job, result  # they hold any error, whose traceback holds this frame and so the arguments
