"""Says whether requests can be served: from the first probe on, for as long as the upstream takes connections."""

import asyncio
import logging
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from logparity_contract.caller import Caller
from logparity_contract.errors import ApiError, ErrorCode, NoTokenizer, SetupError, Unsupported
from logparity_proxy.config import without_key
from logparity_proxy.models.registry import ModelRegistry
from logparity_proxy.models.source import Cause, Source

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 2.0
_PROBE_WAIT_SECONDS = 15
# Each tries three connections. A Service may still send some of them to a replica that has ended.
_CALLS_TO_BE_AWAY = 4
_PROBING = "The upstream is being probed."
_log = logging.getLogger("logparity")


class Readiness:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._registry = ModelRegistry(source, self._until_ready)
        self._waiting_for: str | None = _PROBING
        self._attempted = asyncio.Event()
        self._opened = asyncio.Event()  # set before that, if some requests can be relayed without a probe
        self._is_stale = False
        self._recovery: asyncio.Task[None] | None = None

    async def start(self, *, keep_trying: bool = False, once: bool = False) -> None:
        """Return when the default model is probed, or lacks only its tokenizer.

        A fault in the settings is raised, unless `keep_trying`. With `once` every failure is, a missing tokenizer too,
        for a command that should not wait for a server.
        """
        pause = _FIRST_PAUSE
        while self._waiting_for is not None:
            self._is_stale = False
            try:
                await self._probe_default(needs_tokenizer=once)
                if not self._is_stale:
                    self._waiting_for = None
            except ApiError as error:
                error.message = without_key(error.message, self._source.probe_authorization)
                is_final = once or (isinstance(error, SetupError) and not (keep_trying or self._is_stale))
                if is_final and not (isinstance(error, NoTokenizer) and error.is_on_its_way):
                    raise
                self._wait_for(error.message)
            except Exception:
                if not keep_trying:
                    raise
                _log.exception("Probing failed inside the proxy.")
                self._wait_for("Probing failed inside the proxy; its log has the cause.")
            self._opened.set()
            self._attempted.set()
            if self._waiting_for is not None:
                await asyncio.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)

    async def aclose(self) -> None:
        tasks = [*filter(None, [self._recovery]), *self._registry.close()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def restarted(self, *, is_scorer: bool = False) -> None:
        """For a connection that only the end of a process would have closed."""
        if self._waiting_for is not None:  # the probe under way would describe two servers
            self._is_stale = True
            self._start_over()
            return
        _log.warning("Probing the upstream again (%s).", Cause.RESTART)
        self._source.observer.reprobed(Cause.RESTART)
        self._registry.restarted(is_scorer=is_scorer)
        self._recover(self._unless_present(None))

    def suspect(self, error: ApiError, caller: Caller) -> None:
        """For a failure that the profile cannot explain."""
        if error.code == ErrorCode.UPSTREAM_UNREACHABLE:
            self._recover(self._unless_present(Cause.UPSTREAM_UNREACHABLE))
            return
        if (watch := self._registry.probed(caller.model, caller)) is None:
            return
        watch.unverify_signature()
        if error.code == ErrorCode.UPSTREAM_DRIFT:
            watch.probe_again(Cause.UPSTREAM_DRIFT)
        elif error.is_transient:  # a gateway's error, which may be all that shows of a restart behind it
            watch.probe_again(Cause.UPSTREAM_ERROR)
        else:
            watch.check(Cause.UPSTREAM_ERROR)

    async def admit(self, caller: Caller) -> ModelRegistry:
        """The models for one request. Raises unless the upstream is there and takes the caller's key."""
        if self._waiting_for is not None:
            await _at_most_for_a_probe(self._opened)
            if self._registry.relay is None:
                self.require_ready()
        registry = self._registry
        await registry.admit(caller.authorization)
        return registry

    def require_alive(self) -> None:
        if fault := self._registry.fault:
            raise ApiError(503, fault)

    def require_ready(self) -> None:
        if self._waiting_for is not None:
            raise ApiError(503, f"Not ready yet. {self._waiting_for}", code=ErrorCode.NOT_READY)

    async def _until_ready(self) -> None:
        await _at_most_for_a_probe(self._attempted)
        self.require_ready()

    def _recover(self, work: Coroutine[Any, Any, None]) -> None:
        if self._waiting_for is None and (self._recovery is None or self._recovery.done()):
            self._recovery = asyncio.create_task(work)
        else:
            work.close()

    async def _unless_present(self, cause: Cause | None) -> None:
        """Any answer shows that the upstream is there, an error too."""
        for _ in range(_CALLS_TO_BE_AWAY):
            try:
                await self._registry.refresh(Caller(self._source.probe_authorization))
            except ApiError as error:
                if error.code == ErrorCode.UPSTREAM_UNREACHABLE:
                    continue
            return
        _log.warning("The upstream has gone away.")
        if cause is not None:
            self._source.observer.reprobed(cause)
        self._waiting_for = _PROBING
        self._opened.clear()
        self._attempted.clear()
        self._start_over()
        await self.start(keep_trying=True)

    def _start_over(self) -> None:
        self._registry.close()
        self._registry = ModelRegistry(self._source, self._until_ready)

    def _wait_for(self, problem: str) -> None:
        if problem != self._waiting_for:
            _log.info("Waiting for the upstream: %r", problem)
        self._waiting_for = problem

    async def _probe_default(self, *, needs_tokenizer: bool) -> None:
        registry, authorization = self._registry, self._source.probe_authorization
        caller = Caller(authorization, probing=True)
        try:
            await registry.refresh(caller)
            if registry.relay is not None:
                self._opened.set()
            await registry.watch(None, caller, is_first=True)
        except Unsupported as error:  # such as an embedding model, first among several
            _log.warning("The default model cannot be probed: %r", error.message)
        except NoTokenizer:  # the registry has logged it, and tries again
            if needs_tokenizer:
                raise
        except ApiError as error:
            if error.code == ErrorCode.MODEL_NOT_FOUND:
                raise SetupError(error.message, "Check --model", setting="model") from error
            if not error.denied:
                raise
            if authorization:
                problem = "The upstream refused the key."
                raise SetupError(problem, "Check --upstream-api-key", setting="upstream_api_key") from error
            _log.info("The upstream wants a key, so the first request that has one will probe it.")


async def _at_most_for_a_probe(event: asyncio.Event) -> None:
    if not event.is_set():
        with suppress(TimeoutError):
            await asyncio.wait_for(event.wait(), _PROBE_WAIT_SECONDS)
