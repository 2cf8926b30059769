"""Scores some replies again after they were sent, by another path than the one that gave their values."""

import asyncio
import logging
import random
import statistics
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from weakref import WeakKeyDictionary

from logparity_contract.caller import Caller
from logparity_contract.entries import NOISE, Chunk, Entry
from logparity_contract.errors import ApiError
from logparity_contract.memory import Allowance
from logparity_contract.offload import size_of_entries
from logparity_proxy.models import measuring
from logparity_proxy.models.source import Cause, Observer, Outcome
from logparity_proxy.models.watch import Watch

_AT_ONCE = 4
# Unless a rate is set: the share of the server's busy time that audits may take, and of the replies at most.
_TIME_SHARE, _REPLY_SHARE = 0.01, 0.05
_MOST_SAVED_SECONDS = 1
# A server's noise is learnt from its audits: in float32 it is below 0.001 nats, and with 4 bits near 0.2.
_LEAST_ALARM, _FIRST_ALARM, _OVER_MEDIAN, _OVER_LARGEST = 0.05, 0.5, 10, 2
_BEYOND_ANY_NOISE = 0.25  # a server that has been exact while idle can come near it under load
_FIRST_AUDITS, _AUDITS_REMEMBERED = 8, 64
_log = logging.getLogger("logparity")


@dataclass(slots=True)
class Sample:
    """What is kept of a reply that is to be audited. It stays empty if that has no raw values."""

    watch: Watch | None = None
    was_scored: bool = False  # as opposed to read from the generating pass
    tokens: list[int] = field(default_factory=list)
    entries: deque[Entry] = field(default_factory=lambda: deque(maxlen=measuring.LAST_TOKENS))  # of the last tokens

    def add(self, chunk: Chunk) -> None:
        if not self.tokens and chunk.prompt_ids:
            self.tokens += chunk.prompt_ids
            self.entries += (chunk.prompt_entries or [])[-measuring.LAST_TOKENS :]
        if self.tokens and chunk.entries and chunk.entries[0].logprob is not None:
            self.extend(chunk.entries)

    def extend(self, entries: Sequence[Entry]) -> None:
        self.tokens += [entry.id for entry in entries]
        self.entries += entries[-measuring.LAST_TOKENS :]


class Auditor:
    """Without a `rate`, audits are paid from the time that requests have taken. `workers` processes share a server."""

    def __init__(
        self, rate: float | None, workers: int, memory_if_free: Callable[[int], Allowance | None], observer: Observer
    ) -> None:
        self._rate, self._time_share = rate, _TIME_SHARE / workers
        self._memory_if_free = memory_if_free
        self._observer = observer
        self._tasks: set[asyncio.Task[None]] = set()
        self._noise: WeakKeyDictionary[Watch, deque[float]] = WeakKeyDictionary()
        self._saved_seconds = self._counted_until = 0.0

    def draw(self) -> Sample | None:
        rate = self._rate if self._rate is not None else _REPLY_SHARE * self._can_pay
        return Sample() if rate and random.random() < rate else None

    def count_time(self, since: float) -> None:
        """For a request that has ended. Time in which several ran counts once."""
        now = time.monotonic()
        earned = self._time_share * (now - max(since, self._counted_until))
        self._saved_seconds, self._counted_until = min(_MOST_SAVED_SECONDS, self._saved_seconds + earned), now

    @property
    def _can_pay(self) -> bool:
        return self._rate is not None or (self._saved_seconds >= 0 and not self._tasks)

    def start(self, sample: Sample, caller: Caller) -> None:
        """The audit has the request's key, cache and call budget. It never waits for memory or for other audits."""
        if sample.watch is None or not sample.entries or caller.has_inexact_entries or not self._can_pay:
            return
        cost = 2 * size_of_entries(len(sample.tokens), measuring.ALTERNATIVES)
        if len(self._tasks) >= _AT_ONCE or (memory := self._memory_if_free(cost)) is None:
            self._observer.audited(Outcome.UNANSWERED)
            return
        # With calls to spare it would score on the cache that generating has filled, and so miss a fault there.
        task = asyncio.create_task(self._audit(sample, sample.watch, replace(caller, memory=memory, spare_calls=0)))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: memory.close())

    async def aclose(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _audit(self, sample: Sample, watch: Watch, caller: Caller) -> None:
        started = time.monotonic()
        try:
            gaps = await measuring.against_sent(watch, sample.tokens, sample.entries, sample.was_scored, caller)
            caller.check_same_weights()
            if gaps and not caller.has_inexact_entries:
                await self._judge(statistics.fmean(gaps), sample.tokens, watch, caller)
            else:
                self._observer.audited(Outcome.UNANSWERED)
        except ApiError:
            self._observer.audited(Outcome.UNANSWERED)
        finally:
            self._saved_seconds -= time.monotonic() - started

    async def _judge(self, difference: float, tokens: Sequence[int], watch: Watch, caller: Caller) -> None:
        noise = self._noise.setdefault(watch, deque(maxlen=_AUDITS_REMEMBERED))
        level, sound = _alarm_level(noise), None
        if difference > level:  # as chance or new weights can make it, so both paths are measured anew
            level = max(level, _BEYOND_ANY_NOISE) if difference > _BEYOND_ANY_NOISE else level
            sound = await measuring.sound_length(watch, tokens, level, caller)
        if sound is None and difference <= max(level, _FIRST_ALARM):
            noise.append(difference)
            self._observer.audited(Outcome.AGREED, difference)
            return
        fields = {"request_id": caller.request_id, "difference": round(difference, 4), "confirmed": sound is not None}
        _log.warning("An audit found other values than were sent.", extra={"fields": fields})
        if sound is not None and level >= _BEYOND_ANY_NOISE:
            later = Caller(caller.authorization, caller.model, caller.identity)
            if not watch.is_closed:
                watch.soundness.withhold(sound, partial(measuring.sound_length, watch, tokens, level, later))
        if sound is not None:
            watch.probe_again(Cause.AUDIT)
        self._observer.audited(Outcome.DIFFERED, difference)


def _alarm_level(noise: Sequence[float]) -> float:
    if len(noise) < _FIRST_AUDITS:
        return _FIRST_ALARM
    return min(NOISE, max(_LEAST_ALARM, _OVER_MEDIAN * statistics.median(noise), _OVER_LARGEST * max(noise)))
