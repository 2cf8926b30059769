"""Finding a row's fields, and the ways in which a row can be bad."""

import json
from collections.abc import Mapping
from typing import Any

from logparity._files.reading import folded

Fields = Mapping[str, Any]


class BadRow(Exception):
    """A fault of one row, which does not stop the others."""


class Misfit(BadRow):
    """The task does not fit the row. If it fits no row, the fault is the task's."""


class TooCostly(Misfit):
    pass


class MissingField(Misfit):
    def __init__(self, name: str) -> None:
        super().__init__(f"it has no field {name!r}")
        self.name = name


def key_of(row: Fields, name: str) -> str | None:
    """The row's own spelling of a field's name."""
    if name in row:
        return name
    wanted = folded(name)
    keys = [key for key in row if folded(key) == wanted]
    if len(keys) > 1:
        raise BadRow(f"it has several fields like {name!r}")
    return keys[0] if keys else None


def value_of(row: Fields, name: str) -> Any:
    key = key_of(row, name)
    if key is None:
        raise MissingField(name)
    return row[key]


def is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
