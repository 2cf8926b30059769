"""Parses a region of tool calls with transformers."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from typing import Any, NoReturn

from logparity_adapters.formats.known import CallForm
from logparity_adapters.formats.value_types import types_of
from logparity_contract.entries import Json, Kind
from logparity_contract.formats import Call, Region, pattern

# These show by themselves whether they are complete. Any other kind counts only with its closing.
_SELF_CLOSING = ("json", "python-call-list")
_UNREADABLE = (ValueError, LookupError, TypeError, RecursionError)
_OUTER_OBJECTS = 2  # that may open before a call's arguments do


def region_for(form: CallForm) -> Region:
    closing = None if form.closing is None else pattern(form.closing)
    holds_json = form.field["content"] == "json" and not form.field.get("content_args")
    return Region(Kind.CALL, pattern(form.opening), closing, form.leads, _Parser(form.field).parse, holds_json)


def declared_region(field: Json) -> Region:
    parser = _Parser(field)
    return Region(Kind.CALL, parser.opening, parser.closing, parse=parser.parse)


class _Parser:
    def __init__(self, field: Json) -> None:
        # It takes 50 MB, which a model without tools need not pay.
        from transformers.utils.chat_parsing import parse_response
        from transformers.utils.chat_parsing.response_templates import load_response_template

        fields = {"tool_calls": field | {"repeats": True}}
        self._parse_response = parse_response
        self._template = load_response_template({"start_anchor_pattern": r"\A", "fields": fields})
        loaded = self._template.fields["tool_calls"]
        if loaded.open_re is None:
            raise ValueError("nothing opens a call")
        self.opening, self.closing = loaded.open_re, loaded.close_re
        self._is_self_closing = loaded.content in _SELF_CLOSING

    def parse(self, text: str, parameters: Mapping[str, Json]) -> list[Call]:
        calls: list[Call] = []
        while text := text.lstrip("\n"):
            opened = self.opening.match(text) or self.opening.match(text := text.lstrip())
            closed = opened and self.closing and self.closing.search(text, opened.end())
            if not (opened and opened.end() and (closed or self._is_self_closing)):
                return []
            end = closed.end() if closed else len(text)
            try:
                calls += self._calls(text[:end], parameters)
            except _UNREADABLE:
                return []
            text = text[end:].rstrip()
        return calls

    def _calls(self, text: str, parameters: Mapping[str, Json]) -> list[Call]:
        functions = self._functions(text)
        if not self._is_self_closing:  # where the syntax shows a value's type, a cast would change what was written
            functions = self._functions(text, [_typed(function, parameters) for function in functions])
        return [_call(function, text) for function in functions]

    def _functions(self, text: str, tools: list[Any] | None = None) -> list[Json]:
        (found,) = self._parse_response(text, self._template, prefix="", tools=tools)["tool_calls"]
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
