"""OpenAI's fields and messages in Ollama's native form, and its messages in OpenAI's."""

import uuid
from collections.abc import Mapping
from typing import Any

import orjson

from logparity_adapters.common.server import json_schema_of
from logparity_contract.clauses import Clause
from logparity_contract.entries import Json
from logparity_contract.errors import InvalidRequest, Unsupported
from logparity_contract.influences import BOOKKEEPING_FIELDS, ENDING_FIELDS, NEUTRAL_SAMPLING

_OPTION_NAMES = {name: name for name in (*NEUTRAL_SAMPLING, "seed", "stop")} | {
    "repetition_penalty": "repeat_penalty",
    "max_tokens": "num_predict",
}
_THINKING_FIELDS = ("reasoning_effort", "chat_template_kwargs")
_CHAT_FIELDS = {"messages", "tools", "tool_choice", "continue_final_message", *_THINKING_FIELDS}
_TRANSLATED = _OPTION_NAMES.keys() | _CHAT_FIELDS | {"response_format", "add_special_tokens", "stop_token_ids"}
PLAIN_CHAT_FIELDS = frozenset(
    {*_OPTION_NAMES, *BOOKKEEPING_FIELDS, *ENDING_FIELDS, "messages", "response_format", "logit_bias", "keep_alive"}
    | {"continue_final_message", *_THINKING_FIELDS}
)
# These would change the prompt or the sampler, past our checks.
NATIVE_FIELDS = frozenset(
    {"options", "raw", "template", "system", "context", "images", "format", "truncate", "shift", "_debug_render_only"}
)
# Otherwise the server cuts a long prompt, or a long reply's context, and does not say so.
_WHOLE_CONTEXT = {"truncate": False, "shift": False}


def request_body(fields: Mapping[str, Any]) -> Json:
    options: Json = {"stop": []} | {
        _OPTION_NAMES[name]: value for name, value in fields.items() if name in _OPTION_NAMES
    }
    if options.get("top_k") == -1:
        options["top_k"] = 0
    if "seed" in fields:
        options["seed"] = fields["seed"] % (2**31 - 1)
    body = {name: value for name, value in fields.items() if name not in _TRANSLATED}
    if "response_format" in fields:
        body["format"] = json_schema_of(fields["response_format"])
    return body | _WHOLE_CONTEXT | {"options": options}


def conversation(fields: Mapping[str, Any]) -> Json:
    body = _WHOLE_CONTEXT | {"messages": [_native_message(message) for message in fields["messages"]]}
    if "tools" in fields and fields.get("tool_choice") != "none":
        body["tools"] = fields["tools"]
    if "reasoning_effort" in fields:
        body["think"] = fields["reasoning_effort"] != "none" and fields["reasoning_effort"]
    variables = fields.get("chat_template_kwargs", {})
    if variables.keys() - {"enable_thinking"}:
        problem = "The backend's templates take no variable but enable_thinking"
        raise Unsupported(Clause.F1, problem, "Leave out the others", param="chat_template_kwargs")
    if variables.get("enable_thinking") is False:
        body["think"] = False
    return body


def _native_message(message: Json) -> Json:
    parts = message.get("content") or ""
    parts = [{"type": "text", "text": parts}] if isinstance(parts, str) else parts
    native: Json = {name: message[name] for name in ("role", "tool_call_id") if name in message}
    native["content"] = "\n\n".join(part["text"] for part in parts if part["type"] == "text")
    if reasoning := message.get("reasoning") or message.get("reasoning_content"):
        native["thinking"] = reasoning
    try:
        native["images"] = [_image(part) for part in parts if part["type"] != "text"]
        native["tool_calls"] = [
            {
                "id": call.get("id"),
                "function": call["function"] | {"arguments": orjson.loads(call["function"]["arguments"])},
            }
            for call in message.get("tool_calls") or ()
        ]
    except (LookupError, TypeError, ValueError, AttributeError):
        problem = "Ollama takes images only as base64 data URLs, and tool calls only with JSON arguments"
        raise InvalidRequest("messages", problem) from None
    return {name: value for name, value in native.items() if value != []}


def _image(part: Json) -> str:
    _, data = part["image_url"]["url"].split(";base64,")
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
