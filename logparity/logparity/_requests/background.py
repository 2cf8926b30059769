"""One event loop in a thread of its own, on which every connection lives.

So a call works whether or not its caller has a running loop, as Jupyter has, and from one `asyncio.run` to the next.
"""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError, Future
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

Result = TypeVar("Result")

_UNWINDING_SECONDS = 5
_loops: dict[int, asyncio.AbstractEventLoop] = {}  # by process, since a forked child lacks its parent's thread


@dataclass(slots=True)
class _Blocking:
    """A function that runs in a thread for a task which may be cancelled."""

    is_cancelled: bool = False
    waits_for: Future[Any] | None = None


_blocking: ContextVar[_Blocking | None] = ContextVar("blocking", default=None)


def submit(work: Coroutine[Any, Any, Result]) -> Future[Result]:
    if (loop := _loops.get(os.getpid())) is None:
        loop = _loops.setdefault(os.getpid(), new := asyncio.new_event_loop())
        if loop is new:
            threading.Thread(target=loop.run_forever, name="logparity", daemon=True).start()
        else:
            new.close()
    return asyncio.run_coroutine_threadsafe(work, loop)


def run(work: Coroutine[Any, Any, Result]) -> Result:
    """Blocks. After Ctrl-C it lets the work unwind, since that may still hold the caller's files."""
    has_ended, caller = threading.Event(), _blocking.get() or _Blocking()
    if caller.is_cancelled:
        work.close()
        raise CancelledError

    async def watched() -> Result:
        try:
            return await work
        finally:
            has_ended.set()

    future = submit(watched())
    caller.waits_for = future
    try:
        if caller.is_cancelled:  # meanwhile
            raise CancelledError
        return future.result()
    except BaseException:
        future.cancel()
        has_ended.wait(_UNWINDING_SECONDS)
        raise


async def wait_for(work: Coroutine[Any, Any, Result]) -> Result:
    """From any loop."""
    return await asyncio.wrap_future(submit(work))


async def in_thread(function: Callable[[], Result]) -> Result:
    """For a function that calls `run`. Cancelling this stops it there."""
    blocking = _Blocking()

    def call() -> Result:
        _blocking.set(blocking)
        return function()

    thread = asyncio.ensure_future(asyncio.to_thread(call))
    try:
        return await asyncio.shield(thread)
    except asyncio.CancelledError:
        blocking.is_cancelled = True
        if blocking.waits_for:
            blocking.waits_for.cancel()
        await asyncio.gather(thread, return_exceptions=True)
        raise
