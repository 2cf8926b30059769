"""Calls whose arguments are JSON. The text around a name and its arguments is read off the template's samples."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

import regex

from logparity_adapters.formats.samples import ARGUMENTS, CALL_ID, NAME
from logparity_contract.entries import Json, Kind
from logparity_contract.formats import Call, Region, literal, pattern

TAG = pattern(r"<[^<>\s]+>|\[[^\[\]\s{}]+\]")
FUNCTION_NAME = r"(?P<name>[\w.:/-]+)"
_VARYING = pattern(rf"(\s+)|{CALL_ID}|\d+")  # the model has its own white space, and numbers its calls as it likes


@dataclass(frozen=True, slots=True, kw_only=True)
class Syntax:
    """The text around a call's name and its arguments."""

    before: str
    middle: str
    after: str
    between: str | None  # from one call's arguments to the next one's name; None if a turn has only one


def find_syntax(one: str, two: str) -> Syntax | None:
    """From the text of one call, and of two. None where the arguments are not JSON."""
    found = _split_at_arguments(one)
    if found is None or found[0].count(NAME) != 1 or NAME in found[1]:
        return None
    before, _, middle = found[0].partition(NAME)
    rest = (_split_at_arguments(two) or ("", ""))[1]
    return Syntax(
        before=before, middle=middle, after=found[1], between=rest.partition(NAME)[0] if NAME in rest else None
    )


def _split_at_arguments(text: str) -> tuple[str, str] | None:
    for brace in regex.finditer(r"\{", text):
        if (found := _object_at(text, brace.start())) is not None and json.loads(found) == ARGUMENTS:
            return text[: brace.start()], text[brace.start() + len(found) :]
    return None


def region_of(syntax: Syntax) -> Region | None:
    """None unless a tag opens the call."""
    if (opening := TAG.match(syntax.before)) is None:
        return None
    first = pattern(_loose(syntax.before) + FUNCTION_NAME + _loose(syntax.middle))
    further = pattern(_loose(syntax.between) + FUNCTION_NAME + _loose(syntax.middle)) if syntax.between else None
    after = pattern(_loose(syntax.after))

    def parse(text: str, _functions: Mapping[str, Json]) -> list[Call]:
        calls, head = [], first.match(text)
        while head is not None and (arguments := _object_at(text, head.end())) is not None:
            calls.append(Call(head["name"], arguments))
            end = head.end() + len(arguments)
            if after.fullmatch(text, end, partial=True):
                return calls
            head = further.match(text, end) if further else None
        return []

    closing = [tag for tag in TAG.findall(syntax.after) if syntax.after.endswith(tag)]
    return Region(
        Kind.CALL, literal(opening[0]), literal(closing[-1]) if closing else None, parse=parse, holds_json=True
    )


def _loose(text: str) -> str:
    source, at = r"\s*", 0
    for found in _VARYING.finditer(text):
        source += regex.escape(text[at : found.start()]) + (r"\s*" if found[1] else r"[\w-]+")
        at = found.end()
    return source + regex.escape(text[at:]) + r"\s*"


def _object_at(text: str, start: int) -> str | None:
    try:
        found, end = json.JSONDecoder().raw_decode(text, start)
        json.dumps(found, allow_nan=False)
    except (ValueError, RecursionError):
        return None
    return text[start:end] if isinstance(found, dict) else None
