"""How long a sequence may be before an audit has shown its values to be wrong, and the retests that lift that."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable
from contextlib import suppress

from logparity_contract.errors import ApiError
from logparity_proxy.models.verifier import Spawn

Retest = Callable[[], Awaitable[int | None]]  # gives the sound length, or None if every length is

_INTERVALS_BETWEEN_RETESTS = 5
_log = logging.getLogger("logparity")


class Soundness:
    def __init__(self, interval: float, spawn: Spawn) -> None:
        self.length = math.inf
        self._pause, self._spawn = _INTERVALS_BETWEEN_RETESTS * interval, spawn
        self._retesting: asyncio.Task[None] | None = None
        self._in_use = asyncio.Event()

    def note_use(self) -> None:
        """An idle model is never retested."""
        self._in_use.set()

    def withhold(self, length: int, retest: Retest) -> None:
        if length >= self.length:
            return
        _log.error("The upstream contradicts itself past %d tokens. Values there are refused.", length)
        self.length = length
        if self._retesting is not None:
            self._retesting.cancel()
        self._retesting = self._spawn(self._until_sound(retest))

    async def _until_sound(self, retest: Retest) -> None:
        while self.length < math.inf:
            await asyncio.sleep(self._pause)
            self._in_use.clear()
            await self._in_use.wait()
            with suppress(ApiError):
                self.length = math.inf if (found := await retest()) is None else found
        _log.warning("The upstream's values agree with each other again.")
