"""Makes glibc give freed memory back to the system.

It would keep what a tokenizer has freed, and Python's own allocator cannot use that. Two requests that each fit the
budget could then pass the limit, one after the other.
"""

import asyncio
import ctypes
import platform

from logparity_contract.memory import MIB
from logparity_proxy.web.memory import MemoryBudget

# mallopt's parameters. Left alone, the first two rise with every large block that is freed.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8
_SETTINGS = {_TRIM_THRESHOLD: 16 * MIB, _MMAP_THRESHOLD: 2 * MIB, _ARENA_MAX: 1}
_LARGE_RELEASE, _TRIM_AFTER = 8 * MIB, 64 * MIB
_LIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def trim_heap() -> None:
    """In the background."""
    if _LIBC is not None:
        asyncio.get_running_loop().run_in_executor(None, _LIBC.malloc_trim, 0)


def return_freed_memory(budget: MemoryBudget) -> None:
    if _LIBC is None:
        return
    released = 0
    for parameter, value in _SETTINGS.items():
        _LIBC.mallopt(parameter, value)

    def note(amount: int) -> None:
        nonlocal released
        released += amount if amount >= _LARGE_RELEASE else 0
        if released >= _TRIM_AFTER:
            released = 0
            trim_heap()

    budget.on_release = note
