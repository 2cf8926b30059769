"""Scores a share of the replies again after they were sent, by another path than the one that gave their values."""

import asyncio
import logging
import random
import statistics
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

from logparity_contract.backend import Caller
from logparity_contract.entries import NOISE, Chunk, Entry
from logparity_contract.errors import ApiError
from logparity_contract.memory import Allowance
from logparity_contract.offload import size_of_entries
from logparity_contract.prompt import Prompt
from logparity_proxy.models.canary import next_alternatives
from logparity_proxy.models.source import Cause, Observer, Outcome
from logparity_proxy.models.watch import Watch

_LAST_TOKENS = 8  # they rest on everything before them
_ALTERNATIVES = 5
_AT_ONCE = 4
# A server's noise is learnt from its audits: in float32 it is below 0.001 nats, and with 4 bits near 0.2.
_LEAST_ALARM, _FIRST_ALARM, _ALARM_FACTOR = 0.05, 0.5, 10
_FIRST_AUDITS, _AUDITS_REMEMBERED = 8, 64
_log = logging.getLogger("logparity")


@dataclass(slots=True)
class Sample:
    """What is kept of a reply that is to be audited. It stays empty if that has no raw values."""

    watch: Watch | None = None
    was_scored: bool = False  # as opposed to read from the generating pass
    tokens: list[int] = field(default_factory=list)
    entries: deque[Entry] = field(default_factory=lambda: deque(maxlen=_LAST_TOKENS))  # of the last tokens

    def add(self, chunk: Chunk) -> None:
        if not self.tokens and chunk.prompt_ids:
            self.tokens += chunk.prompt_ids
            self.entries += (chunk.prompt_entries or [])[-_LAST_TOKENS:]
        if self.tokens and chunk.entries and chunk.entries[0].logprob is not None:
            self.extend(chunk.entries)

    def extend(self, entries: Sequence[Entry]) -> None:
        self.tokens += [entry.id for entry in entries]
        self.entries += entries[-_LAST_TOKENS:]


class Auditor:
    def __init__(self, rate: float, memory_if_free: Callable[[int], Allowance | None], observer: Observer) -> None:
        self._rate = rate
        self._memory_if_free = memory_if_free
        self._observer = observer
        self._tasks: set[asyncio.Task[None]] = set()
        self._noise: WeakKeyDictionary[Watch, deque[float]] = WeakKeyDictionary()

    def draw(self) -> Sample | None:
        return Sample() if self._rate and random.random() < self._rate else None

    def start(self, sample: Sample, caller: Caller) -> None:
        """The audit has the request's key, cache and call budget. It never waits for memory or for other audits."""
        if sample.watch is None or not sample.entries or caller.has_inexact_entries:
            return
        cost = 2 * size_of_entries(len(sample.tokens), _ALTERNATIVES)
        if len(self._tasks) >= _AT_ONCE or (memory := self._memory_if_free(cost)) is None:
            self._observer.audited(Outcome.UNANSWERED)
            return
        task = asyncio.create_task(self._audit(sample, sample.watch, replace(caller, memory=memory)))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: memory.close())

    async def aclose(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _audit(self, sample: Sample, watch: Watch, caller: Caller) -> None:
        try:
            gaps = await _differences(sample, watch, caller)
            caller.check_same_weights()
        except ApiError:
            gaps = []
        if not gaps or caller.has_inexact_entries:
            self._observer.audited(Outcome.UNANSWERED)
            return
        difference, noise = statistics.fmean(gaps), self._noise.setdefault(watch, deque(maxlen=_AUDITS_REMEMBERED))
        if difference <= _alarm_level(noise):
            noise.append(difference)
            self._observer.audited(Outcome.AGREED, difference)
            return
        fields = {"request_id": caller.request_id, "difference": round(difference, 4)}
        _log.warning("An audit found other values than were sent.", extra={"fields": fields})
        self._observer.audited(Outcome.DIFFERED, difference)
        watch.probe_again(Cause.AUDIT)


async def _differences(sample: Sample, watch: Watch, caller: Caller) -> list[float]:
    model, tokens = watch.cautious, sample.tokens
    if not (sent := [entry for entry in sample.entries if entry.logprob is not None]):  # a prompt's first has none
        return []
    if sample.was_scored or model.profile.scoring is None:
        if not model.profile.logprobs.views:
            return []
        prefix = Prompt.from_ids(tokens[:-1], model.vocabulary)
        return _gaps(sent[-1], dict(await next_alternatives(model, prefix, {"temperature": 0}, caller)))
    sent = sent[-1:] if model.profile.scoring.steps else sent
    count = min(_ALTERNATIVES, model.profile.logprobs.max_alternatives)
    scored = await model.driver.score(tokens, range(len(tokens) - len(sent), len(tokens)), count, caller)
    return [gap for entry, again in zip(sent, scored, strict=True) for gap in _gaps(entry, _values(again))]


def _values(entry: Entry) -> dict[int, float]:
    return dict(entry.top[:_ALTERNATIVES]) | ({} if entry.logprob is None else {entry.id: entry.logprob})


def _gaps(sent: Entry, again: dict[int, float]) -> list[float]:
    return [abs(value - again[token]) for token, value in _values(sent).items() if token in again]


def _alarm_level(noise: Sequence[float]) -> float:
    if len(noise) < _FIRST_AUDITS:
        return _FIRST_ALARM
    return min(NOISE, max(_LEAST_ALARM, _ALARM_FACTOR * statistics.median(noise)))
