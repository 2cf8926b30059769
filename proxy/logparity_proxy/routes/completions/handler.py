"""Chat and legacy completions: relayed where the server's own reply is right, and otherwise rebuilt."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

import orjson
from starlette.requests import Request
from starlette.responses import Response

from logparity_contract import paths
from logparity_contract.backend import Caller
from logparity_contract.entries import Json
from logparity_contract.errors import ApiError, ErrorCode, NoTokenizer
from logparity_contract.requests import ChatRequest, CompletionRequest, GenerationRequest
from logparity_proxy.generation import pipeline
from logparity_proxy.planning.plan import Strategy
from logparity_proxy.planning.planner import needs_no_profile
from logparity_proxy.planning.without_tokenizer import fields_to_relay
from logparity_proxy.routes.completions.writer import ReplyWriter
from logparity_proxy.routes.passthrough import marked
from logparity_proxy.web.context import RequestContext, context_of
from logparity_proxy.web.responses import TIMING_HEADER, Batches, EventStream, plan_headers, written_response


async def chat(request: Request) -> Response:
    context = context_of(request)
    return await _complete(await _parse(ChatRequest, context), context)


async def legacy(request: Request) -> Response:
    context = context_of(request)
    return await _complete(await _parse(CompletionRequest, context), context)


async def _parse(kind: type[GenerationRequest], context: RequestContext) -> GenerationRequest:
    asked = await context.parse(kind.from_json)
    pipeline.apply_ids_default(asked, context.policy)
    return asked


async def _complete(asked: GenerationRequest, context: RequestContext) -> Response:
    try:
        if isinstance(asked, ChatRequest) and _goes_unprobed(asked, context):
            context.caller.model = (await context.models.info(asked.model, context.caller)).name
            fields = asked.job_fields() | {"model": context.caller.model}
            return await _relay(asked, fields, context, _unrepaired(asked, context))
        try:
            prepared = await pipeline.prepare(asked, context)
        except NoTokenizer:
            if (body := await _body_without_tokenizer(asked, context)) is None:
                raise
            return await _relay(asked, body, context, _unrepaired(asked, context))
        headers = plan_headers(prepared.plan.mode, prepared.plan.repairs)
        if prepared.plan.strategy is Strategy.RELAY:
            return await _relay(asked, _relayed_fields(prepared), context, headers)
        writer = await ReplyWriter.open(prepared)
        if asked.stream:
            return await EventStream.open(writer.events(), headers | {TIMING_HEADER: prepared.plan.timing})
        return written_response(await writer.whole(), headers)
    except ApiError as error:
        if error.code == ErrorCode.CONTEXT_LENGTH_EXCEEDED:
            error.param = error.param or asked.input_field
        raise


def _goes_unprobed(asked: ChatRequest, context: RequestContext) -> bool:
    is_probed = context.models.probed(asked.model, context.caller) is not None
    return not is_probed and needs_no_profile(asked, context.policy, context.models.relays_unprobed)


async def _body_without_tokenizer(asked: GenerationRequest, context: RequestContext) -> Json | None:
    caller = context.caller
    if (fields := fields_to_relay(asked, context.policy, caller)) is None:
        return None
    caller.model = (await context.models.info(asked.model, caller)).name
    return context.models.backend_for(caller).without_tokenizer(fields | {"model": caller.model}, caller)


def _unrepaired(asked: GenerationRequest, context: RequestContext) -> dict[str, str]:
    return plan_headers(asked.logprobs_mode or context.policy.mode, ())


async def _relay(asked: GenerationRequest, fields: Json, context: RequestContext, headers: dict[str, str]) -> Response:
    caller = context.caller
    backend = context.models.backend_for(caller)
    path = paths.COMPLETIONS if isinstance(asked, CompletionRequest) else paths.CHAT
    if not asked.stream:
        return written_response(marked(await backend.relay(path, orjson.dumps(fields), caller), caller), headers)
    fields["stream"] = True
    if asked.stream_options is not None:
        fields["stream_options"] = asked.stream_options.model_dump(exclude_none=True)
    batches = backend.relay_stream(path, orjson.dumps(fields), caller)
    return await EventStream.open(_each_marked(batches, caller) if caller.inexact else batches, headers)


async def _each_marked(batches: AsyncGenerator[list[bytes], None], caller: Caller) -> Batches:
    """Any of a server's events may turn out to be its last."""
    async with aclosing(batches):
        async for batch in batches:
            yield [bytes(marked(data, caller)) for data in batch]


def _relayed_fields(prepared: pipeline.Prepared) -> Json:
    asked = prepared.request
    fields = prepared.model.driver.defuse({**prepared.plan.fields, "model": prepared.caller.model})
    if asked.n > 1:
        fields["n"] = asked.n
    if isinstance(asked, CompletionRequest):
        # As ids, so that no server adds a start token that the text already has (T4).
        ids = [prompt.ids for prompt in prepared.prompts]
        fields["prompt"] = ids[0] if len(ids) == 1 else ids
    return fields
