"""Reads the input and the instructions of OpenAI's API as texts and pictures (D2)."""

from collections.abc import Sequence
from typing import Any

import orjson

from logparity_contract.entries import Json
from logparity_contract.errors import InvalidRequest, quoted
from logparity_contract.questions import Part

_ROLES = ("user", "developer", "system", "assistant")
_TEXT_FIELDS = {"input_text": "text", "output_text": "text", "refusal": "refusal"}
_CALL_FIELDS = {"function_call": "arguments", "custom_tool_call": "input"}


def input_of(given: str | list[Json]) -> list[Part]:
    """A conversation is what the questions are about, so it is written out, and the model takes no part in it."""
    if isinstance(given, str):
        return [given]
    calls: set[str] = set()
    items = [_item(item, calls, f"input[{place}]") for place, item in enumerate(given)]
    if len(items) == 1 and items[0][0] == "user":
        return items[0][1]
    return _between("\n\n", [[f"[{heading}]\n", *parts] for heading, parts in items])


def parts_of(given: Any, param: str) -> list[Part]:
    if isinstance(given, str):
        return [given]
    if not (isinstance(given, list) and all(isinstance(part, dict) for part in given)):
        raise InvalidRequest(param, "must be a string or a list of typed parts")
    parts: list[Part] = []
    for place, part in enumerate(given):
        read = _part(part, f"{param}[{place}]")
        if isinstance(read, str) and parts and isinstance(parts[-1], str):
            parts[-1] += "\n" + read
        else:
            parts.append(read)
    return parts


def is_blank(parts: Sequence[Part]) -> bool:
    return all(isinstance(part, str) and not part.strip() for part in parts)


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else orjson.dumps(value).decode()


def _item(item: Json, calls: set[str], param: str) -> tuple[str, list[Part]]:
    """Its heading and its content."""
    kind = _string(item, "type", param) if item.get("type") else "message"
    if kind == "message":
        if (role := _string(item, "role", param)) not in _ROLES:
            raise InvalidRequest(f"{param}.role", f"must be one of {', '.join(_ROLES)}")
        return role, parts_of(item.get("content"), f"{param}.content")
    if kind in _CALL_FIELDS:
        calls.add(call := _string(item, "call_id", param))
        return f"call {call} to {_string(item, 'name', param)}", [_string(item, _CALL_FIELDS[kind], param)]
    if kind.removesuffix("_output") in _CALL_FIELDS:
        if (call := _string(item, "call_id", param)) not in calls:
            raise InvalidRequest(f"{param}.call_id", "names no earlier call")
        return f"result of call {call}", parts_of(item.get("output"), f"{param}.output")
    raise InvalidRequest(f"{param}.type", f"is {quoted(kind)}; use a message, a tool's call or its output")


def _part(part: Json, param: str) -> Part:
    kind = _string(part, "type", param)
    if kind in _TEXT_FIELDS:
        return _string(part, _TEXT_FIELDS[kind], param)
    if kind == "input_image":
        return {"type": "image_url", "image_url": {"url": _string(part, "image_url", param)}}
    if kind != "input_json":
        raise InvalidRequest(f"{param}.type", f"is {quoted(kind)}; use input_text, input_image or input_json")
    if not isinstance(part.get("data"), dict | list):
        raise InvalidRequest(f"{param}.data", "must be an object or an array")
    return as_text(part["data"])


def _between(separator: str, groups: Sequence[Sequence[Part]]) -> list[Part]:
    return [part for group in groups for part in (separator, *group)][1:]


def _string(holder: Json, name: str, param: str) -> str:
    if not isinstance(value := holder.get(name), str):
        raise InvalidRequest(f"{param}.{name}", "must be a string")
    return value
