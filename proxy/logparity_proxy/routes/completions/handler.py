"""Chat and legacy completions: relayed where they ask for no values, and otherwise rebuilt."""

from starlette.requests import Request
from starlette.responses import Response

from logparity_contract import paths
from logparity_contract.entries import Json
from logparity_contract.errors import ApiError, ErrorCode
from logparity_contract.offload import offload
from logparity_contract.requests import ChatRequest, CompletionRequest, GenerationRequest
from logparity_proxy.generation import pipeline
from logparity_proxy.routes.completions.writer import ReplyWriter
from logparity_proxy.routes.relaying import relayed
from logparity_proxy.web.context import RequestContext, context_of
from logparity_proxy.web.responses import TIMING_HEADER, EventStream, plan_headers, written_response


async def chat(request: Request) -> Response:
    return await _complete(paths.CHAT, ChatRequest, context_of(request))


async def legacy(request: Request) -> Response:
    return await _complete(paths.COMPLETIONS, CompletionRequest, context_of(request))


async def _complete(path: str, kind: type[GenerationRequest], context: RequestContext) -> Response:
    document, relay = await context.parse(dict), context.models.relay
    if "request_id" in document and "x-request-id" not in context.headers:
        context.caller.request_id = None  # vLLM would take the header in place of the field

    def validate(fields: Json) -> GenerationRequest:
        return kind.from_json(relay.in_common_terms(path, fields) if relay else fields)

    try:
        if (response := await relayed(path, document, validate, context)) is not None:
            return response
        return await _rebuild(await offload(4 * len(context.body), validate, document), context)
    except ApiError as error:
        if error.code == ErrorCode.CONTEXT_LENGTH_EXCEEDED:
            error.param = error.param or _limit_beyond_context(document, context) or kind.input_field
        raise


def _limit_beyond_context(document: Json, context: RequestContext) -> str | None:
    """Servers say that a request is too long, and few say which part. No prompt could fit beside such a limit."""
    name = "max_completion_tokens" if document.get("max_completion_tokens") else "max_tokens"
    watch, limit = context.models.probed(context.caller.model, context.caller), document.get(name)
    if watch is None or watch.model.profile.tokens.caps_replies or not isinstance(limit, int | float):
        return None
    return name if limit >= watch.model.profile.context_length else None


async def _rebuild(asked: GenerationRequest, context: RequestContext) -> Response:
    pipeline.apply_ids_default(asked, context.policy)
    prepared = await pipeline.prepare(asked, context)
    return await write_reply(prepared, await ReplyWriter.open(prepared, context.policy))


async def write_reply(prepared: pipeline.Prepared, writer: ReplyWriter) -> Response:
    headers = plan_headers(prepared.plan.mode, writer.repairs)
    if prepared.request.stream:
        return await EventStream.open(writer.events(), headers | {TIMING_HEADER: prepared.plan.timing})
    return written_response(await writer.whole(), headers)
