"""The routes. Nothing that is not listed here reaches the upstream."""

from dataclasses import asdict

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.routing import Route

from logparity_contract.backend import Caller, Model
from logparity_contract.entries import Json
from logparity_contract.errors import ApiError, quoted
from logparity_proxy.capabilities import capabilities
from logparity_proxy.catalog import Catalog
from logparity_proxy.choosing import CHOICES_PATH, Choosing
from logparity_proxy.completions import CHAT_PATH, COMPLETIONS_PATH, Completions
from logparity_proxy.forwarding import EMBEDDINGS_PATH, RESPONSES_PATH, Forwarding
from logparity_proxy.native_api import NativeApi
from logparity_proxy.policy import Policy
from logparity_proxy.token_routes import TokenRoutes
from logparity_proxy.web import Answer, Call, Endpoint


def create_app(catalog: Catalog, policy: Policy) -> Starlette:
    """It answers 503 until `catalog.start` has returned."""
    completions, tokens, status = Completions(catalog, policy), TokenRoutes(catalog), _Status(catalog, policy)
    forwarding = Forwarding(catalog, policy)
    native = NativeApi(catalog, policy, completions)
    posts = {
        CHAT_PATH: completions.chat,
        COMPLETIONS_PATH: completions.legacy,
        EMBEDDINGS_PATH: forwarding.embeddings,
        RESPONSES_PATH: forwarding.responses,
        CHOICES_PATH: Choosing(catalog, policy).choices,
        "/generate": native.generate,
        "/tokenize": tokens.tokenize,
        "/detokenize": tokens.detokenize,
    }
    gets = {
        "/v1/models": status.models,
        "/v1/models/{name:path}": status.one_model,
        "/get_model_info": native.model_info,
        "/tokenizer_info": tokens.tokenizer_info,
        "/vocabulary": tokens.vocabulary,
        "/capabilities": status.capabilities,
        "/healthz": status.health,
        "/readyz": status.readiness,
    }
    routes = [Route(path, Endpoint(handler), methods=["POST"]) for path, handler in posts.items()]
    routes += [Route(path, Endpoint(handler), methods=["GET"]) for path, handler in gets.items()]
    app = Starlette(routes=routes, exception_handlers={HTTPException: _no_route})  # type: ignore[dict-item]
    app.router.redirect_slashes = False
    return app


async def _no_route(request: Request, error: HTTPException) -> Answer:
    problem = f"There is no route {request.method} {quoted(request.scope['path'])}."
    return Answer.failure(ApiError(error.status_code, problem, code="unknown_route"))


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
        cards = await self._catalog.cards(Caller(call.authorization))
        return Answer.of({"object": "list", "data": [card.listing for card in cards]})

    async def one_model(self, call: Call) -> Answer:
        caller = Caller(call.authorization)
        await self._catalog.admit(caller)
        return Answer.of((await self._catalog.card(call.path_params["name"], caller)).listing)

    async def capabilities(self, call: Call) -> Answer:
        """Lists the models that have been probed, since a probe may load one. `?model=` probes and lists just that."""
        caller = Caller(call.authorization)
        cards = await self._catalog.cards(caller)
        asked = call.query_params.get("model")
        model = await self._catalog.model(asked, caller)
        found = {asked: model} if asked else {card.name: self._catalog.probed(card) for card in cards}
        return Answer.of({"version": 1, "models": [self._describe(n, m) for n, m in found.items() if m is not None]})

    def _describe(self, name: str, model: Model) -> Json:
        profile = model.profile
        return {
            "id": name,
            "backend": profile.backend,
            "backend_version": profile.version,
            "context_length": profile.context_length,
            "vocabulary_size": model.vocabulary.size,
            "clauses": {clause: asdict(found) for clause, found in capabilities(profile, self._policy).items()},
        }
