"""The Responses API, which is passed on as long as it asks for no logprobs."""

from collections.abc import AsyncGenerator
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
from logparity_contract.influences import BOOKKEEPING_FIELDS
from logparity_contract.requests import Shape
from logparity_proxy.config import without_key
from logparity_proxy.generation.writer import inexact_field
from logparity_proxy.planning import refusals
from logparity_proxy.routes.passthrough import body_for_upstream
from logparity_proxy.web.context import context_of
from logparity_proxy.web.responses import NO_REPAIRS, REPAIRS_HEADER, Batches, EventStream, written_response

_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")
_FAILURES = ("error", "response.failed")
# OpenAI's own fields, none of which gives values.
_STEERING = frozenset({"text", "tools", "tool_choice", "max_tool_calls", "prompt"})
_HARMLESS = BOOKKEEPING_FIELDS | {
    *("model", "input", "instructions", "max_output_tokens", "temperature", "top_p", "reasoning", "truncation"),
    *("previous_response_id", "conversation", "background", "parallel_tool_calls", "stream_options"),
}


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
    asked, caller = await context.parse(_ResponsesRequest.from_json), context.caller
    refusals.check_passed_fields(asked.model_extra or {}, _HARMLESS, _STEERING, context.policy)
    if asked.top_logprobs or "message.output_text.logprobs" in asked.include:
        param = "top_logprobs" if asked.top_logprobs else "include"
        if not context.policy.allows_scoring:
            raise refusals.scoring_is_off(Clause.V1, param)
        problem = "Logprobs in the Responses API are the server's own, and cannot be vouched for"
        caller.miss(Unsupported(Clause.V1, problem, f"Use {paths.CHAT}, or --on-inexact mark", param=param))

    body = await body_for_upstream(context)
    backend, headers = context.models.backend_for(caller), {REPAIRS_HEADER: NO_REPAIRS}
    if asked.stream:
        batches = backend.forward_stream(paths.RESPONSES, body, caller)
        return await _NamedEventStream.open(_until_the_end(batches, caller), headers)
    return written_response(_marked(await backend.forward(paths.RESPONSES, body, caller), caller), headers)


async def _until_the_end(batches: AsyncGenerator[list[bytes], None], caller: Caller) -> Batches:
    async with aclosing(batches):
        async for given in batches:
            batch = [_without_key(data, caller) for data in given]
            if _type_of(batch[-1]) in _LAST_EVENTS:
                yield [*batch[:-1], bytes(_marked(batch[-1], caller))]
                return
            yield batch
    raise UpstreamFault("The upstream's stream ended before it was complete.")


def _without_key(data: bytes, caller: Caller) -> bytes:
    is_failure = (b"error" in data or b"failed" in data) and _type_of(data) in _FAILURES
    return without_key(orjson.dumps(_document(data)).decode(), caller.authorization).encode() if is_failure else data


def _marked(data: bytes | bytearray, caller: Caller) -> bytes | bytearray:
    return orjson.dumps(_document(data) | inexact_field(caller)) if caller.inexact else data


def _type_of(data: bytes) -> str:
    kind = _document(data).get("type")
    return kind if isinstance(kind, str) and kind.isprintable() else "message"


def _document(data: bytes | bytearray) -> Json:
    try:
        return dict(orjson.loads(memoryview(data)))
    except (ValueError, TypeError):
        raise UpstreamFault("The upstream's reply is not a JSON object.") from None
