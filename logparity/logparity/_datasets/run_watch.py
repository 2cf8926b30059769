"""Stops a run once another checkpoint answers, and takes back what that one may have labelled."""

import time

from logparity._datasets.journal import Journal
from logparity._datasets.resuming import Pending
from logparity._datasets.review import Ask
from logparity._datasets.task import RowTask
from logparity._datasets.witnesses import SECONDS_BETWEEN_CHECKS, WATCHED_ROWS, Witness, other_model
from logparity._errors import CommandError


class RunWatch:
    def __init__(self, task: RowTask, journal: Journal, witnesses: list[Witness[Pending]]) -> None:
        self._task, self._journal = task, journal
        self._witnesses = witnesses[:WATCHED_ROWS]
        self._unconfirmed: str | None = None  # the place of the first such row
        self._checked_at = time.monotonic()

    async def note(self, new: Witness[Pending], ask: Ask) -> None:
        self._unconfirmed = self._unconfirmed or new.place
        self._witnesses += [new] if len(self._witnesses) < WATCHED_ROWS else []
        if time.monotonic() > self._checked_at + SECONDS_BETWEEN_CHECKS:
            await self.check(ask)

    async def check(self, ask: Ask) -> None:
        if self._unconfirmed is None:
            return
        if sign := await other_model(self._task, self._witnesses, ask):
            fate = "were taken out" if self._journal.take_back() else "may be another model's"
            raise CommandError(
                f"The model changed during the run: {sign}. The results from {self._unconfirmed} on {fate}."
            )
        self._journal.confirm()
        self._unconfirmed, self._checked_at = None, time.monotonic()
