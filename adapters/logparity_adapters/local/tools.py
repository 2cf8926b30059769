"""Reads a request's tool fields. No server stands behind the engine to reject malformed ones."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from logparity_contract.entries import Json
from logparity_contract.errors import InvalidRequest, quoted
from logparity_contract.sampling import asks_for_tool_grammar, forces_call

_NAME = re.compile(r"[A-Za-z0-9_.:/-]{1,128}")  # none of these needs an escape in any format
_NO_PARAMETERS = {"type": "object", "additionalProperties": False}


@dataclass(frozen=True, slots=True)
class Function:
    name: str
    parameters: Json
    is_strict: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolUse:
    functions: tuple[Function, ...]  # that the reply may call
    is_forced: bool
    is_bound: bool  # whether a grammar holds for its calls
    is_single: bool


def read_tool_use(fields: Mapping[str, Any]) -> ToolUse | None:
    """None where the reply may call nothing."""
    functions: dict[str, Function] = {}
    for index, tool in enumerate(fields.get("tools") or ()):
        function = _function(tool, f"tools[{index}]")
        if functions.setdefault(function.name, function) is not function:
            raise InvalidRequest(f"tools[{index}].function.name", f"{quoted(function.name)} is listed twice")
    choice, is_parallel = fields.get("tool_choice", "auto"), fields.get("parallel_tool_calls", True)
    if not isinstance(is_parallel, bool):
        raise InvalidRequest("parallel_tool_calls", "must be true or false")
    if not functions or choice == "none":
        return None
    is_named = choice not in ("auto", "required")
    return ToolUse(
        functions=(_named(choice, functions),) if is_named else tuple(functions.values()),
        is_forced=forces_call(fields),
        is_bound=asks_for_tool_grammar(fields),
        is_single=is_named or not is_parallel,
    )


def _function(tool: Json, param: str) -> Function:
    if tool.get("type") != "function" or not isinstance(given := tool.get("function"), dict):
        raise InvalidRequest(param, 'must have the type "function", and an object at `function`')
    name, parameters, strict = map(given.get, ("name", "parameters", "strict"))
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise InvalidRequest(f"{param}.function.name", "must be 1 to 128 letters, digits or characters of _.:/-")
    if not isinstance(strict, bool | None):
        raise InvalidRequest(f"{param}.function.strict", "must be true or false")
    parameters = _NO_PARAMETERS if parameters is None else parameters
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise InvalidRequest(f"{param}.function.parameters", "must be the JSON schema of an object")
    return Function(name, parameters | {"type": "object"}, bool(strict))


def _named(choice: Any, functions: Mapping[str, Function]) -> Function:
    match choice:
        case {"type": "function", "function": {"name": str(name)}}:
            if name not in functions:
                raise InvalidRequest("tool_choice", f"names {quoted(name)}, which is not among the tools")
            return functions[name]
    raise InvalidRequest("tool_choice", "must be none, auto, required or a function")
