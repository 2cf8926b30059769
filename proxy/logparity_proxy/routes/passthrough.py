"""Requests that the server answers alone. Without logprobs, they and their replies pass byte for byte."""

from contextlib import aclosing, nullcontext
from dataclasses import replace
from string import punctuation
from urllib.parse import quote

import orjson
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from logparity_contract import paths
from logparity_contract.backend import Forwarded
from logparity_contract.caller import Caller
from logparity_contract.clauses import Clause
from logparity_contract.entries import Json
from logparity_contract.errors import ApiError, InvalidRequest, Unsupported, UpstreamFault, no_such_route, quoted
from logparity_contract.headers import going_up
from logparity_proxy.config import without_key
from logparity_proxy.models.weights import updates_weights
from logparity_proxy.planning import refusals
from logparity_proxy.routes.closing import inexact_field
from logparity_proxy.web.context import RequestContext, context_of
from logparity_proxy.web.passing import is_plain
from logparity_proxy.web.responses import NO_REPAIRS, REPAIRS_HEADER, written_response

_MESSAGE_FIELDS = frozenset(
    {"model", "messages", "system", "max_tokens", "stop_sequences", "temperature", "top_p", "top_k", "stream"}
    | {"metadata", "thinking", "service_tier", "chat_template_kwargs"}
)
_RERANK_FIELDS = frozenset({"model", "query", "documents", "texts", "top_n", "return_documents", "user"})
_IN_A_QUERY = punctuation.replace("#", "")
_ERROR_BYTES = 2**16


async def messages(request: Request) -> Response:
    return await with_known_fields(request, _MESSAGE_FIELDS)


async def rerank(request: Request) -> Response:
    return await with_known_fields(request, _RERANK_FIELDS)


async def with_known_fields(request: Request, harmless: frozenset[str]) -> Response:
    context = context_of(request)
    refusals.check_passed_fields(await context.parse(dict), harmless, context.policy)
    return await forward(request, await body_for_upstream(context))


async def stored_response(request: Request) -> Response:
    if not is_plain(request.scope["path"]):
        raise InvalidRequest("id", f"is not one that {paths.RESPONSES} gives")
    return await untouched(request)


async def untouched(request: Request) -> Response:
    return await forward(request, context_of(request).body)


async def body_for_upstream(context: RequestContext) -> bytes:
    """The body as it came, unless it names its model by an alias."""
    if not (aliases := context.models.source.aliases):
        return context.body
    document = await context.parse(dict)
    name = document.get("model")
    return orjson.dumps(document | {"model": aliases[name]}) if type(name) is str and name in aliases else context.body


async def as_inexact(context: RequestContext, path: str, field: str) -> Response:
    """For a request with logprobs that only the server's own route can answer (F2)."""
    if not context.policy.allows_scoring:
        raise refusals.scoring_is_off(Clause.V1, field)
    problem = f"Only the server can answer {quoted(field)}, and its logprobs cannot be vouched for"
    context.caller.miss(Unsupported(Clause.V1, problem, "Leave it out", param=field))
    reply = await context.models.backend_for(context.caller).forward(
        path, await body_for_upstream(context), context.caller
    )
    return written_response(flagged(reply, context.caller), {REPAIRS_HEADER: NO_REPAIRS})


def flagged(data: bytes | bytearray, caller: Caller) -> bytes | bytearray:
    if not caller.inexact:
        return data
    if data.lstrip().startswith(b"["):  # the results of a batch
        return orjson.dumps([result | inexact_field(caller) for result in orjson.loads(memoryview(data))])
    return orjson.dumps(document_of(data) | inexact_field(caller))


def document_of(data: bytes | bytearray) -> Json:
    try:
        return dict(orjson.loads(memoryview(data)))
    except (ValueError, TypeError):
        raise UpstreamFault("The upstream's reply is not a JSON object.") from None


async def forward(request: Request, body: bytes) -> Response:
    context, path, query = context_of(request), request.scope["path"], request.scope["query_string"]
    if (send := request.app.state.forward) is None:
        raise no_such_route(path)
    caller = replace(
        context.caller, headers=context.without_own_key(going_up(request.scope["headers"], same_body=True))
    )
    target = quote(path, "/@:=+") + (f"?{quote(query, _IN_A_QUERY)}" if query else "")
    context.caller.count_call()
    with request.app.state.updates.passing() if updates_weights(request.method, path) else nullcontext():
        reply: Forwarded = await send(request.method, target, body, caller)
    if reply.status >= 400 and context.keys.upstream is not None:
        return await _error_without_key(reply, context)
    context.caller.reply_headers = dict(reply.headers)
    return _Passed(reply)


async def _error_without_key(reply: Forwarded, context: RequestContext) -> Response:
    body = b""
    async with aclosing(reply):
        while len(body) < _ERROR_BYTES and (part := await reply.next_part()):
            body += part
    if reply.status in (401, 403) and context.keys.own is not None:
        raise ApiError(reply.status, "The upstream refused the key.")
    context.caller.reply_headers = {name: said for name, said in reply.headers.items() if name != b"content-length"}
    text = without_key(body[:_ERROR_BYTES].decode("latin-1"), context.keys.upstream)
    return Response(text.encode("latin-1"), reply.status)


class _Passed(Response):
    """A reply that breaks off ends its connection, which is all that tells a client so in an unknown format."""

    def __init__(self, reply: Forwarded) -> None:
        self._reply = reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = [(REPAIRS_HEADER.encode(), NO_REPAIRS.encode())]
        async with aclosing(self._reply) as reply:
            await send({"type": "http.response.start", "status": reply.status, "headers": headers})
            while part := await reply.next_part():
                await send({"type": "http.response.body", "body": part, "more_body": True})
        await send({"type": "http.response.body"})
