"""The Responses API, which is passed on as long as it asks for no logprobs."""

from contextlib import aclosing

import orjson
from starlette.requests import Request
from starlette.responses import Response

from logparity_contract import paths
from logparity_contract.backend import Caller
from logparity_contract.clauses import Clause
from logparity_contract.entries import Json
from logparity_contract.errors import ApiError, Unsupported, UpstreamFault
from logparity_contract.events import encode_event
from logparity_contract.requests import Shape, parse_body
from logparity_proxy.generation.writer import inexact_field
from logparity_proxy.planning import refusals
from logparity_proxy.web.context import context_of
from logparity_proxy.web.responses import NO_REPAIRS, REPAIRS_HEADER, Batches, EventStream, JsonResponse

_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")


class _ResponsesRequest(Shape):
    stream: bool = False
    include: list[str] = []  # noqa: RUF012
    top_logprobs: int = 0


class _NamedEventStream(EventStream):
    """This API names each event, and has no `[DONE]`."""

    last_event = b""

    @staticmethod
    def encode(data: bytes) -> bytes:
        return b"event: %s\n%s" % (_type_of(data).encode(), encode_event(data))

    def encode_error(self, error: ApiError) -> bytes:
        return self.encode(orjson.dumps(error.body()["error"] | error.body() | {"type": "error"}))


async def responses(request: Request) -> Response:
    context = context_of(request)
    asked, caller = _ResponsesRequest.from_json(parse_body(context.body)), context.caller
    if asked.top_logprobs or "message.output_text.logprobs" in asked.include:
        param = "top_logprobs" if asked.top_logprobs else "include"
        if not context.policy.allows_scoring:
            raise refusals.scoring_is_off(Clause.V1, param)
        problem = "Logprobs in the Responses API are the server's own, and cannot be vouched for"
        caller.miss(Unsupported(Clause.V1, problem, f"Use {paths.CHAT}, or --on-inexact mark", param=param))

    backend, headers = context.models.backend_for(caller), {REPAIRS_HEADER: NO_REPAIRS}
    if asked.stream:
        batches = backend.forward_stream(paths.RESPONSES, context.body, caller)
        return await _NamedEventStream.open(_until_the_end(batches, caller), headers)
    return JsonResponse(_marked(await backend.forward(paths.RESPONSES, context.body, caller), caller), headers=headers)


async def _until_the_end(batches: Batches, caller: Caller) -> Batches:
    async with aclosing(batches):
        async for batch in batches:
            if _type_of(batch[-1]) in _LAST_EVENTS:
                yield [*batch[:-1], _marked(batch[-1], caller)]
                return
            yield batch
    raise UpstreamFault("The upstream's stream ended before it was complete.")


def _marked(data: bytes, caller: Caller) -> bytes:
    return orjson.dumps(_document(data) | inexact_field(caller)) if caller.inexact else data


def _type_of(data: bytes) -> str:
    kind = _document(data).get("type")
    return kind if isinstance(kind, str) and kind.isprintable() else "message"


def _document(data: bytes) -> Json:
    try:
        return dict(orjson.loads(data))
    except (ValueError, TypeError):
        raise UpstreamFault("The upstream's reply is not a JSON object.") from None
