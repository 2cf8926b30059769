"""An agent's routes. Each reads its API's request as a chat, has it recorded as a turn, and writes the reply."""

from collections.abc import Awaitable, Callable
from functools import partial

from starlette.requests import Request
from starlette.responses import Response

from logparity_contract import paths
from logparity_contract.backend import Chunks, Model
from logparity_contract.clauses import Clause
from logparity_contract.entries import Json
from logparity_contract.errors import ApiError, ErrorCode, Unsupported, quoted
from logparity_contract.offload import offload
from logparity_contract.requests import ChatRequest
from logparity_proxy.generation import pipeline, prompts
from logparity_proxy.routes.completions.handler import write_reply
from logparity_proxy.routes.completions.writer import ReplyWriter
from logparity_proxy.routes.messages.rendering import write_message
from logparity_proxy.routes.messages.request import MessagesRequest
from logparity_proxy.routes.responses.handler import write_response
from logparity_proxy.routes.responses.request import ResponsesRequest, in_own_terms
from logparity_proxy.routes.trajectories.access import as_its_owner, store_of
from logparity_proxy.trajectories.history import digest
from logparity_proxy.trajectories.recording import Recording
from logparity_proxy.web.context import RequestContext, context_of
from logparity_proxy.web.responses import JsonResponse

Write = Callable[[pipeline.Prepared, list[Chunks]], Awaitable[Response]]


async def chat(request: Request) -> Response:
    context = context_of(request)
    relay = context.models.relay

    def read(fields: Json) -> ChatRequest:
        return ChatRequest.from_json(relay.in_common_terms(paths.CHAT, fields) if relay else fields)

    async def write(prepared: pipeline.Prepared, choices: list[Chunks]) -> Response:
        return await write_reply(prepared, await ReplyWriter.open(prepared, context.policy, choices))

    asked = await context.parse(read)
    pipeline.apply_ids_default(asked, context.policy)
    return await _take_turn(request, asked, write)


async def responses(request: Request) -> Response:
    context = context_of(request)
    asked = await context.parse(_response_request)
    chat = await offload(4 * len(context.body), asked.as_chat)
    if chat.logprobs:
        pipeline.apply_ids_default(chat, context.policy)

    async def write(prepared: pipeline.Prepared, choices: list[Chunks]) -> Response:
        return await write_response(asked, chat, prepared, choices[0])

    try:
        return await _take_turn(request, chat, write, in_slices=chat.logprobs)
    except ApiError as error:
        in_own_terms(error)
        raise


def _response_request(document: Json) -> ResponsesRequest:
    """The trajectory is the store here. It has each thought, so one that comes back without its text is no loss."""
    asked = ResponsesRequest.from_json(document | {"store": None})
    asked.drop_sealed_thoughts()
    if field := asked.needs_server or ("field_probabilities" if document.get("field_probabilities") else None):
        remedy = "Leave it out, and send the whole conversation with function tools"
        raise Unsupported(Clause.R4, f"A trajectory's response cannot have {field}", remedy, param=field)
    return asked


async def messages(request: Request) -> Response:
    asked, _ = await _message_request(context_of(request))
    return await _take_turn(request, asked, write_message)


async def count_tokens(request: Request) -> Response:
    """Of the prompt that the template makes. A turn's may have a few more, with the thoughts that a client drops."""
    context = context_of(request)
    asked, model = await _message_request(context)
    await prompts.check_messages(asked.messages, model, context.caller)
    prompt = await model.driver.encode_chat(asked.job_fields(), context.caller)
    return JsonResponse({"input_tokens": len(prompt.ids)})


async def _message_request(context: RequestContext) -> tuple[ChatRequest, Model]:
    """Agents send an effort unasked, and to Anthropic it is a hint. So a model that has no use for one takes it too."""
    asked = await context.parse(lambda document: MessagesRequest.from_json(document).as_chat())
    model = await context.models.model(asked.model, context.caller)
    if asked.model_extra and "reasoning_effort" in model.profile.routes.ignored_fields:
        asked.model_extra.pop("reasoning_effort", None)
    return asked, model


async def unrecorded(request: Request) -> Response:
    store_of(request)
    problem = f"A trajectory has no route {quoted('/v1/' + request.path_params['rest'])}"
    remedy = f"Its turns go to {paths.CHAT}, {paths.RESPONSES} or {paths.MESSAGES[0]}"
    raise ApiError(404, problem, code=ErrorCode.UNKNOWN_ROUTE, clause=Clause.J1, remedy=remedy)


async def _take_turn(request: Request, asked: ChatRequest, write: Write, *, in_slices: bool = False) -> Response:
    context = context_of(request)
    recording = Recording(store_of(request), asked, context)
    # OpenAI's and Anthropic's SDKs count their attempts.
    key, attempts = context.headers.get("idempotency-key", ""), context.headers.get("x-stainless-retry-count", "0")
    body = await offload(len(context.body) // 8, digest, key.encode(), context.body)
    try:
        await as_its_owner(request, partial(recording.begin, body=body, is_retry=bool(key) or attempts != "0"))
        return await write(*await recording.choices(in_slices=in_slices))
    except BaseException as error:
        recording.give_up(error)
        raise
