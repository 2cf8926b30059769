"""Texts with `{field}` placeholders. Unlike `str.format` they read no attributes.

A plain name in braces in the main text must be a field. All other braces are a field if the input has one of that name,
and otherwise stay text, as JSON and `\\boxed{A}` need.
"""

import re
from collections.abc import Sequence

from logparity._datasets.fields import BadRow, Fields, as_text, is_empty, value_of
from logparity._datasets.filled import from_row, joined
from logparity._files.dialects import Header
from logparity._files.reading import folded

_PLAIN_NAME = r"[^\W\d][\w .-]*"
_ANY_NAME = r'[^{}"\n][^{}\n]*'


def _placeholders(name: str) -> re.Pattern[str]:
    return re.compile(r"\{\{|\}\}|\{(" + name + r")\}")


def _names_in(text: str, name: str) -> list[str]:
    return list(dict.fromkeys(match[1] for match in _placeholders(name).finditer(text) if match[1]))


def braced_names(text: str) -> list[str]:
    return _names_in(text, _ANY_NAME)


class Template:
    def __init__(self, text: str, fields: Sequence[str]) -> None:
        self.text = text
        self.fields = [name for name in braced_names(text) if name in fields]
        self._pattern = _placeholders("|".join(map(re.escape, self.fields)))

    def fill(self, row: Fields) -> str:
        if not self.fields:
            return self.text
        parts: list[str] = []
        done = 0
        for match in self._pattern.finditer(self.text):
            parts += [self.text[done : match.start()], from_row(filling(row, match[1])) if match[1] else match[0][0]]
            done = match.end()
        return joined([*parts, self.text[done:]])


def filling(row: Fields, name: str) -> str:
    value = value_of(row, name)
    if is_empty(value):
        raise BadRow(f"its field {name!r} is empty")
    return as_text(value)


def header_for(main: Sequence[str], others: Sequence[str] = ()) -> Header:
    required = _names_in("\n".join(main), _PLAIN_NAME)
    names = dict.fromkeys(name for text in (*main[:1], *others, *main[1:]) for name in braced_names(text))
    return Header(required, [name for name in names if name not in required])


def stray_braces(header: Header, present: set[str]) -> list[str]:
    stray = [name for name in header.optional if folded(name) not in present]
    return [f"{{{name}}} names no field of the input, so it stays as it is written." for name in stray]
