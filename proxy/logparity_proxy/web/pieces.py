"""Writes a large JSON document in pieces, so that it is never in memory whole."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import orjson

T = TypeVar("T")

_GAP = b"\0"  # JSON never holds this byte


@dataclass(frozen=True, slots=True)
class LongArray:
    """An array that is rendered `step` items at a time, while it is written."""

    items: Sequence[Any]
    render: Callable[[Any], Any]
    step: int


def array_of(items: Sequence[T], render: Callable[[Sequence[T]], Any], step: int) -> Any:
    """`render` makes an array of any run of the items."""
    return render(items) if len(items) <= step else LongArray(items, render, step)


def write(document: Any) -> bytes | Iterator[bytes]:
    """In pieces if it holds a `LongArray`."""
    try:
        return orjson.dumps(document, None, orjson.OPT_PASSTHROUGH_DATACLASS)
    except orjson.JSONEncodeError:
        return _filled(*_outline(document))


def _outline(document: Any) -> tuple[bytes, list[LongArray]]:
    arrays: list[LongArray] = []

    def leave_gap(array: Any) -> orjson.Fragment:
        if not isinstance(array, LongArray):
            raise TypeError
        arrays.append(array)
        return orjson.Fragment(_GAP)

    return orjson.dumps(document, leave_gap, orjson.OPT_PASSTHROUGH_DATACLASS), arrays


def _filled(outline: bytes, arrays: list[LongArray]) -> Iterator[bytes]:
    *texts, last = outline.split(_GAP)
    for text, array in zip(texts, arrays, strict=True):
        for start in range(0, len(array.items), array.step):
            data, inner = _outline(array.render(array.items[start : start + array.step]))
            yield from _filled((b"," if start else text + b"[") + data[1:-1], inner)
        yield b"]"
    yield last
