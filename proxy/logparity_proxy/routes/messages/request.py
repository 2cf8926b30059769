"""Reads a request of Anthropic's as the chat request that means the same."""

from typing import Any, Literal

import orjson
from pydantic import Field

from logparity_contract.clauses import Clause
from logparity_contract.entries import Json
from logparity_contract.errors import InvalidRequest, Unsupported, quoted
from logparity_contract.formats import THINKING_SWITCHES
from logparity_contract.requests import ChatRequest, Shape

# Claude Code opens its system prompt with this line, which holds a hash that changes with each request.
_BILLING = "x-anthropic-billing-header"
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
# These mean what they do in chat. The rest of Anthropic's fields are about billing, caching and its own services.
_SHARED = ("model", "max_tokens", "stream", "temperature", "top_p", "top_k")
_OF_CHAT = ("seed", "min_p", "chat_template_kwargs", "logprobs_mode", "cache_salt")


class _Message(Shape):
    role: Literal["user", "assistant", "system"]
    content: Any


class MessagesRequest(Shape):
    messages: list[_Message] = Field(min_length=1)
    system: Any = None
    stop_sequences: list[str] = Field(default_factory=list)
    tools: list[Json] = Field(default_factory=list)
    tool_choice: Json = Field(default_factory=dict)
    thinking: Json = Field(default_factory=dict)
    output_config: Json = Field(default_factory=dict)

    def as_chat(self) -> ChatRequest:
        extra, messages = self.model_extra or {}, self._messages()
        if extra.get("mcp_servers"):
            raise _unserved("mcp_servers")
        fields = {name: extra.get(name) for name in (*_SHARED, *_OF_CHAT)}
        fields |= {"messages": messages, "stop": self.stop_sequences, **self._tool_fields()}
        fields["continue_final_message"] = messages[-1]["role"] == "assistant"
        effort = self.output_config.get("effort")
        fields["reasoning_effort"] = "high" if effort in ("xhigh", "max") else effort
        if isinstance(shape := self.output_config.get("format") or extra.get("output_format"), dict):
            described = {"name": "reply", "schema": shape.get("schema")}
            fields["response_format"] = {"type": "json_schema", "json_schema": described}
        if self.thinking and isinstance(variables := fields["chat_template_kwargs"] or {}, dict):
            switches = dict.fromkeys(THINKING_SWITCHES, self.thinking.get("type") != "disabled")
            fields["chat_template_kwargs"] = switches | variables
        return ChatRequest.from_json(fields)

    def _messages(self) -> list[Json]:
        messages = _system(self.system or [], "system")
        for at, message in enumerate(self.messages):
            param = f"messages[{at}].content"
            read = {"user": _user, "assistant": _assistant, "system": _system}[message.role]
            messages += read(message.content, param)
        if not messages:
            raise InvalidRequest("messages", "has no content")
        return messages

    def _tool_fields(self) -> Json:
        fields: Json = {"tools": [_function(tool, f"tools[{at}]") for at, tool in enumerate(self.tools)]}
        kind = self.tool_choice.get("type", "auto")
        if kind == "tool":
            name = _string(self.tool_choice, "name", "tool_choice")
            fields["tool_choice"] = {"type": "function", "function": {"name": name}}
        elif not (isinstance(kind, str) and kind in _TOOL_CHOICES):
            raise InvalidRequest("tool_choice.type", "must be auto, any, tool or none")
        elif kind != "auto":
            fields["tool_choice"] = _TOOL_CHOICES[kind]
        return fields | ({"parallel_tool_calls": False} if self.tool_choice.get("disable_parallel_tool_use") else {})


def _system(content: Any, param: str) -> list[Json]:
    texts = [text.partition("\n")[2] if text.startswith(_BILLING) else text for text in _texts(content, param)]
    return [{"role": "system", "content": "\n".join(filter(None, texts))}] if any(texts) else []


def _user(content: Any, param: str) -> list[Json]:
    """Each tool's result is a message of its own, and they come first."""
    results, texts = [], []
    for place, block in _blocks(content, param):
        if block.get("type") == "tool_result":
            text = "\n".join(_texts(block.get("content") or "", f"{place}.content"))
            results.append({"role": "tool", "tool_call_id": _string(block, "tool_use_id", place), "content": text})
        else:
            texts.append(_text(block, place))
    return results + ([{"role": "user", "content": "\n".join(texts)}] if texts or not results else [])


def _assistant(content: Any, param: str) -> list[Json]:
    message: Json = {"role": "assistant", "content": ""}
    for place, block in _blocks(content, param):
        if block.get("type") == "tool_use":
            if not isinstance(block.get("input"), dict):
                raise InvalidRequest(f"{place}.input", "must be an object")
            function = {"name": _string(block, "name", place), "arguments": orjson.dumps(block["input"]).decode()}
            call = {"id": _string(block, "id", place), "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(call)
        elif block.get("type") == "thinking":
            message["reasoning_content"] = message.get("reasoning_content", "") + _string(block, "thinking", place)
        elif block.get("type") != "redacted_thinking":
            message["content"] += _text(block, place)
    return [message]


def _blocks(content: Any, param: str) -> list[tuple[str, Json]]:
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
    if not (isinstance(blocks, list) and all(isinstance(block, dict) for block in blocks)):
        raise InvalidRequest(param, "must be a string or a list of blocks")
    return [(f"{param}[{at}]", block) for at, block in enumerate(blocks)]


def _texts(content: Any, param: str) -> list[str]:
    return [_text(block, place) for place, block in _blocks(content, param)]


def _text(block: Json, param: str) -> str:
    if (kind := _string(block, "type", param)) != "text":
        problem = f"A sample holds only token ids, and no block of the type {quoted(kind)}"
        raise Unsupported(Clause.J1, problem, "Send text", param=param)
    return _string(block, "text", param)


def _function(tool: Json, param: str) -> Json:
    if tool.get("type") not in (None, "custom"):
        raise _unserved(param)
    described = {
        "description": tool.get("description"),
        "parameters": tool.get("input_schema"),
        "strict": tool.get("strict"),
    }
    given = {name: value for name, value in described.items() if value is not None}
    return {"type": "function", "function": {"name": _string(tool, "name", param), **given}}


def _unserved(param: str) -> Unsupported:
    problem = f"Only Anthropic's own service knows the tools in {param}"
    return Unsupported(Clause.J8, problem, "Give each tool a name and an input_schema", param=param)


def _string(holder: Json, name: str, param: str) -> str:
    if not isinstance(value := holder.get(name), str):
        raise InvalidRequest(f"{param}.{name}", "must be a string")
    return value
