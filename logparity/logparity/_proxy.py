"""Puts a proxy together from its settings."""

import asyncio
import logging

from logparity._banner import banner
from logparity._settings import DEFAULT_ENGINE_MODEL, LOCAL_SCORER, ServeSettings, Settings
from logparity_adapters import registry
from logparity_adapters.client.interface import Transport
from logparity_adapters.client.sockets import Sockets
from logparity_adapters.client.upstream import Patience, Upstream
from logparity_adapters.options import ServerOptions
from logparity_adapters.scorer import Delegating
from logparity_contract.backend import Backend, Caller, Model, ModelInfo
from logparity_contract.clauses import Repair
from logparity_contract.errors import SetupError
from logparity_proxy.app import routes
from logparity_proxy.catalog import Catalog
from logparity_proxy.directory import Source
from logparity_proxy.gateway import Gateway, Route
from logparity_proxy.observing import Observer
from logparity_proxy.policy import Keys, Limits

_log = logging.getLogger("logparity")


class Proxy:
    """`app` is the ASGI app, which is ready once `start` has returned. A `transport` replaces the upstream's URL."""

    def __init__(
        self,
        settings: Settings,
        *,
        transport: Transport | None = None,
        metrics_path: str = "/metrics",
        metrics_folder: str | None = None,
    ) -> None:
        if settings.runs_engine:
            registry.require_engine()
        self._settings = settings
        self._engines: dict[str, Backend] = {}
        self._workers = 1
        keys, observer = Keys(own=settings.api_key, upstream=settings.upstream_api_key), Observer(metrics_folder)
        source = Source(
            connect=self._connect,
            default_model=settings.model,
            probe_authorization=keys.upstream_authorization,
            on_probed=self._probed,
            on_forgotten=observer.reprobed,
        )
        self._catalog = Catalog(source)
        if isinstance(settings, ServeSettings):
            self._workers = settings.workers
            transport = transport or self._sockets(settings.upstream)
        self._upstream = self._over(transport)
        self._scorer = self._over(self._sockets(None if settings.scorer == LOCAL_SCORER else settings.scorer))
        limits = Limits(
            body_bytes=settings.max_body_bytes,
            in_flight=settings.max_in_flight,
            queued=settings.max_queued,
            queue_seconds=settings.queue_timeout,
            upload_seconds=settings.upload_timeout,
        )
        served = routes(self._catalog, settings.policy) | {metrics_path: Route("GET", observer.metrics, is_open=True)}
        self.app = Gateway(served, self._catalog, settings.policy, limits, keys, observer)

    async def start(self, *, patient: bool = False) -> None:
        await self._catalog.start(patient=patient)

    async def aclose(self) -> None:
        for upstream in filter(None, (self._upstream, self._scorer)):
            await upstream.aclose()
        await self._catalog.aclose()

    def _sockets(self, url: str | None) -> Transport | None:
        if not url:
            return None
        seconds, authorities = self._settings.connect_timeout, self._settings.upstream_ca
        return Sockets(url, connect_seconds=seconds, on_restart=self._catalog.restarted, authority_file=authorities)

    def _over(self, transport: Transport | None) -> Upstream | None:
        patience = Patience(
            first_byte_seconds=self._settings.first_byte_timeout,
            idle_seconds=self._settings.idle_timeout,
            max_reply_bytes=self._settings.max_reply_bytes,
        )
        return None if transport is None else Upstream(transport, patience)

    def _probed(self, name: str, model: Model) -> None:
        scoring = model.profile.scoring
        if self._workers > 1 and scoring is not None and scoring.alone:
            raise SetupError("This server scores right only while it is otherwise idle, so leave out --workers.")
        _log.info("%s", banner(name, model, self._settings.policy))

    async def _connect(self, caller: Caller) -> Backend:
        settings = self._settings
        if self._upstream is None:
            return await self._engine(settings.model or DEFAULT_ENGINE_MODEL, settings.tokenizer)
        options = ServerOptions(tokenizer=settings.tokenizer, lists_chosen_ids=settings.allow_logprob_token_ids)
        backend = await registry.connect(self._upstream, settings.backend, options, caller)
        if not settings.scorer:
            return backend
        delegate = Repair.LOCAL_SCORER if self._scorer is None else Repair.REMOTE_SCORER
        return Delegating(backend, self._connect_scorer, delegate, settings.model)

    async def _connect_scorer(self, info: ModelInfo, caller: Caller) -> Backend:
        settings = self._settings
        if self._scorer is not None:
            return await registry.connect(
                self._scorer,
                registry.AUTO,
                ServerOptions(tokenizer=settings.scorer_model or settings.tokenizer),
                caller,
            )
        model = settings.scorer_model or info.listing.get("root") or info.name.removesuffix(":latest")
        return await self._engine(model, None)

    async def _engine(self, model: str, tokenizer: str | None) -> Backend:
        """Kept, so that a restart of the upstream does not load a scorer's weights again."""
        if model not in self._engines:
            engine = await asyncio.to_thread(registry.load_engine, model, tokenizer, self._settings.engine)
            self._engines = {model: engine}
        return self._engines[model]
