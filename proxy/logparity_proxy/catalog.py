"""The served models: waits for the upstream, and probes it again when it restarts or acts unlike its profile."""

import asyncio
import logging
import time
from contextlib import suppress

from logparity_contract.backend import Backend, Caller, Model, ModelInfo
from logparity_contract.errors import ApiError, ErrorCode, SetupError, Unsupported
from logparity_proxy.directory import Directory, Source

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 2.0
_PROBE_WAIT_SECONDS = 15
# One kind of request that always looks suspicious must not keep every other waiting for probes.
_SECONDS_BETWEEN_DOUBTS = 10
_PROBING = "The upstream is being probed."
_log = logging.getLogger("logparity")


class Catalog:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._directory = Directory(source)
        self._waiting_for: str | None = _PROBING
        self._attempted = asyncio.Event()
        self._is_stale = False
        self._next_doubt = 0.0
        self._recovery: asyncio.Task[None] | None = None

    def backend(self, caller: Caller) -> Backend:
        """For an admitted caller."""
        caller.check_same_upstream()
        assert self._directory.backend is not None
        return self._directory.backend

    async def start(self, *, patient: bool = False) -> None:
        """Return once the default model is probed. A fault in the settings is raised, unless `patient`."""
        pause = _FIRST_PAUSE
        while self._waiting_for is not None:
            self._is_stale = False
            try:
                await self._probe_default()
                if not self._is_stale:
                    self._waiting_for = None
            except ApiError as error:
                if isinstance(error, SetupError) and not (patient or self._is_stale):
                    raise
                self._wait_for(error.message)
            except Exception:
                if not patient:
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
        self._directory.lifetime.is_over = True
        self._directory = Directory(self._source)
        self._recover("restart")

    def doubt(self, cause: str) -> None:
        if self._waiting_for is None and time.monotonic() >= self._next_doubt:
            self._next_doubt = time.monotonic() + _SECONDS_BETWEEN_DOUBTS
            self._directory.forget_models()
            self._recover(cause)

    async def admit(self, caller: Caller) -> None:
        """Comes before any other use. Raises unless the upstream is ready and takes the caller's key."""
        if not self._attempted.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._attempted.wait(), _PROBE_WAIT_SECONDS)
        self.require_ready()
        caller.lifetime = self._directory.lifetime
        await self._directory.admit(caller.authorization)

    def require_ready(self) -> None:
        if self._waiting_for is not None:
            raise ApiError(503, f"Not ready yet. {self._waiting_for}", code=ErrorCode.NOT_READY)

    async def model(self, name: str | None, caller: Caller) -> Model:
        """The model of that name, or the default one. `caller.model` becomes the name that the upstream knows."""
        return await self._directory.model(name, caller)

    async def info(self, name: str, caller: Caller) -> ModelInfo:
        return await self._directory.info(name, caller)

    async def list_models(self, caller: Caller) -> list[ModelInfo]:
        return await self._directory.refresh(caller)

    def probed(self, info: ModelInfo) -> Model | None:
        return self._directory.models.get(info.base)

    def _recover(self, cause: str) -> None:
        self._is_stale = True
        if self._waiting_for is None:  # otherwise `start` is still at it
            _log.warning("Probing the upstream again (%s).", cause)
            self._source.on_forgotten(cause)
            self._waiting_for = _PROBING
            self._attempted.clear()
            self._recovery = asyncio.create_task(self.start(patient=True))

    def _wait_for(self, problem: str) -> None:
        if problem != self._waiting_for:
            _log.info("Waiting for the upstream: %r", problem)
        self._waiting_for = problem

    async def _probe_default(self) -> None:
        directory, authorization = self._directory, self._source.probe_authorization
        try:
            await directory.model(None, Caller(authorization, lifetime=directory.lifetime))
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
