"""Rows that are Python objects already: any iterable, a data frame or an Arrow table."""

import base64
import datetime
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from logparity._errors import CommandError
from logparity._files.reading import Row, json_number

_MISSING = ("NAType", "NaTType")  # pandas's


def rows_in(given: Any, text_field: str) -> tuple[Row, ...]:
    """A string stands for a row with that field, and a list for one with `messages`."""
    if isinstance(given, Mapping):
        raise TypeError("pass a list of rows, and not one mapping")
    return tuple(_row(number, item, text_field) for number, item in enumerate(_items(given), 1))


def _items(given: Any) -> Iterable[Any]:
    if hasattr(given, "itertuples"):  # pandas
        if not given.columns.is_unique:
            raise CommandError("The data frame has two columns of one name.")
        return list(given.to_dict("records"))
    for method in ("to_dicts", "to_pylist"):  # Polars and Arrow, which iterate over their columns
        if hasattr(given, method):
            return list(getattr(given, method)())
    return (item for item in given)


def _row(number: int, item: Any, text_field: str) -> Row:
    value = plain(item)
    fields = value if isinstance(value, dict) else {"messages" if isinstance(value, list) else text_field: value}
    try:
        msgspec.json.encode(fields)
    except UnicodeEncodeError:
        return Row(number, problem="it has half of a character, as when a text is cut inside an emoji")
    return Row(number, fields)


def plain(value: Any) -> Any:
    """In a form that JSON can hold."""
    if value is None or type(value) in (str, int, bool):
        return value
    if isinstance(value, float):
        return json_number(value)
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if type(value).__name__ in _MISSING:
        return None
    if hasattr(value, "tolist"):  # NumPy's and torch's
        return plain(value.tolist())
    if isinstance(value, int):  # an enumeration
        return int(value)
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)
