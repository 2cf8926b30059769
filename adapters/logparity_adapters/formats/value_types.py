"""The types that a schema allows an argument. transformers casts a bare value by them, but follows no `$ref`."""

from typing import Any

from logparity_contract.entries import Json

_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def types_of(name: str, parameters: Json) -> list[str]:
    """The schema has not been validated, so any part may have any shape."""
    found: list[Any] = []
    waiting, seen = [_at(parameters, "properties", name)], set()
    while waiting:
        schema = waiting.pop()
        if not isinstance(schema, dict) or id(schema) in seen:
            continue
        seen.add(id(schema))
        found += _listed(schema.get("type")) or [schema.get("type")]
        values = [*_listed(schema.get("enum")), *([schema["const"]] if "const" in schema else [])]
        found += [_NAMES.get(type(value), "null") for value in values]
        waiting += [part for keyword in ("anyOf", "oneOf", "allOf") for part in _listed(schema.get(keyword))]
        if isinstance(target := schema.get("$ref"), str):
            waiting.append(_at(parameters, *target.split("/")[1:]))
    return sorted({kind for kind in found if isinstance(kind, str)})


def _at(schema: Any, *path: str) -> Any:
    for step in path:
        schema = schema.get(step) if isinstance(schema, dict) else None
    return schema


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
