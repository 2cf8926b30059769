"""The Responses API: relayed where the server can answer, and otherwise written from a chat's chunks."""

import re
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from itertools import chain

import orjson
from starlette.requests import Request
from starlette.responses import Response

from logparity_contract import paths
from logparity_contract.backend import Chunks
from logparity_contract.caller import Caller
from logparity_contract.clauses import Clause
from logparity_contract.errors import ApiError, ErrorCode, InvalidRequest, Unsupported, UpstreamFault
from logparity_contract.events import encode_event
from logparity_contract.offload import offload, size_of_entries
from logparity_contract.requests import ChatRequest
from logparity_contract.sampling import BOOKKEEPING_FIELDS
from logparity_proxy.config import without_key
from logparity_proxy.generation import pipeline
from logparity_proxy.planning import refusals
from logparity_proxy.planning.memory import cost_of_entries
from logparity_proxy.routes.closing import closing_fields
from logparity_proxy.routes.passthrough import body_for_upstream, document_of, flagged
from logparity_proxy.routes.responses.rendering import ResponseRenderer
from logparity_proxy.routes.responses.request import ResponsesHead, ResponsesRequest, in_own_terms
from logparity_proxy.web import pieces
from logparity_proxy.web.context import RequestContext, context_of
from logparity_proxy.web.responses import (
    NO_REPAIRS,
    REPAIRS_HEADER,
    TIMING_HEADER,
    Batches,
    EventStream,
    plan_headers,
    written_response,
)

_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")
_FAILURES = ("error", "response.failed")
_LEADING_TYPE = re.compile(rb'\{"type":"([\w.]+)"')
# OpenAI's own fields, none of which gives values.
_HARMLESS = BOOKKEEPING_FIELDS | {
    *("model", "input", "instructions", "max_output_tokens", "temperature", "top_p", "reasoning", "truncation"),
    *("previous_response_id", "conversation", "background", "parallel_tool_calls", "stream_options"),
}


class _NamedEventStream(EventStream):
    """This API names and numbers each event, and has no `[DONE]`."""

    last_event = b""
    _count = 0

    def encode(self, data: bytes) -> bytes:
        return self._name(data) + encode_event(data)

    def encode_pieces(self, parts: Iterator[bytes]) -> Iterator[bytes]:
        first = next(parts)
        return chain([self._name(first)], super().encode_pieces(chain([first], parts)))

    def encode_error(self, error: ApiError) -> bytes:
        body = error.body()
        return self.encode(orjson.dumps(body["error"] | body | {"type": "error", "sequence_number": self._count}))

    def _name(self, data: bytes) -> bytes:
        self._count += 1
        return b"event: %s\n" % _type_of(data).encode()


async def responses(request: Request) -> Response:
    context = context_of(request)
    head = await context.parse(ResponsesHead.from_json)
    if (head.model_extra or {}).get("field_probabilities"):
        raise InvalidRequest("field_probabilities", "is only for chat")
    has_server = request.app.state.forward is not None
    if head.looks_up and not context.models.backend_for(context.caller).may_store_responses:
        raise _no_store(head.looks_up)
    if has_server and head.logprobs_param is None:
        try:
            return await _relay(head, context)
        except ApiError as error:
            if error.status != 404 or head.looks_up:
                raise
        has_server = False  # it lacks the route; or the model, which the registry will say

    asked = await context.parse(ResponsesRequest.from_json)
    if (stored := asked.needs_server) is not None:
        if not has_server:
            raise _no_store(stored)
        _accept_servers_values(stored, context)
        return await _relay(head, context)
    try:
        return await _write(asked, context)
    except ApiError as error:
        error.param = error.param or ("input" if error.code == ErrorCode.CONTEXT_LENGTH_EXCEEDED else None)
        in_own_terms(error)
        raise


def _no_store(field: str) -> Unsupported:
    problem = f"The backend has no store, files or tools of its own, which {field} needs"
    return Unsupported(Clause.R4, problem, "Leave it out", param=field)


def _accept_servers_values(field: str, context: RequestContext) -> None:
    if not context.policy.allows_scoring:
        raise refusals.scoring_is_off(Clause.V1, field)
    if not context.policy.marks_inexact:
        problem = f"Only the server can answer {field}, and its logprobs cannot be vouched for"
        raise Unsupported(Clause.R4, problem, "Leave it out, or ask for no logprobs", param=field)
    context.caller.mark(Clause.V1)


async def _write(asked: ResponsesRequest, context: RequestContext) -> Response:
    chat = await offload(4 * len(context.body), asked.as_chat)
    if chat.logprobs:
        pipeline.apply_ids_default(chat, context.policy)
    prepared = await pipeline.prepare(chat, context)
    (choice,) = pipeline.choices(prepared, in_slices=True)
    return await write_response(asked, chat, prepared, choice)


async def write_response(
    asked: ResponsesRequest, chat: ChatRequest, prepared: pipeline.Prepared, choice: Chunks
) -> Response:
    vocabulary, caller = prepared.model.vocabulary, prepared.caller
    renderer = ResponseRenderer(asked, chat, vocabulary, chat.model or caller.model)
    headers = plan_headers(prepared.plan.mode, prepared.plan.repairs)
    if chat.stream:
        return await _NamedEventStream.open(_events(prepared, choice, renderer), headers | {TIMING_HEADER: "with-text"})

    async with aclosing(choice):
        chunks = [chunk async for chunk in choice]

    def render() -> None:
        for chunk in chunks:
            renderer.advance(chunk)
        renderer.finish(chunks[-1], closing_fields(caller, prepared.names_weights))

    await offload(size_of_entries(sum(len(chunk.entries) for chunk in chunks), 1), render)
    return written_response(pieces.write(renderer.response()), headers)


async def _events(prepared: pipeline.Prepared, choice: Chunks, renderer: ResponseRenderer) -> Batches:
    """An item's last events repeat its entries, so all are kept, and none may trail its text."""
    caller = prepared.caller
    async with aclosing(choice):
        async for chunk in choice:
            await caller.memory.use(cost_of_entries(len(chunk.entries), prepared.request.listed))
            renderer.advance(chunk)
            if chunk.finish:
                renderer.finish(chunk, closing_fields(caller, prepared.names_weights))
            for written in map(pieces.write, renderer.take_events()):
                yield [written] if isinstance(written, bytes) else written


async def _relay(head: ResponsesHead, context: RequestContext) -> Response:
    caller, headers = context.caller, {REPAIRS_HEADER: NO_REPAIRS}
    refusals.check_passed_fields(head.model_extra or {}, _HARMLESS, context.policy)
    backend, body = context.models.backend_for(caller), await body_for_upstream(context)
    if head.stream:
        batches = backend.forward_stream(paths.RESPONSES, body, caller)
        return await _NamedEventStream.open(_until_the_end(batches, caller), headers)
    return written_response(flagged(await backend.forward(paths.RESPONSES, body, caller), caller), headers)


async def _until_the_end(batches: AsyncGenerator[list[bytes], None], caller: Caller) -> Batches:
    async with aclosing(batches):
        async for given in batches:
            batch = [_without_key(data, caller) for data in given]
            if _type_of(batch[-1]) in _LAST_EVENTS:
                yield [*batch[:-1], bytes(flagged(batch[-1], caller))]
                return
            yield batch
    raise UpstreamFault("The upstream's stream ended before it was complete.")


def _without_key(data: bytes, caller: Caller) -> bytes:
    is_failure = (b"error" in data or b"failed" in data) and _type_of(data) in _FAILURES
    return without_key(orjson.dumps(document_of(data)).decode(), caller.authorization).encode() if is_failure else data


def _type_of(data: bytes) -> str:
    if leading := _LEADING_TYPE.match(data):
        return leading[1].decode()
    kind = document_of(data).get("type")
    return kind if isinstance(kind, str) and kind.isprintable() else "message"
