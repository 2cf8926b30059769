"""Waits for the upstream, and probes it again when it restarts or acts unlike its profile."""

import asyncio
import logging
import time
from contextlib import suppress

from logparity_contract.backend import Caller
from logparity_contract.errors import ApiError, ErrorCode, SetupError, Unsupported
from logparity_proxy.models.registry import ModelRegistry, Source

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 2.0
_PROBE_WAIT_SECONDS = 15
# One kind of request that always looks suspicious must not keep every other waiting for probes.
_SECONDS_BETWEEN_REPROBES = 10
_PROBING = "The upstream is being probed."
_log = logging.getLogger("logparity")


class Readiness:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._registry = ModelRegistry(source)
        self._waiting_for: str | None = _PROBING
        self._attempted = asyncio.Event()
        self._is_stale = False
        self._next_reprobe = 0.0
        self._recovery: asyncio.Task[None] | None = None

    async def start(self, *, keep_trying: bool = False) -> None:
        """Return once the default model is probed. A fault in the settings is raised, unless `keep_trying`."""
        pause = _FIRST_PAUSE
        while self._waiting_for is not None:
            self._is_stale = False
            try:
                await self._probe_default()
                if not self._is_stale:
                    self._waiting_for = None
            except ApiError as error:
                if isinstance(error, SetupError) and not (keep_trying or self._is_stale):
                    raise
                self._wait_for(error.message)
            except Exception:
                if not keep_trying:
                    raise
                _log.exception("Probing failed inside the proxy.")
                self._wait_for("Probing failed inside the proxy; its log has the cause.")
            self._attempted.set()
            if self._waiting_for is not None:
                await asyncio.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)

    async def aclose(self) -> None:
        if self._recovery is not None:
            self._recovery.cancel()
            await asyncio.wait([self._recovery])

    def restarted(self) -> None:
        """Requests under way may finish their current call, and make no other."""
        self._registry.lifetime.is_over = True
        self._registry = ModelRegistry(self._source)
        self._recover("restart")

    def reprobe(self, cause: str) -> None:
        """For a reply that the profile cannot explain."""
        if self._waiting_for is None and time.monotonic() >= self._next_reprobe:
            self._next_reprobe = time.monotonic() + _SECONDS_BETWEEN_REPROBES
            self._registry.forget_models()
            self._recover(cause)

    async def admit(self, caller: Caller) -> ModelRegistry:
        """The models for one request. Raises unless the upstream is ready and takes the caller's key."""
        if not self._attempted.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._attempted.wait(), _PROBE_WAIT_SECONDS)
        self.require_ready()
        registry = self._registry
        caller.lifetime = registry.lifetime
        await registry.admit(caller.authorization)
        return registry

    def require_ready(self) -> None:
        if self._waiting_for is not None:
            raise ApiError(503, f"Not ready yet. {self._waiting_for}", code=ErrorCode.NOT_READY)

    def _recover(self, cause: str) -> None:
        self._is_stale = True
        if self._waiting_for is None:  # otherwise `start` is still at it
            _log.warning("Probing the upstream again (%s).", cause)
            self._source.on_forgotten(cause)
            self._waiting_for = _PROBING
            self._attempted.clear()
            self._recovery = asyncio.create_task(self.start(keep_trying=True))

    def _wait_for(self, problem: str) -> None:
        if problem != self._waiting_for:
            _log.info("Waiting for the upstream: %r", problem)
        self._waiting_for = problem

    async def _probe_default(self) -> None:
        registry, authorization = self._registry, self._source.probe_authorization
        try:
            await registry.model(None, Caller(authorization, lifetime=registry.lifetime))
        except Unsupported as error:  # such as an embedding model, first among several
            _log.warning("The default model cannot be probed: %r", error.message)
        except ApiError as error:
            if error.code == ErrorCode.MODEL_NOT_FOUND:
                raise SetupError(f"{error.message} Check --model.") from error
            if not error.denied:
                raise
            if authorization:
                raise SetupError("The upstream refused the key in --upstream-api-key.") from error
            _log.info("The upstream wants a key, so the first request that has one will probe it.")
