"""OpenAI's fields and messages in Ollama's native form, and its messages in OpenAI's."""

import uuid
from collections.abc import Mapping
from typing import Any

import orjson

from logparity_adapters.common.server import json_schema_of
from logparity_contract.caller import Caller
from logparity_contract.clauses import Clause
from logparity_contract.entries import Json
from logparity_contract.errors import InvalidRequest, Unsupported
from logparity_contract.sampling import BOOKKEEPING_FIELDS, ENDING_FIELDS, NEUTRAL_SAMPLING

_OPTION_NAMES = {name: name for name in (*NEUTRAL_SAMPLING, "seed", "stop", "typical_p")} | {
    "repetition_penalty": "repeat_penalty",
    "max_tokens": "num_predict",
}
_THINKING_FIELDS = ("reasoning", "reasoning_effort", "chat_template_kwargs")
# OpenAI's scale is longer than Ollama's.
_NEAREST_EFFORTS = {"minimal": "low", "xhigh": "max", "ultra": "max"}
_CHAT_FIELDS = {"messages", "tools", "tool_choice", "continue_final_message", *_THINKING_FIELDS}
_TRANSLATED = _OPTION_NAMES.keys() | _CHAT_FIELDS | {"response_format", "add_special_tokens", "stop_token_ids"}
PLAIN_CHAT_FIELDS = frozenset(
    {*_OPTION_NAMES, *BOOKKEEPING_FIELDS, *ENDING_FIELDS, "messages", "response_format", "logit_bias", "keep_alive"}
    | {"continue_final_message", *_THINKING_FIELDS}
)
# These would change the prompt or the sampler, past our checks.
NATIVE_FIELDS = frozenset({"options", "raw", "template", "system", "context", "images", "format", "truncate", "shift"})
# Ollama's own OpenAI routes take these, and we cannot: each with the cause.
_OUT_OF_REACH = {
    "suffix": "The backend reads a suffix only through the model's template, and a completion is given no template",
    "_debug_render_only": "The backend generates nothing under _debug_render_only, so there is no reply to give",
}


def check_reach(fields: Mapping[str, Any], caller: Caller) -> None:
    for name, problem in _OUT_OF_REACH.items():
        if fields.get(name):
            caller.miss(Unsupported(Clause.F1, problem, "Leave it out", param=name))


def request_body(fields: Mapping[str, Any]) -> Json:
    options: Json = {"stop": []} | {
        _OPTION_NAMES[name]: value for name, value in fields.items() if name in _OPTION_NAMES
    }
    if options.get("top_k") == -1:
        options["top_k"] = 0
    if "seed" in fields:
        options["seed"] = fields["seed"] % (2**31 - 1)
    body = {name: value for name, value in fields.items() if name not in _TRANSLATED and name not in _OUT_OF_REACH}
    if "response_format" in fields:
        body["format"] = json_schema_of(fields["response_format"])
    return body | {"options": options}


def conversation(fields: Mapping[str, Any]) -> Json:
    messages = fields["messages"]
    body: Json = {"messages": [_native_message(message, messages) for message in messages]}
    if "tools" in fields and fields.get("tool_choice") != "none":
        body["tools"] = fields["tools"]
    if effort := effort_of(fields):
        body["think"] = effort != "none" and _NEAREST_EFFORTS.get(effort, effort)
    variables = fields.get("chat_template_kwargs", {})
    if variables.keys() - {"enable_thinking"}:
        problem = "The backend's templates take no variable but enable_thinking"
        raise Unsupported(Clause.F1, problem, "Leave out the others", param="chat_template_kwargs")
    if variables.get("enable_thinking") is False:
        body["think"] = False
    return body


def effort_of(fields: Mapping[str, Any]) -> str | None:
    """As on Ollama's own OpenAI route, the object wins, even an empty one."""
    match fields.get("reasoning"):
        case None:
            param, effort = "reasoning_effort", fields.get("reasoning_effort")
        case dict(reasoning):
            param, effort = "reasoning.effort", reasoning.get("effort")
        case _:
            raise InvalidRequest("reasoning", "must be an object")
    if effort is not None and not isinstance(effort, str):
        raise InvalidRequest(param, "must be a string")
    return effort


def _native_message(message: Json, messages: list[Json]) -> Json:
    parts = message.get("content") or ""
    parts = [{"type": "text", "text": parts}] if isinstance(parts, str) else parts
    native: Json = {name: message[name] for name in ("role", "tool_call_id") if name in message}
    native["content"] = "\n\n".join(part["text"] for part in parts if part["type"] == "text")
    if reasoning := message.get("reasoning") or message.get("reasoning_content"):
        native["thinking"] = reasoning
    try:
        if message["role"] == "tool":
            native["tool_name"] = message.get("name") or _called_name(message.get("tool_call_id"), messages)
        native["images"] = [_media(part) for part in parts if part["type"] != "text"]
        native["tool_calls"] = [
            {
                "id": call.get("id"),
                "function": call["function"] | {"arguments": orjson.loads(call["function"]["arguments"])},
            }
            for call in message.get("tool_calls") or ()
        ]
    except (LookupError, TypeError, ValueError, AttributeError):
        problem = "Ollama takes images only as base64 data URLs, audio as base64, and calls with JSON arguments"
        raise InvalidRequest("messages", problem) from None
    return {name: value for name, value in native.items() if value != []}


def _called_name(call_id: object, messages: list[Json]) -> str:
    """Some templates name the function in a tool's result."""
    calls = (call for message in reversed(messages) for call in message.get("tool_calls") or ())
    return next((call["function"]["name"] for call in calls if call.get("id") == call_id), "")


def _media(part: Json) -> str:
    if part["type"] == "input_audio":
        return str(part["input_audio"]["data"])
    image = part["image_url"]
    _, data = (image if isinstance(image, str) else image["url"]).split(";base64,")
    return str(data)


def openai_message(native: Json, calls_before: int | None) -> Json:
    """A whole message, or with `calls_before` a delta."""
    message = {"role": "assistant", "content": native.get("content", "")}
    if native.get("thinking"):
        message["reasoning"] = native["thinking"]
    for index, call in enumerate(native.get("tool_calls") or (), calls_before or 0):
        function = {"name": call["function"]["name"], "arguments": orjson.dumps(call["function"]["arguments"]).decode()}
        place = {} if calls_before is None else {"index": index}
        listed = {"id": call.get("id") or f"call_{uuid.uuid4().hex[:8]}", "type": "function", "function": function}
        message.setdefault("tool_calls", []).append(listed | place)
    return message
