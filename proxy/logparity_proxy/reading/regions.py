"""What a reply on a server's chat route may hold besides the model's own regions, since the server asks for it."""

import json
from collections.abc import Mapping
from typing import Any

from logparity_contract.entries import Json, Kind
from logparity_contract.formats import Call, Region, ReplyFormat, pattern
from logparity_contract.influences import forces_call


def _listed_calls(text: str, _functions: Mapping[str, Json]) -> list[Call]:
    try:
        return [Call(call["name"], json.dumps(call["parameters"])) for call in json.loads(text)]
    except (ValueError, LookupError, TypeError, RecursionError):
        return []


def _bare_arguments(text: str, functions: Mapping[str, Json]) -> list[Call]:
    return [Call(name, text) for name in functions] if len(functions) == 1 else []


# Some servers force a call with a grammar for plain JSON, and take a code fence from around an answer in JSON.
_FORCED = (
    Region(Kind.CALL, pattern(r"\[(?=\s*\{)"), leads=True, parse=_listed_calls),
    Region(Kind.CALL, pattern(r"\{"), leads=True, parse=_bare_arguments),
)
_FENCE = (
    Region(Kind.DELIMITER, pattern(r"```(?:json)?(?=[^j])"), leads=True),
    Region(Kind.DELIMITER, pattern(r"```\s*\Z")),
)


def on_chat_route(found: ReplyFormat, fields: Mapping[str, Any]) -> tuple[Region, ...]:
    return found.regions_for(fields) + _FORCED * forces_call(fields) + _FENCE * ("response_format" in fields)


def functions_of(fields: Mapping[str, Any]) -> dict[str, Json]:
    """The schema of each that the reply may call. The server, not the proxy, rejects a malformed tool."""
    functions = {}
    for tool in fields.get("tools", ()):
        match tool:
            case {"function": {"name": str(name)} as function}:
                functions[name] = given if isinstance(given := function.get("parameters"), dict) else {}
    match fields.get("tool_choice"):
        case {"function": {"name": str(name)}} if name in functions:
            return {name: functions[name]}
    return functions
