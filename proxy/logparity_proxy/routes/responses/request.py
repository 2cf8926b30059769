"""Reads a Responses request as the chat request that means the same (R1), and finds what needs a store (R4)."""

from typing import Any

from pydantic import Field

from logparity_contract.entries import Json
from logparity_contract.errors import ApiError, InvalidRequest, quoted
from logparity_contract.requests import Alternatives, ChatRequest, Shape

LOGPROBS = "message.output_text.logprobs"

# A reply would be wrong without the first of these. The others only make a server keep something.
_LOOKING_UP = ("previous_response_id", "conversation", "prompt", "background")
_STATEFUL = (*_LOOKING_UP, "store", "context_management")
# These change nothing in a reply that is not stored and calls none of the server's own tools.
_WITHOUT_EFFECT = frozenset(
    {"max_tool_calls", "truncation", "stream_options", "background_options", "prompt_cache_options", "storage_routing"}
)
_ONLY_IN_CHAT = ("messages", "n", "logprobs", "prompt_logprobs", "echo", "moderation")
_ROLES = {"user": "user", "assistant": "assistant", "system": "system", "developer": "system"}
_ITEMS = ("message", "reasoning", "function_call", "function_call_output")
_TEXT_PARTS = {"input_text": "text", "output_text": "text", "text": "text", "refusal": "refusal"}
_OWN_NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "response_format": "text.format",
    "verbosity": "text.verbosity",
    "reasoning_effort": "reasoning.effort",
    "logprobs": "include",
}


class ResponsesHead(Shape):
    """As much as decides who answers."""

    stream: bool = False
    include: list[str] = Field(default_factory=list)
    top_logprobs: Alternatives = 0

    @property
    def logprobs_param(self) -> str | None:
        """The field that asks for logprobs, if any does."""
        return "top_logprobs" if self.top_logprobs else "include" if LOGPROBS in self.include else None

    @property
    def looks_up(self) -> str | None:
        """The first field that means nothing to a server without a store."""
        return next(filter((self.model_extra or {}).get, _LOOKING_UP), None)


class ResponsesRequest(ResponsesHead):
    input: Any = None
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: list[Json] = Field(default_factory=list)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    text: Json = Field(default_factory=dict)
    reasoning: Json = Field(default_factory=dict)

    @property
    def needs_server(self) -> str | None:
        """The first part that rests on a server's store, files or own tools."""
        extra = self.model_extra or {}
        found = [name for name in _STATEFUL if extra.get(name)]
        found += [f"tools[{at}]" for at, tool in enumerate(self.tools) if tool.get("type") != "function"]
        items = self.input if isinstance(self.input, list) else []
        found += [f"input[{at}]" for at, item in enumerate(items) if isinstance(item, dict) and _is_stored(item)]
        return found[0] if found else None

    def drop_sealed_thoughts(self) -> None:
        if isinstance(self.input, list):
            self.input = [item for item in self.input if not (isinstance(item, dict) and _is_sealed(item))]

    def as_chat(self) -> ChatRequest:
        extra = self.model_extra or {}
        for name in _ONLY_IN_CHAT:
            if extra.get(name):
                raise InvalidRequest(name, "cannot go with a response that has logprobs, or is written by the proxy")
        fields = {name: value for name, value in extra.items() if name not in (*_STATEFUL, *_WITHOUT_EFFECT)}
        fields |= {"messages": self._messages(), "stream": self.stream}
        if self.logprobs_param:
            fields |= {"logprobs": True, "top_logprobs": self.top_logprobs}
        verbosity = self.text.get("verbosity")
        renamed = {
            "max_tokens": self.max_output_tokens,
            "response_format": _response_format(self.text.get("format")),
            "verbosity": None if verbosity == "medium" else verbosity,
            "reasoning_effort": self.reasoning.get("effort"),
        }
        given = {name: value for name, value in renamed.items() if value is not None}
        return ChatRequest.from_json(fields | given | self._tool_fields())

    def _messages(self) -> list[Json]:
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        if not (items and isinstance(items, list) and all(isinstance(item, dict) for item in items)):
            raise InvalidRequest("input", "must be a string, or a list of one or more items")
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for at, item in enumerate(items):
            _add_item(messages, item, f"input[{at}]")
        return messages

    def _tool_fields(self) -> Json:
        tools = [_function(tool, f"tools[{at}]") for at, tool in enumerate(self.tools)]
        choice = self.tool_choice
        if isinstance(choice, dict):
            if choice.get("type") != "function":
                raise InvalidRequest("tool_choice", "must be none, auto, required or a function")
            choice = _function(choice, "tool_choice")
        fields: Json = {"tools": tools} | ({} if choice == "auto" else {"tool_choice": choice})
        return fields | ({"parallel_tool_calls": False} if tools and not self.parallel_tool_calls else {})


def in_own_terms(error: ApiError) -> None:
    """Renames the field that an error blames, from chat's name to the one that the caller sent."""
    name = (error.param or "").partition("[")[0]
    if error.param and (own := _OWN_NAMES.get(name)):
        if isinstance(error, InvalidRequest):
            error.message = f"{own}: {error.problem}"
        error.param = own


def _is_stored(item: Json) -> bool:
    content = item.get("content")
    parts = [part for part in content if isinstance(part, dict)] if isinstance(content, list) else []
    has_file = any(part.get("type") == "input_file" or part.get("file_id") for part in parts)
    return has_file or _is_sealed(item) or (item.get("type") or "message") not in _ITEMS


def _is_sealed(item: Json) -> bool:
    """Of a thought that comes back without its text."""
    return item.get("type") == "reasoning" and not (item.get("content") or item.get("summary"))


def _add_item(messages: list[Json], item: Json, param: str) -> None:
    match item.get("type") or "message":
        case "reasoning":
            parts = _parts(item.get("content") or item.get("summary"), param)
            thought = "".join(_string(part, "text", param) for part in parts)
            _open_turn(messages, is_past=("reasoning_content", "content", "tool_calls"))["reasoning_content"] = thought
        case "function_call":
            function = {name: _string(item, name, param) for name in ("name", "arguments")}
            call = {"id": _string(item, "call_id", param), "type": "function", "function": function}
            _open_turn(messages, is_past=()).setdefault("tool_calls", []).append(call)
        case "function_call_output":
            output = _content(item.get("output"), f"{param}.output")
            messages.append({"role": "tool", "tool_call_id": _string(item, "call_id", param), "content": output})
        case _:
            role, content = _ROLES.get(_string(item, "role", param)), _content(item.get("content"), f"{param}.content")
            if role is None:
                raise InvalidRequest(f"{param}.role", f"must be one of {', '.join(_ROLES)}")
            if role == "assistant":
                _open_turn(messages, is_past=("content", "tool_calls"))["content"] = content
            else:
                messages.append({"role": role, "content": content})


def _open_turn(messages: list[Json], *, is_past: tuple[str, ...]) -> Json:
    """A thought, an answer and calls are one assistant message. A new one begins if the last has any of `is_past`."""
    if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, is_past)):
        messages.append({"role": "assistant", "content": ""})
    return messages[-1]


def _content(given: Any, param: str) -> str | list[Json]:
    if isinstance(given, str):
        return given
    parts = [_part(part, f"{param}[{at}]") for at, part in enumerate(_parts(given, param))]
    return parts if len(parts) > 1 or (parts and parts[0]["type"] != "text") else "".join(p["text"] for p in parts)


def _parts(given: Any, param: str) -> list[Json]:
    if not (isinstance(given, list) and all(isinstance(part, dict) for part in given)):
        raise InvalidRequest(param, "must be a string or a list of typed parts")
    return given


def _part(part: Json, param: str) -> Json:
    kind = _string(part, "type", param)
    if kind in _TEXT_PARTS:
        return {"type": "text", "text": _string(part, _TEXT_PARTS[kind], param)}
    if kind == "input_image":
        return {"type": "image_url", "image_url": {"url": _string(part, "image_url", param)}}
    raise InvalidRequest(f"{param}.type", f"is {quoted(kind)}; use input_text, output_text or input_image")


def _function(given: Json, param: str) -> Json:
    described = {name: given[name] for name in ("description", "parameters", "strict") if given.get(name) is not None}
    return {"type": "function", "function": {"name": _string(given, "name", param), **described}}


def _response_format(given: Any) -> Any:
    if not isinstance(given, dict) or given.get("type") != "json_schema":
        return given
    if not isinstance(given.get("schema"), dict):
        raise InvalidRequest("text.format.schema", "must be an object")
    described = {name: value for name, value in given.items() if name != "type" and value is not None}
    return {"type": "json_schema", "json_schema": described}


def _string(holder: Json, name: str, param: str) -> str:
    if not isinstance(value := holder.get(name), str):
        raise InvalidRequest(f"{param}.{name}", "must be a string")
    return value
