"""A prompt with `{field}` placeholders. Unlike `str.format` it reads no attributes, and keeps other braces."""

import json
import re
from collections.abc import Mapping
from typing import Any

from logparity._reading import CommandError

_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^\W\d][\w .-]*)\}")


class BadRow(Exception):
    """A fault of one row, which does not stop the others."""


def folded(name: str) -> str:
    """Headers are matched whatever their case and spacing."""
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()


class Template:
    def __init__(self, text: str) -> None:
        self.text = text
        self.fields = list(dict.fromkeys(match[1] for match in _PLACEHOLDER.finditer(text) if match[1]))
        if not self.fields:
            raise CommandError("The template has no {field}, so every row would get the same prompt.")

    def fill(self, row: Mapping[str, Any]) -> str:
        return _PLACEHOLDER.sub(lambda match: _value(row, match[1]) if match[1] else match[0][0], self.text)


def _value(row: Mapping[str, Any], field: str) -> str:
    names = [field] if field in row else [name for name in row if folded(name) == folded(field)]
    if len(names) != 1:
        raise BadRow(f"it has {'several fields like' if names else 'no field'} {field!r}")
    value = row[names[0]]
    if value is None or (isinstance(value, str) and not value.strip()):
        raise BadRow(f"its field {field!r} is empty")
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
