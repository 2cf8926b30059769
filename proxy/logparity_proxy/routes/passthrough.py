"""Routes without logprobs, which are passed on as they are."""

from starlette.requests import Request
from starlette.responses import Response

from logparity_contract import paths
from logparity_contract.errors import InvalidRequest
from logparity_contract.requests import Shape, parse_body
from logparity_proxy.web.context import context_of
from logparity_proxy.web.responses import NO_REPAIRS, REPAIRS_HEADER, JsonResponse

_EMPTY: tuple[object, ...] = ("", [])


class _EmbeddingsRequest(Shape):
    model: str | None = None
    input: object


async def embeddings(request: Request) -> Response:
    context = context_of(request)
    asked, caller = _EmbeddingsRequest.from_json(parse_body(context.body)), context.caller
    items = asked.input if isinstance(asked.input, list) else []
    if asked.input in _EMPTY or any(item in _EMPTY for item in items):
        raise InvalidRequest("input", "must not be empty")
    if ids := _ids_in(items):  # one outside the vocabulary ends some servers
        model = await context.models.model(asked.model, caller)
        model.vocabulary.check(ids, "input")
    reply = await context.models.backend_for(caller).forward(paths.EMBEDDINGS, context.body, caller)
    return JsonResponse(reply, headers={REPAIRS_HEADER: NO_REPAIRS})


def _ids_in(items: list[object]) -> list[int]:
    return [token for item in items for token in (item if isinstance(item, list) else [item]) if type(token) is int]
