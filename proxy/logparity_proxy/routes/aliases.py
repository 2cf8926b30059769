"""Paths whose meaning depends on the server, or on the body."""

from starlette.requests import Request
from starlette.responses import Response

from logparity_proxy.routes import embeddings, native
from logparity_proxy.routes.completions.handler import chat, legacy
from logparity_proxy.web.context import context_of


async def invocations(request: Request) -> Response:
    """SageMaker's one route for everything."""
    names = await context_of(request).parse(frozenset)
    return await (chat if "messages" in names else legacy if "prompt" in names else native.answer)(request)


async def short_completions(request: Request) -> Response:
    return await (native.answer if _is_servers_own(request) else legacy)(request)


async def short_embeddings(request: Request) -> Response:
    return await (native.answer if _is_servers_own(request) else embeddings.embeddings)(request)


def _is_servers_own(request: Request) -> bool:
    relay = context_of(request).models.relay
    return relay is not None and request.scope["path"] in relay.routes
