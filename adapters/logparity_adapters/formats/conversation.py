"""Hands OpenAI's messages and tools to a chat template, in the shapes that it reads (C6)."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from logparity_adapters.tokenizing.endings import template_variables
from logparity_adapters.tokenizing.template import ChatTemplate
from logparity_contract.entries import Json
from logparity_contract.errors import InvalidRequest
from logparity_contract.formats import REASONING_FIELDS


@dataclass(frozen=True, slots=True, kw_only=True)
class Renderer:
    template: ChatTemplate
    tool_template: ChatTemplate  # some models have another one for requests with tools
    thought_field: str = REASONING_FIELDS[0]  # under which the template looks for an earlier thought
    decodes_arguments: bool = True  # most templates take an object where OpenAI has a string

    def render(self, fields: Mapping[str, Any]) -> str:
        if not isinstance(fields.get("reasoning_effort", ""), str):
            raise InvalidRequest("reasoning_effort", "must be a string")
        tools = fields.get("tools") or None
        messages = [self._message(message, f"messages[{at}]") for at, message in enumerate(fields["messages"])]
        shaped = {**fields, "messages": messages, "tools": tools, "chat_template_kwargs": template_variables(fields)}
        return (self.tool_template if tools else self.template).render(shaped)

    def _message(self, given: Json, param: str) -> Json:
        # Clients send a reply back with its nulls, and templates ask only whether a key is there.
        message = {"content": ""} | {name: value for name, value in given.items() if value is not None}
        if thought := next(filter(None, map(message.get, REASONING_FIELDS)), None):
            if not isinstance(thought, str):
                raise InvalidRequest(param, "has reasoning that is not a string")
            message[self.thought_field] = thought
        if calls := message.pop("tool_calls", None):
            if not (isinstance(calls, list) and all(map(_is_call, calls))):
                raise InvalidRequest(
                    f"{param}.tool_calls", "must list calls, each with a function's name and arguments"
                )
            message["tool_calls"] = list(map(_decoded, calls)) if self.decodes_arguments else calls
        return message


def _is_call(call: Any) -> bool:
    match call:
        case {"function": {"name": str(), "arguments": str() | dict()}}:
            return True
    return False


def _decoded(call: Json) -> Json:
    """Arguments that are no JSON object stay as the model wrote them."""
    with suppress(TypeError, ValueError, RecursionError):
        if isinstance(arguments := json.loads(call["function"]["arguments"] or "{}"), dict):
            json.dumps(arguments, ensure_ascii=False).encode()  # half a surrogate pair could not be tokenized
            return call | {"function": call["function"] | {"arguments": arguments}}
    return call
