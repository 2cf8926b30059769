"""Keeps one model's profile true while it is in use, and never stops traffic to do so.

The profile is trusted for a few seconds after each canary that agrees with it. Otherwise it is unverified, and requests
get the `cautious` model, whose plans pay for safety. Probes run in the background, once all replicas agree.
"""

import asyncio
import logging
import math
import random
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from logparity_contract.backend import TOKENIZER, Model
from logparity_contract.caller import Caller, Lifetime
from logparity_contract.entries import Alternatives, Json
from logparity_contract.errors import ApiError, SetupError, upstream_restarted
from logparity_contract.sampling import SamplingSetting, View
from logparity_proxy.config import without_key
from logparity_proxy.models.canary import Agreement, Canary, Reading
from logparity_proxy.models.soundness import Soundness
from logparity_proxy.models.source import Cause, Outcome, Source
from logparity_proxy.models.verifier import Verifier

_CHECKED_TEXTS = 8  # after each signature
_FIRST_READINGS = 3
_READINGS_WHILE_SPLIT = 4  # in each interval
_BUSY_REQUESTS, _BUSY_SPEEDUP = 5, 4  # after so many requests, a canary is due so many times sooner
_CHECK_SECONDS = 30
# From the start of one probe to the next. One kind of request that always looks suspicious must cost little.
_SECONDS_BETWEEN_PROBES, _SECONDS_BETWEEN_URGENT_PROBES, _SECONDS_AFTER_GATEWAY_ERRORS = 10, 1, 60
_log = logging.getLogger("logparity")


@dataclass(frozen=True, slots=True)
class Probed:
    model: Model
    canary: Canary | None
    agreement: Agreement
    signature: Json | None


async def examine(model: Model, source: Source, caller: Caller) -> Probed:
    """A probe's calls may have reached replicas of two kinds, so its profile is held against a few canaries."""
    canary = await Canary.prepare(model, caller) if source.checks.canary_seconds else None
    agreement = Agreement()
    if canary is not None:
        for _ in range(_FIRST_READINGS):
            if reading := await canary.read(caller):
                agreement.note(reading)
        if agreement.last is None:
            canary = None
        elif agreement.changes or not canary.fits_profile(agreement.last):
            agreement.split()
    is_signed = model.signature is not None and source.checks.canary_seconds
    return Probed(model, canary, agreement, await _signature_of(model, caller) if is_signed else None)


async def _signature_of(model: Model, caller: Caller) -> Json:
    try:
        return await model.signature(caller) if model.signature else {}
    except ApiError as error:
        if error.is_inconclusive:
            raise
        return {"answer": error.status}


class Watch:
    model: Model
    cautious: Model
    _is_probe_due: bool

    def __init__(
        self,
        probed: Probed,
        source: Source,
        prober: Caller,
        probe: Callable[[Caller], Awaitable[Probed]],
        relist: Callable[[Caller], Awaitable[object]],
        on_unfit: Callable[[], None],
    ) -> None:
        """`relist` reads the list of models again. It and `on_unfit` may close the watch."""
        self.is_closed = False
        self.lifetime = Lifetime(confirm=self._confirm)
        self._source = source
        self._prober = prober
        self._borrows_key = prober.authorization != source.probe_authorization
        self._probe = probe
        self._relist, self._on_unfit = relist, on_unfit
        aside = partial(self._spawn, is_waited_for=False)
        self._verifier = Verifier(self._verify, source.checks.canary_seconds, aside)
        self.soundness = Soundness(source.checks.canary_seconds or 1, aside)
        self._tasks: set[asyncio.Task[None]] = set()
        self._side_tasks: set[asyncio.Task[None]] = set()  # they restore no trust, so nobody waits for them
        self._checking: asyncio.Task[None] | None = None
        self._probing: asyncio.Task[None] | None = None
        self._news = asyncio.Event()
        self._probed_at = -math.inf
        self._restarts = 0
        self._requests = 0  # since the last canary
        self._adopt(probed)

    @property
    def is_split(self) -> bool:
        return self._agreement.is_split

    def use(self, caller: Caller) -> None:
        """For every request to this model. An idle model is never checked."""
        caller.lifetime, caller.sound_length = self.lifetime, self.soundness.length
        self.soundness.note_use()
        self._borrow_key(caller)
        if self._is_probe_due:
            self._start_probe()

    async def verify_when_due(self, caller: Caller) -> None:
        """It may be closed afterwards."""
        self._borrow_key(caller)
        await self._verifier.when_due()

    async def verify_now(self, caller: Caller) -> None:
        await self._verifier.now(since=time.monotonic())
        caller.check_same_upstream()

    async def verify_if_needed(self, caller: Caller) -> None:
        """At a request's first answer: the server may have come back between a check that failed and that call."""
        if self._verifier.is_in_doubt:
            await self.verify_when_due(caller)
            if self.is_closed:
                raise upstream_restarted()

    async def _confirm(self) -> None:
        """A gateway's error may be all that shows of a restart. A prompt of the old server's must not reach the new."""
        if self._signature is not None and not self.is_closed:
            self._verifier.unverify()
            await self._verifier.when_due()
        if self.is_closed:
            raise upstream_restarted()

    def unverify_signature(self) -> None:
        self._verifier.unverify()

    def weights_from_now(self) -> Callable[[], Awaitable[bool]]:
        """A function that says whether they have changed. Where that cannot be told, it says that they have."""
        canary = self._canary
        greedy = canary.greedy if canary else None

        async def have_changed() -> bool:
            with suppress(ApiError):
                return canary is None or greedy is None or not await canary.has_weights_of(greedy, self._caller())
            return True

        return have_changed

    async def _verify(self) -> bool:
        signed, model = self._signature, self.model
        model.check_next_texts(0)  # or the signature's own texts would be those
        try:
            await self._relist(Caller(self._prober.authorization))
            now = await _signature_of(model, self._caller())
        except ApiError:
            return False
        finally:
            model.check_next_texts(_CHECKED_TEXTS)
        if signed is not None and signed is self._signature and now != signed:
            changed = sorted(name for name in now.keys() | signed.keys() if now.get(name) != signed.get(name))
            _log.warning("The upstream has changed (%s). Requests wait for its probe.", ", ".join(changed))
            self._source.observer.reprobed(Cause.MODEL_CHANGED)
            if TOKENIZER not in changed:  # as in a rolling update; requests under way can still end rightly
                self.lifetime = Lifetime(confirm=self._confirm)
            self._on_unfit()
        return True

    def is_trusted(self) -> bool:
        """For a request that reads values. It starts a canary if one is due."""
        self._requests += 1
        now = time.monotonic()
        is_fresh = now < self._fresh_until or self._is_renewing
        waited = (now - self._checked_at) * (_BUSY_SPEEDUP if self._requests >= _BUSY_REQUESTS else 1)
        is_lasting = self._fresh_until == math.inf
        if not is_lasting and waited >= self._source.checks.canary_seconds:
            self._start_check()
        return is_fresh

    async def wait_for_trust(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not (self.is_trusted() or self.is_split) and self._tasks:  # or nothing could restore it
                    await self._news.wait()

    def check(self, cause: Cause) -> None:
        """For a reply that may or may not show a change."""
        if self._canary is None:
            self.probe_again(cause)
        elif time.monotonic() - self._checked_at >= self._source.checks.canary_seconds:
            self._start_check()

    def probe_again(self, cause: Cause) -> None:
        pause = _SECONDS_AFTER_GATEWAY_ERRORS if cause is Cause.UPSTREAM_ERROR else _SECONDS_BETWEEN_PROBES
        if not self._is_probe_due and time.monotonic() >= self._probed_at + pause:
            _log.warning("Probing the upstream again (%s).", cause)
            self._source.observer.reprobed(cause)
            self._is_probe_due = True
            self._start_probe()

    def restarted(self, *, is_scorer: bool, at_once: bool) -> None:
        """The server may be another now, or only a replica or a gateway's worker has ended."""
        self._restarts += 1
        self._verifier.unverify(is_certain=True)
        self._is_probe_due = True
        self._distrust()
        self._checked_at = -math.inf
        earlier, self.lifetime = self.lifetime, Lifetime(confirm=self._confirm)
        if is_scorer:  # only a probe compares it with the upstream
            self._is_scorer_known = False
            self.cautious = replace(self.model, profile=replace(self.cautious.profile, scoring=None))
        if self._canary is None or is_scorer:
            earlier.is_over = True
        else:
            earlier.settle = self._settler(earlier, self._canary)
        if at_once:
            self._start_check()
            self._start_probe()

    def close(self) -> set[asyncio.Task[None]]:
        """Returns the tasks that it has cancelled."""
        self.lifetime.is_over = self.is_closed = True
        for task in (tasks := self._tasks | self._side_tasks):
            task.cancel()
        return tasks

    def _adopt(self, probed: Probed) -> None:
        self.model, self._canary, self._agreement = probed.model, probed.canary, probed.agreement
        self._signature = probed.signature
        self.cautious = _cautious(probed.model)
        self._is_probe_due, self._is_scorer_known = self.is_split, True
        self._checked_at = time.monotonic()
        self._distrust()
        if not self.is_split:
            self._trust()

    def _trust(self) -> None:
        is_lasting = self._canary is None or self.model.profile.logprobs.depends_on_launch is False
        self._fresh_until = math.inf if is_lasting else time.monotonic() + 2 * self._source.checks.canary_seconds
        self._announce()

    def _distrust(self) -> None:
        if self._checking not in (None, asyncio.current_task()):  # its answer would be about what was before
            assert self._checking is not None
            self._checking.cancel()
            self._checking = None
        self._fresh_until, self._is_renewing = -math.inf, False
        self._announce()

    def _announce(self) -> None:
        self._news.set()
        self._news = asyncio.Event()

    def _spawn(self, work: Coroutine[Any, Any, None], *, is_waited_for: bool = True) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        (self._tasks if is_waited_for else self._side_tasks).add(task)
        task.add_done_callback(self._note_end)
        return task

    def _note_end(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        self._side_tasks.discard(task)
        self._announce()

    def _borrow_key(self, caller: Caller) -> None:
        if self._borrows_key:
            self._prober.authorization = caller.authorization

    def _caller(self) -> Caller:
        return Caller(self._prober.authorization, self._prober.model, probing=True)

    def _start_check(self) -> None:
        if self._canary is not None and (self._checking is None or self._checking.done()):
            # On a busy server the canary queues like any request, and trust lasts until its answer.
            self._is_renewing = time.monotonic() < self._fresh_until
            self._checking = self._spawn(self._check(self._canary))

    async def _check(self, canary: Canary) -> None:
        agreement, readings = self._agreement, 0
        # Where replicas take turns, one canary for each request or two would meet the same one every time.
        fewest = random.choice((1, 2))
        while reading := await self._read(canary):
            readings += 1
            was_settled = not agreement.changes
            agreement.note(reading)
            if not agreement.changes:
                self._source.observer.read_canary(Outcome.AGREED)
                if self._is_scorer_known:
                    self._trust()
                if readings < fewest:
                    continue
                break
            self._source.observer.read_canary(Outcome.DIFFERED)
            self._distrust()
            if was_settled:
                _log.warning(
                    "The upstream's values have changed their meaning. They are measured again until it is probed."
                )
                self._source.observer.reprobed(Cause.CANARY)
                self._is_probe_due = True
            if agreement.is_reached or (agreement.is_split and readings >= _READINGS_WHILE_SPLIT):
                break
        else:
            self._source.observer.read_canary(Outcome.UNANSWERED)
        self._checked_at, self._requests, self._is_renewing = time.monotonic(), 0, False
        if self._is_probe_due:
            self._start_probe()

    async def _read(self, canary: Canary) -> Reading | None:
        with suppress(TimeoutError):
            return await asyncio.wait_for(canary.read(self._caller()), _CHECK_SECONDS)
        return None

    def _settler(self, lifetime: Lifetime, canary: Canary) -> Callable[[], Awaitable[None]]:
        """A request under way makes its further calls only if the same model answers, in the same way (F6)."""
        greedy, reading = canary.greedy, None if self._agreement.changes else self._agreement.last
        judging: list[asyncio.Task[None]] = []

        async def judge() -> None:
            is_same = False
            try:
                is_same = await self._is_unchanged(canary, greedy, reading)
            finally:
                lifetime.is_over, lifetime.settle = not is_same, None

        async def settle() -> None:
            judging[:] = judging or [self._spawn(judge())]
            await asyncio.wait(judging)

        return settle

    async def _is_unchanged(self, canary: Canary, greedy: Alternatives, reading: Reading | None) -> bool:
        try:
            has_weights = await canary.has_weights_of(greedy, self._caller())
        except ApiError:
            return False
        return has_weights and (reading is None or reading is await self._read(canary))

    def _start_probe(self) -> None:
        if self._agreement.is_reached and (self._probing is None or self._probing.done()):
            self._probing = self._spawn(self._probe_in_turn())

    async def _probe_in_turn(self) -> None:
        is_urgent = self._agreement.changes or self._canary is None or not self._is_scorer_known
        pause = _SECONDS_BETWEEN_URGENT_PROBES if is_urgent else _SECONDS_BETWEEN_PROBES
        await asyncio.sleep(max(0, self._probed_at + pause - time.monotonic()))
        self._probed_at = time.monotonic()
        before, caller = (self._agreement.changes, self._restarts), self._caller()
        try:
            probed = await self._probe(caller)
        except ApiError as error:
            _log.warning("The upstream could not be probed again: %r", without_key(error.message, caller.authorization))
            if isinstance(error, SetupError) or error.status == 404:  # it is not the model that the profile describes
                self._on_unfit()
        except Exception:
            _log.exception("Probing failed inside the proxy.")
        else:
            if before == (self._agreement.changes, self._restarts) and self._agreement.is_reached:
                self._adopt(probed)
            return
        self._probed_at = time.monotonic()


def _cautious(model: Model) -> Model:
    logprobs = model.profile.logprobs
    unsure = replace(logprobs, views=(View(unsure=SamplingSetting.ALL),) if logprobs.views else ())
    scoring = model.profile.scoring and replace(model.profile.scoring, tempers=False)
    profile = replace(model.profile, logprobs=unsure, scoring=scoring)
    return replace(model, driver=model.driver.cautious(), profile=profile)
