"""Follows a JSON value through its schema, to the fields that have a closed set of values."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any
from urllib.parse import unquote

import orjson

from logparity_contract.entries import Json
from logparity_contract.errors import InvalidRequest, quoted

Path = tuple[str | int, ...]
Branch = tuple[Json, ...]  # schemas that all hold for a value; a field's rule is a list of branches, of which one does

_DEEPEST, _MOST_STEPS = 32, 100_000
_OF_TYPE: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}


@dataclass(frozen=True, slots=True)
class Field:
    path: Path
    value: Any
    allowed: list[Any]

    @property
    def pointer(self) -> str:
        """As in RFC 6901."""
        return "".join("/" + str(step).replace("~", "~0").replace("/", "~1") for step in self.path)


def same(one: Any, other: Any) -> bool:
    """To Python, `true` is 1."""
    return bool(one == other) and isinstance(one, bool) == isinstance(other, bool)


class Walker:
    def __init__(self, root: Json, param: str) -> None:
        self._root, self._param = root, param
        self._steps = 0

    def fields(self, value: Any) -> Iterator[Field]:
        """In the order in which they were written."""
        return self._fields(value, self._branches(self._root), ())

    def _fields(self, value: Any, branches: list[Branch], path: Path) -> Iterator[Field]:
        if not isinstance(value, dict | list):
            allowed = self._allowed(branches)
            is_enum = any("enum" in schema for branch in branches for schema in branch)
            if allowed and (len(allowed) > 1 or is_enum):
                yield Field(path, value, allowed)
            return
        kind = "object" if isinstance(value, dict) else "array"
        branches = [branch for branch in branches if _may_be(kind, branch)]
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            inner = [self._branches({"allOf": [_part(schema, key) for schema in branch]}) for branch in branches]
            yield from self._fields(item, [branch for own in inner for branch in own], (*path, key))
            # What is written rules some branches out for the fields after it, as a discriminator does.
            left = [branch for branch, own in zip(branches, inner, strict=True) if self._admits(own, item)]
            branches = left or branches

    def _branches(self, schema: Any, depth: int = 0) -> list[Branch]:
        self._spend(1 if depth < _DEEPEST else _MOST_STEPS)
        if not isinstance(schema, dict):
            return [] if schema is False else [()]
        joined = [self._branches(part, depth + 1) for part in _listed(schema.get("allOf"))]
        if isinstance(reference := schema.get("$ref"), str):
            joined.append(self._branches(self._referred(reference), depth + 1))
        for parts in filter(None, (_listed(schema.get("anyOf")), _listed(schema.get("oneOf")))):
            joined.append([branch for part in parts for branch in self._branches(part, depth + 1)])
        branches = []
        for picked in product(*joined):
            branches.append(sum(picked, (schema,)))
            self._spend(len(branches[-1]))
        return branches

    def _allowed(self, branches: Sequence[Branch]) -> list[Any] | None:
        """None if some branch takes values without number."""
        allowed: dict[bytes, Any] = {}
        for branch in branches:
            closed = [values for schema in branch if (values := _closed(schema)) is not None]
            if not closed:
                return None
            self._spend(sum(map(len, closed)) // 16)
            first, *others = [{orjson.dumps(value): value for value in values} for values in closed]
            allowed |= {text: value for text, value in first.items() if all(text in other for other in others)}
        return list(allowed.values())

    def _admits(self, branches: Sequence[Branch], value: Any) -> bool:
        allowed = self._allowed(branches)
        return allowed is None or any(same(value, other) for other in allowed)

    def _referred(self, reference: str) -> Any:
        start, *steps = unquote(reference).split("/")
        found: Any = self._root if start == "#" else None
        for step in steps:
            listed = {str(place): part for place, part in enumerate(found)} if isinstance(found, list) else found
            found = listed.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(listed, dict) else None
        if found is None:
            raise InvalidRequest(self._param, f"field_probabilities cannot follow the reference {quoted(reference)}")
        return found

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MOST_STEPS:
            raise InvalidRequest(self._param, "has too many branches, or too deep ones, for field_probabilities")


def _listed(given: Any) -> list[Any]:
    return given if isinstance(given, list) else []


def _types(schema: Json) -> list[str]:
    given = schema.get("type")
    return [given] if isinstance(given, str) else [kind for kind in _listed(given) if isinstance(kind, str)]


def _may_be(kind: str, branch: Branch) -> bool:
    return all(kind in (_types(schema) or [kind]) and _closed(schema) is None for schema in branch)


def _closed(schema: Json) -> list[Any] | None:
    if "const" in schema:
        return [schema["const"]]
    if isinstance(schema.get("enum"), list):
        return list(schema["enum"])
    kinds = _types(schema)
    return [value for kind in kinds for value in _OF_TYPE[kind]] if kinds and _OF_TYPE.keys() >= set(kinds) else None


def _part(schema: Json, key: str | int) -> Any:
    """The schema of a property or an item."""
    if isinstance(key, str):
        properties = schema.get("properties")
        other = True if "patternProperties" in schema else schema.get("additionalProperties", True)
        return properties.get(key, other) if isinstance(properties, dict) else other
    leading = _listed(schema.get("prefixItems")) or _listed(schema.get("items"))
    return leading[key] if key < len(leading) else schema.get("items", True)
