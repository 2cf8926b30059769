"""The servers' other routes for inference. They are relayed, and give values only where those can be checked (F8)."""

import math
from collections.abc import AsyncGenerator
from contextlib import aclosing

import orjson
from starlette.requests import Request
from starlette.responses import Response

from logparity_contract import paths
from logparity_contract.caller import Caller
from logparity_contract.clauses import Clause
from logparity_contract.entries import Json
from logparity_contract.errors import Unsupported, no_such_route, quoted
from logparity_contract.fields import field_for_values
from logparity_proxy.planning import refusals, unverified
from logparity_proxy.routes import passthrough
from logparity_proxy.routes.relaying import check_ids
from logparity_proxy.web.context import RequestContext, context_of
from logparity_proxy.web.responses import Batches, EventStream, plan_headers, written_response

# Under --no-scoring, any other field is refused.
_HARMLESS = frozenset(
    {"model", "prompt", "messages", "input", "inputs", "content", "text", "texts", "tokens", "query", "documents"}
    | {"stream", "max_tokens", "n_predict", "temperature", "top_p", "top_k", "seed", "stop", "system", "keep_alive"}
)
_HOLDERS = ("parameters", "sampling_params")


class _NativeStream(EventStream):
    last_event = b""


async def answer(request: Request) -> Response:
    context, path = context_of(request), request.scope["path"]
    if (relay := context.models.relay) is None:
        raise no_such_route(path)
    document = await context.parse(dict)
    refusals.check_passed_fields(document, _HARMLESS, context.policy)
    if isinstance(name := document.get("model"), str):
        document["model"] = context.models.source.aliases.get(name, name)
    await check_ids(document, context)
    if (field := _field_for_values(document)) is not None:
        return await _with_values(path, document, field, context)
    return await passthrough.forward(request, orjson.dumps(relay.defuse(path, document)))


async def with_a_file(request: Request) -> Response:
    """Its body is a form, which is not read."""
    refusals.check_passed_fields({"file": True}, frozenset(), context_of(request).policy)
    return await passthrough.untouched(request)


def _field_for_values(document: Json) -> str | None:
    holders = [document, *(document[name] for name in _HOLDERS if isinstance(document.get(name), dict))]
    # Ollama reads a name in any case.
    found = (field_for_values({name.casefold(): value for name, value in holder.items()}) for holder in holders)
    return next(filter(None, found), None)


async def _with_values(path: str, document: Json, field: str, context: RequestContext) -> Response:
    relay, caller = context.models.relay, context.caller
    assert relay is not None
    mode = relay.mode_on(path, document)
    if mode is None or (mode == "raw" and context.policy.mode != "raw"):
        problem = f"The values that {quoted(path)} gives for {field} cannot be vouched for"
        raise Unsupported(Clause.V1, problem, f"Use {paths.CHAT} or {paths.COMPLETIONS}", param=field)
    name = document.get("model")
    model = await unverified.model_for_scoring(
        await context.models.watch(name if isinstance(name, str) else None, caller), caller
    )
    caller.check_sound(math.inf)
    batches = _from_one_model(relay.with_values(path, document, model, caller), caller)
    if document.get("stream"):
        return await _NativeStream.open(batches, plan_headers(mode, ()))
    ((reply,),) = [batch async for batch in batches]
    return written_response(reply, plan_headers(mode, ()))


async def _from_one_model(documents: AsyncGenerator[bytes, None], caller: Caller) -> Batches:
    async with aclosing(documents):
        async for data in documents:
            caller.check_same_weights()
            yield [bytes(passthrough.flagged(data, caller))]
