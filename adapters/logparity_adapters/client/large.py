"""Parses a reply that is too large to become Python objects at once.

The values of a long prompt are hundreds of megabytes of JSON, and would be five times that as dictionaries. So its
long arrays are only divided into rows, and a row is parsed when it is read.
"""

import re
from array import array
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import orjson

from logparity_adapters.client.reading import Data, parse_reply
from logparity_contract.caller import Caller
from logparity_contract.memory import cost_of_parsing
from logparity_contract.offload import LARGE, offload

T = TypeVar("T")
Parse = Callable[[Data], Any]

# Where servers list something for each token or input. No string can match, since its quotes would be escaped.
_ROWS = re.compile(
    rb'"(?:(?:prompt|top|input_top|output_top|input_token)_logprobs|completion_probabilities|data'
    rb'|logprobs"\s*:\s*\{\s*"content)"\s*:\s*(?=\[)'
)
_LONG = 2**16  # bytes
# Dividing into rows takes three times as long as parsing, so up to this size a reply is parsed whole if it can be.
_WHOLE = 2**21
_PLACE = "\0rows"


def _container(depth: int) -> bytes:
    plain, string = rb'[^][{}"]*', rb'"[^"\\]*(?:\\.[^"\\]*)*"'
    inner = string if depth == 1 else string + b"|" + _container(depth - 1)
    return rb"[\[{]%s(?:(?:%s)%s)*[\]}]" % (plain, inner, plain)


_ROW = re.compile(rb"\s*(null|%s)\s*([,\]])" % _container(4))


class Rows(Sequence[Any]):
    """Reads as the list that it stands for."""

    def __init__(self, data: Data, starts: Sequence[int], ends: Sequence[int]) -> None:
        self._data = data
        self._starts = starts
        self._ends = ends

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, place: int | slice) -> Any:
        if isinstance(place, slice):
            return Rows(self._data, self._starts[place], self._ends[place])
        return orjson.loads(self._data[self._starts[place] : self._ends[place]])


async def read_any_size(data: Data, caller: Caller, read: Callable[[Any], T], parse_whole: Parse = parse_reply) -> T:
    """What `read` makes of the reply. Both steps are one job, so that parsed replies cannot pile up between them."""
    if len(data) < _WHOLE:
        return await offload(len(data) // 2, lambda: read(parse_whole(data)))  # twice as fast as the usual job
    return await offload(len(data), read, await parse_any_size(data, caller))


async def parse_any_size(data: Data, caller: Caller) -> Any:
    if len(data) < LARGE:
        return await offload(len(data), parse_reply, data)
    rest, arrays = await offload(len(data), _take_out_rows, data)
    async with caller.memory.using(await offload(len(rest), cost_of_parsing, rest)):
        return await offload(len(rest), lambda: _put_back(parse_reply(rest), arrays) if arrays else parse_reply(rest))


def _take_out_rows(data: Data) -> tuple[Data, list[Rows]]:
    kept: list[Data] = []
    arrays: list[Rows] = []
    kept_until = searched_until = 0
    while found := _ROWS.search(data, searched_until):
        rows, searched_until = _divide(data, found.end())
        if rows is not None and searched_until - found.end() >= _LONG:
            kept += data[kept_until : found.end()], orjson.dumps({_PLACE: len(arrays)})
            arrays.append(rows)
            kept_until = searched_until
    return b"".join([*kept, data[kept_until:]]) if arrays else data, arrays


def _divide(data: Data, start: int) -> tuple[Rows | None, int]:
    """The array at `start` and its end. One of another shape is left to the parser."""
    starts, ends, at = array("q"), array("q"), start + 1
    while row := _ROW.match(data, at):
        starts.append(row.start(1))
        ends.append(row.end(1))
        at = row.end()
        if row[2] == b"]":
            return Rows(data, starts, ends), at
    return None, at


def _put_back(value: Any, arrays: list[Rows]) -> Any:
    if isinstance(value, dict):
        return arrays[value[_PLACE]] if _PLACE in value else {k: _put_back(v, arrays) for k, v in value.items()}
    return [_put_back(item, arrays) for item in value] if isinstance(value, list) else value
