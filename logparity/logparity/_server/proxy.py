"""Puts a proxy together from its settings."""

import asyncio
import logging
from functools import partial

import httpx
from starlette.types import Scope

from logparity._server.allocator import trim_heap
from logparity._server.banner import banner
from logparity._server.settings import DEFAULT_ENGINE_MODEL, LOCAL_SCORER, ServeSettings, Settings
from logparity_adapters import registry
from logparity_adapters.client.sockets import SocketTransport, base_url, trusting
from logparity_adapters.client.upstream import Upstream
from logparity_adapters.options import ServerOptions
from logparity_adapters.scorer import Delegating
from logparity_contract.backend import Backend, Model, ModelInfo
from logparity_contract.caller import Caller
from logparity_contract.clauses import Repair
from logparity_contract.errors import SetupError
from logparity_contract.profile import Profile
from logparity_proxy.app import create_app
from logparity_proxy.config import Config
from logparity_proxy.models.audit import Auditor
from logparity_proxy.models.readiness import Readiness
from logparity_proxy.models.source import Source
from logparity_proxy.models.weights import WeightUpdates
from logparity_proxy.trajectories.store import Store
from logparity_proxy.web.admission import Admission
from logparity_proxy.web.context import find_route
from logparity_proxy.web.metrics import Metrics

_IN_PROCESS_URL = "http://localhost"
_log = logging.getLogger("logparity")


class Proxy:
    """`app` is the Starlette app, which is ready once `start` has returned.

    A `transport` carries the upstream's calls in place of sockets.
    """

    def __init__(
        self,
        settings: Settings,
        *,
        transport: httpx.AsyncBaseTransport | None = None,
        is_embedded: bool = False,
        metrics_folder: str | None = None,
    ) -> None:
        if settings.runs_engine:
            registry.require_engine()
        self._settings = settings
        self._engines: dict[str, Backend] = {}
        self._profiles: dict[str, Profile] = {}
        self._workers = settings.workers if isinstance(settings, ServeSettings) else 1

        metrics = Metrics(metrics_folder)
        source = Source(
            connect=self._connect,
            default_model=settings.model,
            aliases=settings.aliases,
            probe_authorization=settings.keys.upstream_authorization,
            on_probed=self._probed,
            checks=settings.checks,
            observer=metrics,
        )
        self._readiness = Readiness(source)
        self.admission = Admission(settings.limits, metrics)
        self._auditor = Auditor(settings.audit_rate, settings.processes, self.admission.memory.share_if_free, metrics)

        self._upstream: Upstream | None = None
        if transport is not None:
            self._upstream = Upstream(httpx.URL(_IN_PROCESS_URL), transport, settings.call_limits)
        elif isinstance(settings, ServeSettings):
            self._upstream = self._over_sockets(settings.upstream, is_scorer=False)
        self._scorer = self._over_sockets(None if settings.scorer == LOCAL_SCORER else settings.scorer, is_scorer=True)

        config = Config(
            policy=settings.policy,
            limits=settings.limits,
            keys=settings.keys,
            pass_through=tuple(settings.pass_through or ()),
            is_embedded=is_embedded,
            checkpoints=settings.checkpoints if isinstance(settings, ServeSettings) else None,
            calibrations=settings.calibrations,
        )
        forward = self._upstream.forward if self._upstream else None
        self.updates = WeightUpdates()
        keeping = settings.keeping if isinstance(settings, ServeSettings) else None
        self._store = Store.for_serving(keeping) if keeping else None
        self.app = create_app(
            config, self._readiness, self.admission, self._auditor, metrics, forward, self.updates, self._store
        )

    async def start(self, *, keep_trying: bool = False, once: bool = False) -> None:
        await self._readiness.start(keep_trying=keep_trying, once=once)

    async def aclose(self) -> None:
        await self._readiness.aclose()  # first, or a probe under way would open new connections
        await self._auditor.aclose()
        for upstream in filter(None, (self._upstream, self._scorer)):
            await upstream.aclose()
        if self._store is not None:
            await asyncio.to_thread(self._store.close)

    def has_route(self, scope: Scope) -> bool:
        route, _ = find_route(self.app, scope)
        return route is not None

    def _over_sockets(self, url: str | None, *, is_scorer: bool) -> Upstream | None:
        if not url:
            return None
        root, authorities = base_url(url), self._settings.upstream_ca
        transport = SocketTransport(
            root,
            connect_seconds=self._settings.connect_timeout,
            on_restart=partial(self._readiness.restarted, is_scorer=is_scorer),
            tls=trusting(authorities) if authorities or root.scheme == "https" else None,
        )
        return Upstream(root, transport, self._settings.call_limits)

    def _probed(self, name: str, model: Model) -> None:
        scoring = model.profile.scoring
        if self._workers > 1 and scoring is not None and scoring.alone:
            raise SetupError("This server scores right only while it is otherwise idle, so leave out --workers.")
        self.admission.note_vocabulary(name, model.vocabulary.size)
        if self._profiles.get(name) != model.profile:  # a probe that finds nothing new is no news
            self._profiles[name] = model.profile
            _log.info("%s", banner(name, model, self._settings.policy))
            trim_heap()  # loading a tokenizer frees as much as it keeps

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
