"""Chat and legacy completions: relayed where the server's own reply is right, and otherwise rebuilt."""

import orjson
from starlette.requests import Request
from starlette.responses import Response

from logparity_contract import paths
from logparity_contract.entries import Json
from logparity_contract.errors import ApiError, ErrorCode
from logparity_contract.requests import ChatRequest, CompletionRequest, GenerationRequest
from logparity_proxy.generation import pipeline
from logparity_proxy.planning.plan import Strategy
from logparity_proxy.planning.planner import needs_no_profile
from logparity_proxy.routes.completions.writer import ReplyWriter
from logparity_proxy.web.context import RequestContext, context_of
from logparity_proxy.web.responses import TIMING_HEADER, EventStream, plan_headers, written_response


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
            return await _relay(asked, fields, context, plan_headers(asked.logprobs_mode or context.policy.mode, ()))
        prepared = await pipeline.prepare(asked, context)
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


async def _relay(asked: GenerationRequest, fields: Json, context: RequestContext, headers: dict[str, str]) -> Response:
    backend = context.models.backend_for(context.caller)
    path = paths.COMPLETIONS if isinstance(asked, CompletionRequest) else paths.CHAT
    if not asked.stream:
        return written_response(await backend.relay(path, orjson.dumps(fields), context.caller), headers)
    fields["stream"] = True
    if asked.stream_options is not None:
        fields["stream_options"] = asked.stream_options.model_dump(exclude_none=True)
    return await EventStream.open(backend.relay_stream(path, orjson.dumps(fields), context.caller), headers)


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
