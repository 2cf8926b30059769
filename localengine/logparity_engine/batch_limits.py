"""Does a step's work in smaller parts when memory runs out."""

import logging
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from logparity_contract.errors import ApiError

Item = TypeVar("Item")

# After this many parts in a row have fitted, twice their size is tried.
_PATIENCE = 100
_log = logging.getLogger("logparity.engine")


def is_out_of_memory(error: Exception) -> bool:
    """On a CPU, torch has no class for it."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)


def no_memory() -> ApiError:
    return ApiError(503, "The engine ran out of memory for this request. Lower --cache-tokens to leave it more.")


class BatchLimit:
    def __init__(self, what: str, most: int) -> None:
        self._what = what
        self._most = self._size = most
        self._fitted = 0

    def run(self, items: Sequence[Item], work: Callable[[Sequence[Item]], None]) -> Item | None:
        """Stops at an item that does not fit even alone, and returns it. Work that fails must leave no trace."""
        done = 0
        while part := items[done : done + self._size]:
            try:
                work(part)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                if len(part) == 1:
                    return part[0]
                self._size, self._fitted = len(part) // 2, 0
                _log.warning("Out of memory in %s of %d tokens; going on with %d.", self._what, len(part), self._size)
                continue
            done += len(part)
            self._fitted += 1
            if self._fitted == _PATIENCE:
                self._size, self._fitted = min(2 * self._size, self._most), 0
        return None
