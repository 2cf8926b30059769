"""Chat and legacy completions: relayed where the server's own reply is right, and otherwise rebuilt."""

import orjson
from starlette.requests import Request
from starlette.responses import Response

from logparity_contract import paths
from logparity_contract.entries import Json
from logparity_contract.errors import ApiError, ErrorCode
from logparity_contract.requests import ChatRequest, CompletionRequest, GenerationRequest, parse_body
from logparity_proxy.generation import pipeline
from logparity_proxy.generation.writer import ReplyWriter
from logparity_proxy.planning.plan import Strategy
from logparity_proxy.web.context import RequestContext, context_of
from logparity_proxy.web.responses import EventStream, JsonResponse, plan_headers


async def chat(request: Request) -> Response:
    context = context_of(request)
    return await _complete(ChatRequest.from_json(parse_body(context.body)), context)


async def legacy(request: Request) -> Response:
    context = context_of(request)
    return await _complete(CompletionRequest.from_json(parse_body(context.body)), context)


async def _complete(asked: GenerationRequest, context: RequestContext) -> Response:
    try:
        prepared = await pipeline.prepare(asked, context.models, context.policy, context.caller)
        headers = plan_headers(prepared.plan.mode, prepared.plan.repairs)
        if prepared.plan.strategy is Strategy.RELAY:
            return await _relay(prepared, context, headers)
        writer = ReplyWriter(prepared)
        if asked.stream:
            return await EventStream.open(writer.events(), headers)
        return JsonResponse(await writer.whole(), headers=headers)
    except ApiError as error:
        if error.code == ErrorCode.CONTEXT_LENGTH_EXCEEDED:
            error.param = error.param or asked.input_field
        raise


async def _relay(prepared: pipeline.Prepared, context: RequestContext, headers: dict[str, str]) -> Response:
    backend = context.models.backend_for(context.caller)
    path = paths.COMPLETIONS if isinstance(prepared.request, CompletionRequest) else paths.CHAT
    body = orjson.dumps(_relayed_fields(prepared))
    if prepared.request.stream:
        return await EventStream.open(backend.relay_stream(path, body, context.caller), headers)
    return JsonResponse(await backend.relay(path, body, context.caller), headers=headers)


def _relayed_fields(prepared: pipeline.Prepared) -> Json:
    asked = prepared.request
    fields = prepared.model.driver.defuse({**prepared.plan.fields, "model": prepared.caller.model})
    if asked.n > 1:
        fields["n"] = asked.n
    if isinstance(asked, CompletionRequest):
        # As ids, so that no server adds a start token that the text already has (T4).
        ids = [prompt.ids for prompt in prepared.prompts]
        fields["prompt"] = ids[0] if len(ids) == 1 else ids
    if asked.stream:
        fields["stream"] = True
        if asked.stream_options is not None:
            fields["stream_options"] = asked.stream_options.model_dump(exclude_none=True)
    return fields
