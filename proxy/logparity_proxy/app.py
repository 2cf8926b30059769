"""The routes. Nothing that is not listed here reaches the upstream."""

from dataclasses import asdict

from logparity_contract import paths
from logparity_contract.backend import Model
from logparity_contract.entries import Json
from logparity_proxy.answers import Answer
from logparity_proxy.calls import Call
from logparity_proxy.capabilities import capabilities
from logparity_proxy.catalog import Catalog
from logparity_proxy.choosing import Choosing
from logparity_proxy.completions import Completions
from logparity_proxy.forwarding import Forwarding
from logparity_proxy.gateway import Route
from logparity_proxy.native_api import NativeApi
from logparity_proxy.policy import Policy
from logparity_proxy.token_routes import TokenRoutes

_ONE_MODEL = "/v1/models/"


def routes(catalog: Catalog, policy: Policy) -> dict[str, Route]:
    completions, tokens, status = Completions(catalog, policy), TokenRoutes(catalog), _Status(catalog, policy)
    forwarding = Forwarding(catalog, policy)
    native = NativeApi(catalog, policy, completions)
    return {
        paths.CHAT: Route("POST", completions.chat),
        paths.COMPLETIONS: Route("POST", completions.legacy),
        paths.EMBEDDINGS: Route("POST", forwarding.embeddings),
        paths.RESPONSES: Route("POST", forwarding.responses),
        paths.CHOICES: Route("POST", Choosing(catalog, policy).choices),
        "/generate": Route("POST", native.generate),
        "/tokenize": Route("POST", tokens.tokenize),
        "/detokenize": Route("POST", tokens.detokenize),
        "/v1/models": Route("GET", status.models),
        _ONE_MODEL: Route("GET", status.one_model),
        "/get_model_info": Route("GET", native.model_info),
        "/tokenizer_info": Route("GET", tokens.tokenizer_info),
        "/vocabulary": Route("GET", tokens.vocabulary),
        "/capabilities": Route("GET", status.capabilities),
        "/healthz": Route("GET", status.health, is_open=True),
        "/readyz": Route("GET", status.readiness, is_open=True),
    }


class _Status:
    def __init__(self, catalog: Catalog, policy: Policy) -> None:
        self._catalog = catalog
        self._policy = policy

    async def health(self, call: Call) -> Answer:
        return Answer.of({"status": "ok"})

    async def readiness(self, call: Call) -> Answer:
        self._catalog.require_ready()
        return Answer.of({"status": "ready"})

    async def models(self, call: Call) -> Answer:
        served = await self._catalog.list_models(call.caller)
        return Answer.of({"object": "list", "data": [info.listing for info in served]})

    async def one_model(self, call: Call) -> Answer:
        return Answer.of((await self._catalog.info(call.path.removeprefix(_ONE_MODEL), call.caller)).listing)

    async def capabilities(self, call: Call) -> Answer:
        """Lists the models that have been probed, since a probe may load one. `?model=` probes and lists just that."""
        served, asked = await self._catalog.list_models(call.caller), call.model_in_query
        model = await self._catalog.model(asked, call.caller)
        found = {asked: model} if asked else {info.name: self._catalog.probed(info) for info in served}
        return Answer.of({"version": 1, "models": [self._describe(n, m) for n, m in found.items() if m is not None]})

    def _describe(self, name: str, model: Model) -> Json:
        profile = model.profile
        return {
            "id": name,
            "backend": profile.backend,
            "backend_version": profile.version,
            "context_length": profile.context_length,
            "vocabulary_size": model.vocabulary.size,
            "clauses": {clause.value: asdict(found) for clause, found in capabilities(profile, self._policy).items()},
        }
