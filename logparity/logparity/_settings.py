"""The settings of a proxy, and the proxy that they describe."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

import httpx

from logparity_adapters import registry
from logparity_adapters.scorer import Delegating
from logparity_adapters.server import Options
from logparity_adapters.upstream import Upstream
from logparity_contract.backend import Backend, Caller, Card, Model
from logparity_contract.errors import SetupError, quoted
from logparity_proxy.app import create_app
from logparity_proxy.catalog import Catalog
from logparity_proxy.policy import Policy

DEFAULT_ENGINE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LOCAL_SCORER = "local"


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    upstream: str | None = None
    backend: str = registry.AUTO
    model: str | None = None
    tokenizer: str | None = None
    upstream_api_key: str | None = field(default=None, repr=False)
    scorer: str | None = None
    scorer_model: str | None = None
    allow_logprob_token_ids: bool = False
    engine: registry.EngineOptions = field(default_factory=registry.EngineOptions)
    policy: Policy = field(default_factory=Policy)

    def __post_init__(self) -> None:
        if self.backend not in registry.BACKEND_NAMES:
            raise SetupError(f"--backend is {quoted(self.backend)}; use one of {', '.join(registry.BACKEND_NAMES)}.")
        if self.upstream and self.backend == registry.ENGINE:
            raise SetupError("--backend engine runs the model here, so it takes no --upstream.")
        if not self.upstream and self.backend not in (registry.AUTO, registry.ENGINE):
            raise SetupError(f"--backend {self.backend} needs --upstream URL.")
        if self.scorer and not self.upstream:
            raise SetupError("--scorer needs --upstream URL; the bundled engine scores by itself.")
        if self.scorer not in (None, LOCAL_SCORER) and not str(self.scorer).startswith(("http://", "https://")):
            raise SetupError(f"--scorer must be `{LOCAL_SCORER}` or a URL such as http://HOST:PORT.")
        if self.upstream and self.scorer != LOCAL_SCORER and self.engine != registry.EngineOptions():
            raise SetupError("--device, --dtype and --cache-tokens are for the bundled engine, not for an --upstream.")
        key = self.upstream_api_key
        if key and not (key.isascii() and key.isprintable()):
            raise SetupError("--upstream-api-key holds a line break or another character that a header cannot.")


class Proxy:
    """`app` is the ASGI app, which is ready once `start` has returned."""

    def __init__(
        self,
        settings: Settings,
        *,
        transport: httpx.AsyncBaseTransport | None = None,
        on_probed: Callable[[str, Model], None] = lambda name, model: None,
    ) -> None:
        self._settings = settings
        self._upstream = Upstream(settings.upstream, transport) if settings.upstream else None
        self._scorer = Upstream(settings.scorer) if settings.scorer and settings.scorer != LOCAL_SCORER else None
        if self._upstream is None or settings.scorer == LOCAL_SCORER:
            registry.require_engine()
        self._catalog = Catalog(
            self._connect,
            default_model=settings.model,
            probe_authorization=f"Bearer {settings.upstream_api_key}" if settings.upstream_api_key else None,
            on_probed=on_probed,
        )
        self.app = create_app(self._catalog, settings.policy)

    async def start(self) -> None:
        await self._catalog.start()

    async def aclose(self) -> None:
        for upstream in filter(None, (self._upstream, self._scorer)):
            await upstream.aclose()

    async def _connect(self, caller: Caller) -> Backend:
        settings = self._settings
        if self._upstream is None:
            model = settings.model or DEFAULT_ENGINE_MODEL
            return await asyncio.to_thread(registry.load_engine, model, settings.tokenizer, settings.engine)
        options = Options(tokenizer=settings.tokenizer, lists_chosen_ids=settings.allow_logprob_token_ids)
        backend = await registry.connect(self._upstream, settings.backend, options, caller)
        if not settings.scorer:
            return backend
        label = LOCAL_SCORER if self._scorer is None else "remote"  # callers need not learn an internal address
        return Delegating(backend, self._connect_scorer, label, settings.model)

    async def _connect_scorer(self, card: Card, caller: Caller) -> Backend:
        settings = self._settings
        if self._scorer is not None:
            return await registry.connect(
                self._scorer, registry.AUTO, Options(tokenizer=settings.scorer_model or settings.tokenizer), caller
            )
        model = settings.scorer_model or card.listing.get("root") or card.name.removesuffix(":latest")
        return await asyncio.to_thread(registry.load_engine, model, None, settings.engine)
