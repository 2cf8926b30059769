"""Prompts that end unusually: with an assistant's message, open or closed, or with no new turn (C6).

Servers get these wrong, each in its own way, but only they know how they spell tools and what their launch adds to
the template's variables. So the server renders the conversation up to its last usual point, and the model's template
gives the rest.
"""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any

import orjson

from logparity_adapters.tokenizing.template import ChatTemplate
from logparity_contract.backend import Detail, Driver, Job
from logparity_contract.caller import Caller
from logparity_contract.clauses import Clause
from logparity_contract.entries import Json
from logparity_contract.errors import Unsupported
from logparity_contract.formats import REASONING_FIELDS, ReplyFormat
from logparity_contract.prompt import Prompt, shared_length
from logparity_contract.requests import begun_text
from logparity_contract.vocabulary import Vocabulary

ENDING_FLAGS = ("continue_final_message", "add_generation_prompt")
_OVERLAP = 12  # characters before the joint, on which both renderings must agree
_LAUNCH_DEFAULTS: tuple[Json, ...] = ({}, {"enable_thinking": False}, {"enable_thinking": True})


def template_variables(fields: Mapping[str, Any]) -> Json:
    """`chat_template_kwargs`, with `reasoning_effort` passed on as vLLM passes it."""
    effort = fields.get("reasoning_effort")
    implied = {} if effort is None else {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    return implied | dict(fields.get("chat_template_kwargs", {}))


def before_final_turn(messages: list[Json]) -> list[Json]:
    end = len(messages)
    while end and messages[end - 1]["role"] == "assistant":
        end -= 1
    return messages[:end]


async def render_ending(
    fields: Mapping[str, Any], template: ChatTemplate | None, on_server: Callable[[Json], Awaitable[str]]
) -> str:
    if template is None:
        raise unknown_ending()
    messages = [_as_templates_read(message) for message in fields["messages"]]
    asked = {**fields, "messages": messages, "chat_template_kwargs": template_variables(fields)}
    if not (count := len(before_final_turn(messages))):
        return template.render(asked)

    usual = {name: value for name, value in fields.items() if name not in ENDING_FLAGS}
    served = await on_server(usual | {"messages": fields["messages"][:count]})
    for defaults in _LAUNCH_DEFAULTS:
        variables = {"chat_template_kwargs": defaults | asked["chat_template_kwargs"]}
        before = template.render(usual | variables | {"messages": messages[:count]})
        wanted = template.render(asked | variables)
        joint = max(0, shared_length(before, wanted) - _OVERLAP)
        if served.endswith(before[joint:]):
            return served.removesuffix(before[joint:]) + wanted[joint:]
    raise unknown_ending()


async def continued_by_format(
    fields: Mapping[str, Any], found: ReplyFormat, driver: Driver, vocabulary: Vocabulary, caller: Caller
) -> Prompt:
    """For a server that renders without a template: its generation prompt, and then the answer as it was begun."""
    *earlier, last = fields["messages"]
    is_only_text = last["role"] == "assistant" and not any(map(last.get, (*REASONING_FIELDS, "tool_calls")))
    if not (earlier and is_only_text and fields.get("continue_final_message")):
        raise unknown_ending()
    usual = {name: value for name, value in fields.items() if name not in ENDING_FLAGS}
    asking = await driver.encode_chat(usual | {"messages": earlier}, caller)
    if (text := found.up_to_answer(asking.text)) is None:
        raise unknown_ending()
    return await driver.with_other_end(asking, text + begun_text(fields), vocabulary, caller)


def _as_templates_read(message: Json) -> Json:
    message = message | {"content": message.get("content") or ""}
    if "reasoning" in message:
        message.setdefault("reasoning_content", message["reasoning"])
    with suppress(LookupError, TypeError, ValueError):  # the template or the server will name the fault
        message["tool_calls"] = [
            call | {"function": call["function"] | {"arguments": orjson.loads(call["function"]["arguments"])}}
            for call in message["tool_calls"]
        ]
    return message


def unknown_ending() -> Unsupported:
    problem = "The backend cannot be made to read the end of this conversation as its template does"
    return Unsupported(Clause.C6, problem, "End with a user's message, or use /v1/completions", param="messages")


def miss_ending(job: Job, caller: Caller) -> None:
    """For a route that reads the ending in its own way."""
    miss_prompt(unknown_ending(), job, caller)


def miss_prompt(refusal: Unsupported, job: Job, caller: Caller) -> None:
    """Without logprobs, the reply is as good as the bare server's."""
    if job.detail is Detail.TEXT:
        caller.mark(Clause.C6)
    else:
        caller.miss(refusal)


def continuable(body: Json) -> Json:
    """vLLM and llama.cpp refuse to continue a message unless their default generation prompt is turned off too."""
    return {"add_generation_prompt": False} | body if body.get("continue_final_message") else body
