"""Which fields of a reply have a closed set of values, and where each stands in the text (C8)."""

import json
from typing import Literal

import pytest
from pydantic import BaseModel

from logparity_adapters.formats import known
from logparity_adapters.formats.calls import region_for
from logparity_contract.errors import InvalidRequest
from logparity_proxy.routes.fields.places import find_place
from logparity_proxy.routes.fields.schemas import Field, Walker


class Cat(BaseModel):
    kind: Literal["cat"]
    size: Literal["small", "fat"]


class Dog(BaseModel):
    kind: Literal["dog"]
    size: Literal[1, 10] | None


class Home(BaseModel):
    name: str
    note: bool | str
    pets: list[Cat | Dog]
    rooms: dict[str, bool]
    pair: tuple[bool, Literal["a", "b"]]
    next_door: "Home | None" = None


def fields(schema, value):
    return {field.pointer: field.allowed for field in Walker(schema, "tools").fields(value)}


def test_the_fields_of_a_schema_as_pydantic_writes_it():
    pets = [{"kind": "dog", "size": 1}, {"kind": "cat", "size": "fat"}]
    home = {"name": "a", "note": True, "pets": pets, "rooms": {"a/b~": True}, "pair": [False, "a"]}
    assert fields(Home.model_json_schema(), home | {"next_door": {"rooms": {"c": False}}}) == {
        "/pets/0/kind": ["cat", "dog"],
        "/pets/0/size": [1, 10, None],
        "/pets/1/kind": ["cat", "dog"],
        "/pets/1/size": ["small", "fat"],
        "/rooms/a~1b~0": [True, False],
        "/pair/0": [True, False],
        "/pair/1": ["a", "b"],
        "/next_door/rooms/c": [True, False],
    }


def test_schemas_that_all_hold_leave_what_they_share():
    assert fields({"allOf": [{"enum": [1, True, "a"]}, {"enum": [True, "a", "b"]}]}, "a") == {"": [True, "a"]}


@pytest.mark.parametrize(
    "schema", [{"$ref": "#"}, {"$ref": "#/none"}, {"allOf": [{"anyOf": [{}, {}]}] * 40}], ids=["loop", "lost", "wide"]
)
def test_a_schema_that_cannot_be_followed_is_refused(schema):
    with pytest.raises(InvalidRequest, match="field_probabilities"):
        fields(schema, True)


def _json(text):
    try:
        return json.loads(text)
    except ValueError:
        return None


@pytest.mark.parametrize(
    ("before", "written", "after", "allowed"),
    [
        ('{"note": "true 🦙 \\"a\\": true", "true": true, "a": ', "true", "}", [True, False]),
        ('{"a": "a", "a":', '"a"', "}", ["a", "b", None]),
        ('{"b": 11, "a": ', "1", ', "c": 1}', [1, 10]),
        ('{"a": ', '"\\u6771"', "}", ["東", "a"]),
        ('{"b": "only", "a": ', '"only"', "}", ["only"]),
    ],
)
def test_a_value_is_found_among_its_likes(before, written, after, allowed):
    place = find_place(Field(("a",), allowed[0], allowed), before + written + after, 0, _json)
    assert (place.start, place.spellings[0], len(place.spellings)) == (len(before), written, len(allowed))


@pytest.mark.parametrize(
    ("before", "after", "closing"),
    [
        ("<tool_call>\n<function=c>\n<parameter=unit>\n", "\n</parameter>\n</function>\n</tool_call>", "\n"),
        ("<tool_call>c<arg_key>unit</arg_key><arg_value>", "</arg_value></tool_call>", "</arg_value>"),
        ('<|tool_call>call:c{unit:<|"|>', '<|"|>}<tool_call|>', '<|"|>'),
    ],
)
def test_a_value_is_found_in_a_call_that_is_not_json(before, after, closing):
    functions = {"c": {"type": "object", "properties": {"unit": {"type": "string"}}}}
    regions = map(region_for, known.CALL_FORMS)
    region = next(region for region in regions if region.parse(before + "c" + after, functions))

    def parse(text):
        return next((json.loads(call.arguments) for call in region.parse(text, functions)), None)

    place = find_place(Field(("unit",), "c", ["c", "f"]), before + "c" + after, 0, parse)
    assert (place.start, place.spellings, place.terminator) == (len(before), ["c" + closing, "f" + closing], closing)
