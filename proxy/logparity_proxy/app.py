"""The Starlette app: one table of routes, and one list of middleware. Nothing else reaches the upstream."""

from functools import partial

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from logparity_contract import paths
from logparity_contract.backend import Forward
from logparity_proxy.config import Config
from logparity_proxy.models.audit import Auditor
from logparity_proxy.models.readiness import Readiness
from logparity_proxy.models.weights import WeightUpdates
from logparity_proxy.routes import (
    aliases,
    embeddings,
    native,
    passthrough,
    status,
    tokenizer,
    vllm,
    weights,
)
from logparity_proxy.routes.about.home import home
from logparity_proxy.routes.about.openapi import openapi
from logparity_proxy.routes.choices.handler import choices
from logparity_proxy.routes.completions.batch import batch
from logparity_proxy.routes.completions.handler import chat, legacy
from logparity_proxy.routes.decisions.openai import decisions
from logparity_proxy.routes.decisions.systemone import systemone, systemone_error
from logparity_proxy.routes.messages.rendering import messages_error
from logparity_proxy.routes.responses.handler import responses
from logparity_proxy.routes.sglang import handler as sglang
from logparity_proxy.routes.sglang.score import score
from logparity_proxy.routes.sglang.selecting import SentPrompts
from logparity_proxy.routes.trajectories import agents, trainers
from logparity_proxy.trajectories.store import Store
from logparity_proxy.web.admission import Admission
from logparity_proxy.web.context import SCOPE_KEY, ForeignRoute, OpenRoute, RequestContext, TrainerRoute
from logparity_proxy.web.headers import PassHeaders
from logparity_proxy.web.metrics import Metrics
from logparity_proxy.web.middleware import Admit, Authenticate, Observe, ReportErrors
from logparity_proxy.web.passing import PassedRoute


def create_app(
    config: Config,
    readiness: Readiness,
    admission: Admission,
    auditor: Auditor,
    metrics: Metrics,
    forward: Forward | None,
    updates: WeightUpdates,
    store: Store | None,
) -> Starlette:
    """`forward` is None where there is no server, and `store` where no trajectories are kept."""
    middleware = [
        Middleware(Observe, config=config, updates=updates, metrics=metrics),
        Middleware(PassHeaders, keys=config.keys, forward=forward),
        Middleware(ReportErrors, keys=config.keys, readiness=readiness),
        Middleware(Authenticate, keys=config.keys),
        Middleware(Admit, limits=config.limits, admission=admission, readiness=readiness, auditor=auditor),
    ]
    routes = _own_routes() if config.is_embedded else _own_routes() + _servers_routes()
    routes = [route for route in routes if route.path not in config.pass_through]
    routes += [] if config.is_embedded else _trajectory_routes()
    routes.append(Route(paths.TRAJECTORIES + "/{id}/v1/{rest:path}", agents.unrecorded, methods=["POST"]))
    if config.checkpoints is not None:
        routes.append(Route(paths.UPDATE_WEIGHTS, partial(weights.update, config.checkpoints), methods=["POST"]))
    if config.pass_through:
        routes.append(PassedRoute(config.pass_through, passthrough.untouched, own=routes))
    routes += _aliases() if config.is_embedded else _aliases() + _servers_other_routes()  # a pattern may take these
    app = _App(routes=routes, middleware=middleware)
    app.router.redirect_slashes = False
    app.state.readiness = readiness
    app.state.metrics = metrics
    app.state.updates = updates
    app.state.forward = forward
    app.state.store = store
    app.state.sent_prompts = SentPrompts()
    return app


def _own_routes() -> list[Route]:
    return [
        Route(paths.CHAT, chat, methods=["POST"]),
        Route(paths.COMPLETIONS, legacy, methods=["POST"]),
        Route(paths.CHOICES, choices, methods=["POST"]),
        Route(paths.DECISIONS, decisions, methods=["POST"]),
        ForeignRoute(paths.SYSTEM_ONE, systemone, systemone_error),
        Route(paths.EMBEDDINGS, embeddings.embeddings, methods=["POST"]),
        Route(paths.RESPONSES, responses, methods=["POST"]),
        Route(paths.GENERATE, sglang.generate, methods=["POST"]),
        Route(paths.SCORE, score, methods=["POST"]),
        Route(paths.INFERENCE, vllm.generate, methods=["POST"]),
        Route(paths.OLD_MODEL_INFO, sglang.model_info),
        Route(paths.TOKENIZE, tokenizer.tokenize, methods=["POST"]),
        Route(paths.DETOKENIZE, tokenizer.detokenize, methods=["POST"]),
        Route(paths.TOKENIZER_INFO, tokenizer.tokenizer_info),
        Route(paths.VOCABULARY, tokenizer.vocabulary),
        Route(paths.MODELS, status.list_models),
        Route(paths.MODELS + "/{name:path}", status.one_model),
        Route(paths.CAPABILITIES, status.capabilities),
        OpenRoute(paths.HEALTH, status.health),
        OpenRoute(paths.READINESS, status.readiness),
        OpenRoute(paths.OWN_METRICS, status.metrics),
    ]


def _trajectory_routes() -> list[Route]:
    one = paths.TRAJECTORIES + "/{id}"
    messages, count = paths.MESSAGES
    return [
        Route(one + paths.CHAT, agents.chat, methods=["POST"]),
        Route(one + paths.RESPONSES, agents.responses, methods=["POST"]),
        # Anthropic's clients add /v1 to a base URL, whether or not it ends so.
        *(ForeignRoute(base + messages, agents.messages, messages_error) for base in (one, one + "/v1")),
        *(ForeignRoute(base + count, agents.count_tokens, messages_error) for base in (one, one + "/v1")),
        Route(one + "/chat/completions", agents.chat, methods=["POST"]),
        Route(one + "/responses", agents.responses, methods=["POST"]),
        Route(one + paths.MODELS, status.list_models),
        Route(one + paths.MODELS + "/{name:path}", status.one_model),
        Route(one + paths.EMBEDDINGS, embeddings.embeddings, methods=["POST"]),
        TrainerRoute(paths.TRAJECTORIES, trainers.listing),
        TrainerRoute(one, trainers.start, methods=["PUT"]),
        TrainerRoute(one, trainers.delete, methods=["DELETE"]),
        TrainerRoute(one + "/samples", trainers.samples),
        TrainerRoute(one + "/finish", trainers.finish, methods=["POST"]),
        TrainerRoute(one + "/verify", trainers.verify, methods=["POST"]),
    ]


def _servers_routes() -> list[Route]:
    """What a bare server answers besides. An app around which we are middleware still does."""
    stored = paths.RESPONSES + "/{id}"
    return [
        OpenRoute(paths.METRICS, status.metrics),
        OpenRoute(paths.SERVER_HEALTH, status.servers_health),
        Route(paths.VERSION, status.version),
        *(Route(path, passthrough.messages, methods=["POST"]) for path in paths.MESSAGES),
        *(Route(path, passthrough.rerank, methods=["POST"]) for path in paths.RERANK),
        *(Route(path, passthrough.untouched) for path in paths.INFORMATION),
        Route(stored, passthrough.stored_response, methods=["GET", "DELETE"]),
        Route(stored + "/input_items", passthrough.stored_response),
        Route(stored + "/cancel", passthrough.stored_response, methods=["POST"]),
    ]


def _aliases() -> list[Route]:
    """Other paths at which servers answer the same requests."""
    return [
        Route("/chat/completions", chat, methods=["POST"]),
        Route("/responses", responses, methods=["POST"]),
        Route(paths.SHORT_COMPLETIONS, aliases.short_completions, methods=["POST"]),
        Route(paths.SHORT_EMBEDDINGS, aliases.short_embeddings, methods=["POST"]),
        Route(paths.CHAT_BATCH, batch, methods=["POST"]),
        Route(paths.INVOCATIONS, aliases.invocations, methods=["POST"]),
    ]


def _servers_other_routes() -> list[Route]:
    return [
        OpenRoute(paths.HOME, home),
        OpenRoute(paths.OPENAPI, openapi),
        Route("/models", status.list_models),
        Route(paths.MODEL_INFO, sglang.model_info),
        OpenRoute("/v1/health", status.servers_health),
        OpenRoute("/ping", status.servers_health, methods=["GET", "POST"]),
        *(Route(path, native.answer, methods=["POST"]) for path in paths.NATIVE),
        *(Route(path, native.with_a_file, methods=["POST"]) for path in paths.AUDIO),
        *(Route(path, passthrough.untouched) for path in paths.MORE_INFORMATION),
    ]


class _App(Starlette):
    def build_middleware_stack(self) -> ASGIApp:
        """Only our list. Starlette would add two layers for errors, which `ReportErrors` leaves nothing to do."""
        app: ASGIApp = self._dispatch
        for layer in reversed(self.user_middleware):
            app = layer.cls(app, *layer.args, **layer.kwargs)
        return app

    async def _dispatch(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The route is known by now. The router would match it again, and add four layers that every token crosses."""
        context: RequestContext = scope[SCOPE_KEY]
        if context.route is None or context.matched is None:
            await self.router(scope, receive, send)  # for its 404 or 405
            return
        scope.update(context.matched)
        response = await context.route.endpoint(Request(scope, receive, send))
        await response(scope, receive, send)
