"""What is known of the upstream: its adapter, the keys that it takes, each key's models, and their profiles.

A model list belongs to the key that asked for it. Keys share a profile where their lists say the same of a model.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import orjson

from logparity_contract.backend import Backend, Model, ModelInfo, Relay
from logparity_contract.caller import Caller, Lifetime
from logparity_contract.errors import ApiError, ErrorCode, NoTokenizer, quoted
from logparity_proxy.models.retry import Retry
from logparity_proxy.models.source import Cause, Source
from logparity_proxy.models.watch import Probed, Watch, examine

_NAMES_SHOWN = 10
_ADMISSION_SECONDS, _KEYS_REMEMBERED = 30, 1024
_GRACE_SECONDS = 2  # for a good key, while the upstream is too busy to check it again


class _ModelId(NamedTuple):
    name: str
    fingerprint: bytes


@dataclass(slots=True)
class _Tenant:
    served: list[ModelInfo] = field(default_factory=list)
    by_name: dict[str, ModelInfo] = field(default_factory=dict)
    ids: dict[str, _ModelId] = field(default_factory=dict)
    admitted_until: float | None = None

    def id_of(self, info: ModelInfo) -> _ModelId:
        return self.ids.get(info.base) or self.ids[info.name]


class ModelRegistry:
    """`until_ready` returns once requests may start probes, or raises why they may not."""

    def __init__(self, source: Source, until_ready: Callable[[], Awaitable[None]]) -> None:
        self.source = source
        self._until_ready = until_ready
        self._lifetime = Lifetime()
        self._backend: Backend | None = None
        self._tenants: dict[str | None, _Tenant] = {}  # the one whose list is oldest comes first
        self._watches: dict[_ModelId, Watch] = {}
        self._retries: dict[_ModelId, Retry] = {}
        self._shared: dict[Hashable, asyncio.Task[Any]] = {}
        self._probing = asyncio.Lock()
        self._restarts = 0
        self._may_be_other_kind = False  # whether the server may need another adapter by now

    @property
    def relay(self) -> Relay | None:
        return self._backend.relay if self._backend else None

    @property
    def fault(self) -> str | None:
        return self._backend.fault if self._backend else None

    def backend_for(self, caller: Caller) -> Backend:
        """For an admitted caller's one relayed call, which rests on no profile."""
        caller.lifetime = None
        assert self._backend is not None
        return self._backend

    async def admit(self, authorization: str | None) -> None:
        """Raise unless the upstream takes the key. Many answers need no other upstream call."""
        tenant = self._tenants.get(authorization)
        if tenant is None or (tenant.admitted_until or 0) < time.monotonic():
            await self._share(authorization, partial(self._check_key, authorization))

    async def model(self, name: str | None, caller: Caller) -> Model:
        """For what does not rest on the meaning of values, such as the tokenizer."""
        return (await self.watch(name, caller)).model

    async def watch(self, name: str | None, caller: Caller, *, is_first: bool = False) -> Watch:
        """The model of that name, or the default one. `caller.model` becomes the name that the upstream knows."""
        watch = await self._watch_of(name, caller, is_first=is_first)
        await watch.verify_when_due(caller)
        if watch.is_closed:
            watch = await self._watch_of(name, caller, is_first=is_first)
        watch.use(caller)
        return watch

    async def _watch_of(self, name: str | None, caller: Caller, *, is_first: bool) -> Watch:
        tenant, info = await self._find(name, caller)
        model_id = tenant.id_of(info)
        if (watch := self._watches.get(model_id)) is None:
            if retry := self._retries.get(model_id):
                raise retry.refusal(caller.authorization)
            if not is_first:
                await self._until_ready()
            base = next((other for other in tenant.served if other.name == info.base), info)
            probe = partial(self._probe_first, model_id, base, caller.authorization)
            watch = await self._share((model_id, caller.authorization), probe)
        caller.model = info.name
        return watch

    async def info(self, name: str | None, caller: Caller) -> ModelInfo:
        return (await self._find(name, caller))[1]

    def probed(self, name: str | None, caller: Caller) -> Watch | None:
        """Makes no call."""
        info = self.known(name, caller)
        return self._watches.get(self._tenants[caller.authorization].id_of(info)) if info else None

    def lacks_tokenizer(self, name: str, caller: Caller) -> str | None:
        """Why, if the model does. Makes no call."""
        info = self.known(name, caller)
        retry = self._retries.get(self._tenants[caller.authorization].id_of(info)) if info else None
        return retry.problem.message if retry else None

    def known(self, name: str | None, caller: Caller) -> ModelInfo | None:
        """Makes no call."""
        tenant = self._tenants.get(caller.authorization)
        return self._resolve(self._meant_by(name), tenant) if tenant else None

    async def refresh(self, caller: Caller) -> list[ModelInfo]:
        return (await self._list(caller)).served

    def restarted(self, *, is_scorer: bool) -> None:
        """Among several models, each is checked when it is next asked for, since a check may load it."""
        self._restarts += 1
        self._may_be_other_kind = True
        for tenant in self._tenants.values():
            tenant.admitted_until = tenant.admitted_until and -1
        for watch in self._watches.values():
            watch.restarted(is_scorer=is_scorer, at_once=len(self._watches) == 1)

    def close(self) -> list[asyncio.Task[Any]]:
        """Requests under way may finish their current call, and make no other. Returns the tasks that are left."""
        self._lifetime.is_over = True
        watches, self._watches = self._watches.values(), {}
        retries, self._retries = [retry.close() for retry in self._retries.values()], {}
        return [*self._shared.values(), *retries, *(task for watch in watches for task in watch.close())]

    async def _share(self, purpose: Hashable, work: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
        """Requests that come together wait for one task, which goes on if they leave."""
        if purpose not in self._shared:
            task = self._shared[purpose] = asyncio.create_task(work())
            task.add_done_callback(lambda done: self._shared.pop(purpose).cancelled() or done.exception())
        return await asyncio.shield(self._shared[purpose])

    async def _check_key(self, authorization: str | None) -> None:
        known = self._tenants.get(authorization)
        was_admitted = known is not None and known.admitted_until is not None
        caller = Caller(authorization, insists=not was_admitted, lifetime=self._lifetime)
        try:
            tenant = await self._list(caller)
            assert self._backend is not None
            await self._backend.check_key(caller)
            tenant.admitted_until = time.monotonic() + _ADMISSION_SECONDS
        except ApiError as error:
            if error.denied:
                self._tenants.pop(authorization, None)
            if known is None or not (was_admitted and error.is_transient):
                raise
            known.admitted_until = time.monotonic() + _GRACE_SECONDS

    async def _find(self, name: str | None, caller: Caller) -> tuple[_Tenant, ModelInfo]:
        name = self._meant_by(name)
        tenant = self._tenants.get(caller.authorization)
        if tenant is not None and (info := self._resolve(name, tenant)):
            return tenant, info
        if name is not None and self._backend is not None:  # models and adapters come and go
            await self._backend.discover(name, caller)
        tenant = await self._list(caller)
        if (info := self._resolve(name, tenant)) is None:
            names = ", ".join(quoted(info.name) for info in tenant.served[:_NAMES_SHOWN])
            problem = f"The model {quoted(name or '')} is not served; the upstream has {names}."
            raise ApiError(404, problem, param="model", code=ErrorCode.MODEL_NOT_FOUND)
        return tenant, info

    def _meant_by(self, name: str | None) -> str | None:
        name = name or self.source.default_model
        return name and self.source.aliases.get(name, name)

    def _resolve(self, name: str | None, tenant: _Tenant) -> ModelInfo | None:
        assert self._backend is not None
        if name is None:
            return tenant.served[0]
        return tenant.by_name.get(name) or self._backend.resolve(name, tenant.served)

    async def _list(self, caller: Caller) -> _Tenant:
        if self._backend is None:
            backend = await self.source.connect(self._prober(self.source.probe_authorization or caller.authorization))
            self._backend = self._backend or backend
        served = await self._backend.list_models(caller)
        if not served:
            raise ApiError(503, "The upstream lists no model yet.", code=ErrorCode.NOT_READY)
        tenant = self._tenants.pop(caller.authorization, None) or _Tenant()
        self._tenants[caller.authorization] = tenant
        if len(self._tenants) > _KEYS_REMEMBERED:
            del self._tenants[next(iter(self._tenants))]
        before = tenant.ids
        tenant.served, tenant.ids = served, {info.name: _id_of(info) for info in served}
        tenant.by_name = {info.name: info for info in reversed(served)}
        if tenant.ids != before:
            self._drop_unlisted({old for name, old in before.items() if tenant.ids.get(name, old) != old})
        return tenant

    def _drop_unlisted(self, changed: set[_ModelId]) -> None:
        for model_id in [*self._watches, *self._retries]:
            is_listed = any(tenant.ids.get(model_id.name) == model_id for tenant in self._tenants.values())
            if model_id in changed or not is_listed:
                self.source.observer.reprobed(Cause.MODEL_CHANGED)
                self._drop(model_id)

    def _drop(self, model_id: _ModelId) -> None:
        if watch := self._watches.pop(model_id, None):
            self._may_be_other_kind = True
            watch.close()
        if retry := self._retries.pop(model_id, None):
            self._may_be_other_kind = True
            retry.close()

    async def _probe_first(self, model_id: _ModelId, base: ModelInfo, authorization: str | None) -> Watch:
        try:
            return await self._start_watch(model_id, base, authorization)
        except NoTokenizer as problem:
            self._prober(authorization).check_same_upstream()  # nothing would end the retries of a closed registry
            if model_id not in self._retries:
                attempt = partial(self._retry, model_id)
                self._retries[model_id] = Retry(base.name, problem, attempt, authorization, self.source)
            raise self._retries[model_id].refusal(authorization) from None

    async def _retry(self, model_id: _ModelId, authorization: str | None) -> None:
        if await self._operator_lists(model_id):
            authorization = self.source.probe_authorization
        # If the model has changed, this ends its retry, and so this task.
        tenant = await self._list(self._prober(authorization))
        if base := tenant.by_name.get(model_id.name):
            await self._start_watch(model_id, base, authorization)

    async def _start_watch(self, model_id: _ModelId, base: ModelInfo, authorization: str | None) -> Watch:
        async with self._probing:
            if (watch := self._watches.get(model_id)) is not None:
                return watch
            if await self._operator_lists(model_id):
                authorization = self.source.probe_authorization
            prober, restarts = self._prober(authorization, base.name), self._restarts
            if self._may_be_other_kind:
                await self._reconnect(prober)
            probed = await self._probe(base, prober)
            prober.check_same_upstream()
        probe = partial(self._probe_again, model_id)
        watch = self._watches[model_id] = Watch(
            probed, self.source, prober, probe, self._list, partial(self._drop, model_id)
        )
        if retry := self._retries.pop(model_id, None):
            retry.close()
        if restarts != self._restarts:
            watch.restarted(is_scorer=False, at_once=True)
        return watch

    async def _probe_again(self, model_id: _ModelId, caller: Caller) -> Probed:
        async with self._probing:
            await self._reconnect(caller)
            _, base = await self._find(model_id.name, caller)
            await self._list(caller)  # if the model has changed, this ends its watch, and so this task
            return await self._probe(base, caller)

    async def _reconnect(self, caller: Caller) -> None:
        backend, self._may_be_other_kind = await self.source.connect(caller), False
        if self._backend is None or backend.kind != self._backend.kind:
            self._backend = backend

    async def _probe(self, base: ModelInfo, caller: Caller) -> Probed:
        assert self._backend is not None
        probed = await examine(await self._backend.probe(base, caller), self.source, caller)
        self.source.on_probed(base.name, probed.model)
        return probed

    async def _operator_lists(self, model_id: _ModelId) -> bool:
        authorization = self.source.probe_authorization
        if authorization is None:
            return False
        tenant = self._tenants.get(authorization)
        if tenant is None or tenant.ids.get(model_id.name) != model_id:
            with suppress(ApiError):
                tenant = await self._list(self._prober(authorization))
        return tenant is not None and tenant.ids.get(model_id.name) == model_id

    def _prober(self, authorization: str | None, model: str = "") -> Caller:
        return Caller(authorization, model, probing=True, lifetime=self._lifetime)


def _id_of(info: ModelInfo) -> _ModelId:
    return _ModelId(info.name, orjson.dumps(info.fingerprint, option=orjson.OPT_SORT_KEYS))
