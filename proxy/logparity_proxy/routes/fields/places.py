"""Finds where a field's value stands in the text that the model wrote, in JSON or in a model's own form of a call.

No form is known here. A place is the field's if another value, written there, changes just that field for the parser.
"""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from logparity_proxy.routes.fields.schemas import Field, Path, same

Parse = Callable[[str], Any]  # gives None for what it cannot read
Spell = Callable[[Any], str]

_CLOSING = re.compile(r"<[^<>\s]+>|.?", re.DOTALL)


@dataclass(frozen=True, slots=True)
class Place:
    start: int
    end: int
    spellings: list[str]  # of the allowed values, each with what closes it
    terminator: str


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _bare(value: Any) -> str:
    return value if isinstance(value, str) else _as_json(value)


def _as_python(value: Any) -> str:
    return _as_json(value) if isinstance(value, str) else repr(value)


def find_place(field: Field, text: str, first: int, parse: Parse) -> Place | None:
    """`first` is where the field before it ends."""
    other = next((value for value in field.allowed if not same(value, field.value)), _changed(field.value))
    expected = _as_json(_with(parse(text), field.path, other))
    for start, end, spell in _candidates(field.value, text, first):
        if _as_json(parse(text[:start] + spell(other) + text[end:])) != expected:
            continue
        spellings = list(map(spell, field.allowed))
        if spell(field.value) != field.value:  # a string closes with its quote, and no other value needs a closing
            return Place(start, end, spellings, '"')
        closing = _CLOSING.match(text, end)
        assert closing is not None
        return Place(start, end, [spelling + closing[0] for spelling in spellings], closing[0])
    return None


def _candidates(value: Any, text: str, first: int) -> Iterator[tuple[int, int, Spell]]:
    """A parser may give the fields in another order, so what lies before `first` is tried too."""
    spellers: tuple[Spell, ...] = (_as_json, json.dumps, _bare, _as_python, str)
    for spell in spellers:
        found = [match.span() for match in re.finditer(re.escape(spell(value)), text)]
        yield from ((*span, spell) for span in sorted(found, key=lambda span: span[0] < first))


def _changed(value: Any) -> Any:
    return value + "_" if isinstance(value, str) else not value if isinstance(value, bool) else 0 if value else 1


def _with(document: Any, path: Path, value: Any) -> Any:
    if not path:
        return value
    changed = document.copy()
    changed[path[0]] = _with(document[path[0]], path[1:], value)
    return changed
