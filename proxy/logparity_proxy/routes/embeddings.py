"""Embeddings, which are passed on once their input is known to be safe."""

from starlette.requests import Request
from starlette.responses import Response

from logparity_contract import paths
from logparity_contract.errors import InvalidRequest
from logparity_contract.requests import Shape
from logparity_proxy.planning import refusals
from logparity_proxy.routes.passthrough import body_for_upstream
from logparity_proxy.routes.relaying import check_ids
from logparity_proxy.web.context import context_of
from logparity_proxy.web.responses import NO_REPAIRS, REPAIRS_HEADER, written_response

_EMPTY: tuple[object, ...] = ("", [])
_HARMLESS = frozenset({"encoding_format", "dimensions", "user"})


class _EmbeddingsRequest(Shape):
    model: str | None = None
    input: object


async def embeddings(request: Request) -> Response:
    context = context_of(request)
    asked, caller = await context.parse(_EmbeddingsRequest.from_json), context.caller
    refusals.check_passed_fields(asked.model_extra or {}, _HARMLESS, context.policy)
    items = asked.input if isinstance(asked.input, list) else []
    if asked.input in _EMPTY or any(item in _EMPTY for item in items):
        raise InvalidRequest("input", "must not be empty")
    await check_ids({"model": asked.model, "input": items}, context)
    reply = await context.models.backend_for(caller).forward(paths.EMBEDDINGS, await body_for_upstream(context), caller)
    return written_response(reply, {REPAIRS_HEADER: NO_REPAIRS})
