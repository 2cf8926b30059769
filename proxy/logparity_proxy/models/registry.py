"""What is known of one run of the upstream: its adapter, its names, their probed models, and the keys it takes."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from logparity_contract.backend import Backend, Caller, Lifetime, Model, ModelInfo
from logparity_contract.errors import ApiError, ErrorCode, quoted

_NAMES_SHOWN = 10
_ADMISSION_SECONDS, _KEYS_REMEMBERED = 30, 1024


@dataclass(frozen=True, slots=True, kw_only=True)
class Source:
    """Where models come from, and who is told of them."""

    connect: Callable[[Caller], Awaitable[Backend]]
    default_model: str | None
    probe_authorization: str | None
    on_probed: Callable[[str, Model], None]
    on_forgotten: Callable[[str], None]  # given the cause


class ModelRegistry:
    def __init__(self, source: Source) -> None:
        self.lifetime = Lifetime()
        self._backend: Backend | None = None
        self._models: dict[str, Model] = {}
        self._source = source
        self._served: list[ModelInfo] = []
        self._admitted: dict[str | None, float] = {}
        self._checks: dict[str | None, asyncio.Task[None]] = {}
        self._probing = asyncio.Lock()

    def backend_for(self, caller: Caller) -> Backend:
        """For a caller who was admitted."""
        caller.check_same_upstream()
        assert self._backend is not None
        return self._backend

    async def admit(self, authorization: str | None) -> None:
        """Raise unless the upstream takes the key. Many answers need no other upstream call."""
        if self._admitted.get(authorization, 0) >= time.monotonic():
            return
        if authorization not in self._checks:  # requests that come together share one check
            check = self._checks[authorization] = asyncio.create_task(self._check_key(authorization))
            check.add_done_callback(lambda done: done.cancelled() or done.exception())  # they may all have left
        await asyncio.shield(self._checks[authorization])

    async def model(self, name: str | None, caller: Caller) -> Model:
        """The model of that name, or the default one. `caller.model` becomes the name that the upstream knows."""
        info = await self.info(name, caller)
        caller.model = info.name
        return self._models.get(info.base) or await self._probe(info, caller)

    async def info(self, name: str | None, caller: Caller) -> ModelInfo:
        name = name or self._source.default_model
        info = self._resolve(name)
        if info is None:  # models and adapters come and go
            if name is not None and self._backend is not None:
                await self._backend.discover(name, caller)
            await self.refresh(caller)
            info = self._resolve(name)
        if info is None:
            names = ", ".join(quoted(info.name) for info in self._served[:_NAMES_SHOWN])
            problem = f"The model {quoted(name or '')} is not served; the upstream has {names}."
            raise ApiError(404, problem, param="model", code=ErrorCode.MODEL_NOT_FOUND)
        return info

    async def refresh(self, caller: Caller) -> list[ModelInfo]:
        if self._backend is None:
            backend = await self._source.connect(self._prober(caller))
            self._backend = self._backend or backend
        served = await self._backend.list_models(caller)
        if not served:
            raise ApiError(503, "The upstream lists no model yet.", code=ErrorCode.NOT_READY)
        listed = {info.name: info.fingerprint for info in served}
        for known in self._served:
            if listed.get(known.name) != known.fingerprint and known.name in self._models:
                del self._models[known.name]
                self._source.on_forgotten("model_changed")
        self._served = served
        return served

    def probed(self, info: ModelInfo) -> Model | None:
        return self._models.get(info.base)

    def forget_models(self) -> None:
        self._models, self._served = {}, []

    async def _check_key(self, authorization: str | None) -> None:
        try:
            caller = Caller(authorization, lifetime=self.lifetime)
            await self.refresh(caller)
            assert self._backend is not None
            await self._backend.check_key(caller)
            if len(self._admitted) >= _KEYS_REMEMBERED:
                self._admitted.clear()
            self._admitted[authorization] = time.monotonic() + _ADMISSION_SECONDS
        finally:
            del self._checks[authorization]

    def _resolve(self, name: str | None) -> ModelInfo | None:
        if self._backend is None or not self._served:
            return None
        return self._served[0] if name is None else self._backend.resolve(name, self._served)

    async def _probe(self, info: ModelInfo, caller: Caller) -> Model:
        assert self._backend is not None
        async with self._probing:
            models = self._models  # what is forgotten meanwhile must stay so
            if info.base not in models:
                base = next((other for other in self._served if other.name == info.base), info)
                model = await self._backend.probe(base, self._prober(caller, base.name))
                self._source.on_probed(base.name, model)
                models[info.base] = model
            return models[info.base]

    def _prober(self, caller: Caller, model: str = "") -> Caller:
        authorization = self._source.probe_authorization or caller.authorization
        return Caller(authorization, model, probing=True, lifetime=self.lifetime)
