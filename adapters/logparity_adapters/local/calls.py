"""Parses the text of tool calls with transformers, one call at a time, so that a broken one spoils no other."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, NoReturn

from transformers.utils.chat_parsing import parse_response
from transformers.utils.chat_parsing.response_templates import ResponseTemplate, load_response_template

from logparity_adapters.local.value_types import types_of
from logparity_contract.entries import Json

# These show by themselves whether they are complete. Any other kind counts only with its closing mark.
_SELF_CLOSING = ("json", "python-call-list")
_UNREADABLE = (ValueError, LookupError, TypeError, RecursionError)
_OUTER_OBJECTS = 2  # that may open before a call's arguments do


def response_template(fields: Json) -> ResponseTemplate:
    """For a text that has no prompt before it."""
    return load_response_template({"start_anchor_pattern": r"\A", "fields": fields})


@dataclass(frozen=True, slots=True)
class Call:
    name: str
    arguments: str


@dataclass(frozen=True, slots=True)
class Stretch:
    """A part of the text: calls, or else what a message has as content."""

    text: str
    calls: Sequence[Call] = ()
    is_garbled: bool = False  # it opens and closes as a call does, and cannot be read


class CallParser:
    def __init__(self, field: Json) -> None:
        self._template = response_template({"tool_calls": field | {"repeats": True}})
        self._field = self._template.fields["tool_calls"]
        if self._field.open_re is None:
            raise ValueError("nothing opens a call")
        self.opening = self._field.open_re

    def read(self, text: str, parameters: Mapping[str, Json]) -> Iterator[Stretch]:
        """`parameters` has each function's schema."""
        at, closing = 0, self._field.close_re
        while at < len(text) and (opened := self.opening.search(text, at)) and opened.end() > at:
            closed = closing and closing.search(text, opened.end())
            yield Stretch(text[at : opened.start()])
            at = closed.end() if closed else len(text)
            own = text[opened.start() : at]
            calls = self._calls(own, parameters) if closed or self._field.content in _SELF_CLOSING else []
            yield Stretch(own, calls, is_garbled=bool(closed) and not calls)
        yield Stretch(text[at:])

    def _calls(self, text: str, parameters: Mapping[str, Json]) -> list[Call]:
        try:
            functions = self._parse(text)
            # Where the syntax shows a value's type, a cast would change what the model wrote.
            if self._field.content not in _SELF_CLOSING:
                functions = self._parse(text, [_typed(function, parameters) for function in functions])
            return [_call(function, text) for function in functions]
        except _UNREADABLE:
            return []

    def _parse(self, text: str, tools: list[Any] | None = None) -> list[Json]:
        (found,) = parse_response(text, self._template, prefix="", tools=tools)["tool_calls"]
        return [call["function"] for call in (found if isinstance(found, list) else [found])]


def _typed(function: Json, parameters: Mapping[str, Json]) -> Json:
    schema = parameters.get(function["name"], {})
    properties = {name: {"type": types_of(name, schema)} for name in function["arguments"]}
    return {"name": function["name"], "parameters": {"properties": properties}}


def _call(function: Json, text: str) -> Call:
    name, arguments = function["name"], function["arguments"]
    if not (isinstance(name, str) and name and isinstance(arguments, dict)):
        raise ValueError("not a call")
    call = Call(name, _as_written(arguments, text))
    (call.name + call.arguments).encode()  # raises for half a surrogate pair, which no reply can carry
    return call


def _as_written(arguments: Json, text: str) -> str:
    """The model's own JSON where it wrote some, since a number may have more digits than a float."""
    for brace in islice(re.finditer("{", text), _OUTER_OBJECTS + 1):
        with suppress(ValueError):
            found, end = json.JSONDecoder(parse_constant=_not_json).raw_decode(text, brace.start())
            if json.dumps(found) == json.dumps(arguments):
                return text[brace.start() : end]
    return json.dumps(arguments, ensure_ascii=False, allow_nan=False)


def _not_json(constant: str) -> NoReturn:
    raise ValueError(constant)
