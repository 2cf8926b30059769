"""vLLM's chat of several conversations, whose reply has one choice for each."""

from typing import Any

import orjson
from starlette.requests import Request
from starlette.responses import Response

from logparity_contract.entries import Json
from logparity_contract.errors import InvalidRequest
from logparity_contract.fields import field_for_values, first_set
from logparity_contract.memory import cost_of_parsing
from logparity_contract.offload import offload
from logparity_contract.requests import MAX_CHOICES, ChatRequest
from logparity_proxy.generation import pipeline
from logparity_proxy.routes import native
from logparity_proxy.routes.completions.writer import ReplyWriter
from logparity_proxy.web.context import context_of
from logparity_proxy.web.responses import plan_headers, written_response


async def batch(request: Request) -> Response:
    context = context_of(request)
    document = await context.parse(dict)
    if field_for_values(document) is None:
        return await native.answer(request)
    listed = _listed(document)
    shared = await offload(len(context.body), orjson.dumps, document | {"messages": None})
    await context.caller.memory.use(len(listed) * cost_of_parsing(shared))  # each conversation gets its own copy
    conversations = await offload(4 * len(context.body), _conversations, document, listed)
    for asked in conversations:
        pipeline.apply_ids_default(asked, context.policy)
    first, *others = every = [await pipeline.prepare(asked, context) for asked in conversations]
    writer = await ReplyWriter.open(first, context.policy)
    for prepared in others:
        writer.add_conversation(prepared)
    repairs = dict.fromkeys(repair for prepared in every for repair in prepared.plan.repairs)
    return written_response(await writer.whole(), plan_headers(first.plan.mode, tuple(repairs)))


def _listed(document: Json) -> list[Any]:
    asks_of_prompt = document.get("prompt_logprobs") is not None
    if name := "prompt_logprobs" if asks_of_prompt else first_set(document, ("n", "stream", "field_probabilities")):
        raise InvalidRequest(name, "is not for a batch of conversations")
    listed = document.get("messages")
    if not (isinstance(listed, list) and 1 <= len(listed) <= MAX_CHOICES):
        raise InvalidRequest("messages", f"must be a list of 1 to {MAX_CHOICES} conversations")
    return listed


def _conversations(document: Json, listed: list[Any]) -> list[ChatRequest]:
    return [ChatRequest.from_json(document | {"messages": messages}) for messages in listed]
