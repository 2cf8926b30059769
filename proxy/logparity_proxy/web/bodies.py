"""Parses a request's body. One call of a parser holds the interpreter, so a large body is parsed in parts."""

import re
from typing import Any

import msgspec
import orjson

from logparity_contract.entries import Json
from logparity_contract.errors import ApiError, ErrorCode, InvalidRequest
from logparity_contract.memory import count_marks

MAX_NESTING = 128
_PART = 2**18  # bytes, about 4 ms, for which the loop may wait ten times to answer one request
_LEVELS = 3  # that are divided: the body, a list of prompts, and one prompt
_NUMBERS = re.compile(rb'\[[^][{"]*\]')


def parse_body(body: bytes) -> Json:
    try:
        document = orjson.loads(body) if len(body) <= _PART else _in_parts(memoryview(body.lstrip(b" \t\r\n")), _LEVELS)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The body is not valid JSON: {error}", code=ErrorCode.INVALID_JSON) from None
    if not isinstance(document, dict):
        raise ApiError(400, "The body must be a JSON object.", code=ErrorCode.INVALID_JSON)
    if len(body) > 2 * MAX_NESTING and count_marks(body, b"[{") > MAX_NESTING:
        _check_nesting(document)
    return document


def _in_parts(data: memoryview, levels: int) -> Any:
    if len(data) <= _PART or not levels or data[0] not in b"[{":
        return orjson.loads(data)
    if data[0] == ord("{"):
        fields = msgspec.json.decode(data, type=dict[str, msgspec.Raw])
        return {name: _in_parts(memoryview(value), levels - 1) for name, value in fields.items()}
    if levels < _LEVELS and _NUMBERS.fullmatch(data):  # msgspec has checked the syntax
        return _numbers(bytes(data))
    return [_in_parts(memoryview(item), levels - 1) for item in msgspec.json.decode(data, type=list[msgspec.Raw])]


def _numbers(data: bytes) -> list[Any]:
    numbers, start = [], 1
    while (end := data.find(b",", start + _PART)) > 0:
        numbers += orjson.loads(b"[%s]" % data[start:end])
        start = end + 1
    numbers += orjson.loads(b"[" + data[start:])
    return numbers


def _check_nesting(document: Json) -> None:
    for name, value in document.items():
        level = [value]
        for _ in range(MAX_NESTING):
            containers = [item.values() if type(item) is dict else item for item in level if type(item) in (dict, list)]
            if not (level := [child for container in containers for child in container]):
                break
        else:
            raise InvalidRequest(name, f"is nested more than {MAX_NESTING} deep")
