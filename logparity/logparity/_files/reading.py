"""Reads text and JSONL as people really save them, one line at a time."""

import io
import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO, cast

import msgspec
from xopen import xopen

from logparity._errors import CommandError

UNDECODED = re.compile("[\udc80-\udcff]")
NOT_PLAIN_TEXT = re.compile("[\0\udc80-\udcff]")  # a NUL is most often of UTF-16 without its mark
NOT_UTF8 = "it is not UTF-8; name the file's encoding, such as --encoding cp1252"
SAVE_AS_UTF8 = "it is not UTF-8; save the file as that"  # where no flag names its encoding
_NOT_TEXT = {b"PK\x03\x04": "a spreadsheet or a ZIP archive", b"\xd0\xcf\x11\xe0": "a spreadsheet", b"PAR1": "Parquet"}
MOST_VALUES = 2**22  # in one row
_ARRAY_OF_OBJECTS = re.compile(r"\[\s*\{")
_SPACING = re.compile(r"[\s_-]+")


@dataclass(frozen=True, slots=True)
class Row:
    line: int  # where it starts
    fields: dict[str, Any] | None = None
    problem: str | None = None  # there is one wherever there are no fields
    is_remark: bool = False  # whether it seems to have been pasted with the table


@contextmanager
def open_text(path: Path, encoding: str | None, name: str | None = None) -> Iterator[TextIO]:
    """Unpacks the file if it is compressed. `name` is what messages call it.

    Bytes that the encoding cannot read become `UNDECODED` characters, so that their line can be named. A legacy
    encoding is never guessed, since a wrong guess would change the text in silence.
    """
    try:
        with path.open("rb") as packed, xopen(packed, "rb", threads=0) as file:
            start = cast(io.BufferedReader, file).peek(4)[:4]
            if start in _NOT_TEXT:
                raise CommandError(f"{name or path} is {_NOT_TEXT[start]}. Save it as text, such as CSV or JSONL.")
            with io.TextIOWrapper(file, encoding or json.detect_encoding(start), errors="surrogateescape") as text:
                yield text
    except CommandError:
        raise
    except Exception as error:  # each decompressor has errors of its own
        raise CommandError(f"Cannot read {name or path}: {error}") from None


def suffix_of(path: Path) -> str:
    """In lower case, and without that of a compression."""
    return (path.with_suffix("") if is_packed(path) else path).suffix.lower()


def is_packed(path: Path) -> bool:
    return path.suffix in (".gz", ".zst", ".bz2", ".xz")


def folded(name: str) -> str:
    """Fields are matched whatever their case and spacing."""
    return _SPACING.sub(" ", name).strip().casefold()


def read_text(
    path: Path, encoding: str | None, longest: int, *, name: str | None = None, undecoded: str = NOT_UTF8
) -> str:
    """Without the last line break, which editors add."""
    with open_text(path, encoding, name) as file:
        text = file.read(longest + 3).removeprefix("\ufeff").removesuffix("\n")
    if len(text) > longest:
        raise CommandError(f"{name or path} has more than {longest:,} characters, which is the limit.")
    if stray := NOT_PLAIN_TEXT.search(text):
        line = text.count("\n", 0, stray.start()) + 1
        raise CommandError(f"{name or path}, line {line}: {undecoded}.")
    return text


def bounded_lines(file: TextIO, path: Path, longest: int) -> Iterator[str]:
    """A line past the limit is refused before it has been read whole."""
    for number, line in enumerate(iter(lambda: file.readline(longest + 1), ""), 1):
        if len(line.removesuffix("\n")) > longest:
            raise CommandError(f"{path}, line {number}: it has more than {longest:,} characters, which is the limit.")
        yield line


def peek_at_json(lines: Iterator[str], path: Path) -> tuple[bool, Iterator[str]]:
    """Whether the file is JSONL, and all of its lines."""
    blanks, first = 0, ""
    for first in lines:
        if first.lstrip("\ufeff").strip():
            break
        blanks += 1
    start = first.lstrip("\ufeff").strip()
    is_json = is_named_json(path) or (start[:1] == "{" and start[-1:] == "}")
    if is_json and opens_document(start):
        raise CommandError(f"{path} is one JSON document. JSONL has one object on each line.")
    return is_json, itertools.chain(itertools.repeat("\n", blanks), [first.lstrip("\ufeff")], lines)


def is_named_json(path: Path) -> bool:
    return suffix_of(path) in (".jsonl", ".ndjson", ".json")


def opens_document(first_line: str) -> bool:
    return first_line in ("[", "{") or _ARRAY_OF_OBJECTS.match(first_line) is not None


def filled_lines(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Those that are not blank, trimmed, each with its number."""
    for number, line in enumerate(lines, 1):
        if line := line.lstrip("\ufeff").strip().rstrip("\x1a"):  # joined files bring a BOM each
            yield number, line


def json_rows(lines: Iterable[str]) -> Iterator[Row]:
    """As Python writes them too: an integer keeps every digit, `NaN` is null, and an infinity becomes text."""
    repeated: list[str] = []

    def as_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields = dict(pairs)
        if len(fields) < len(pairs):
            repeated.extend(name for name, value in pairs if value != fields[name])
        return fields

    decoder = json.JSONDecoder(object_pairs_hook=as_object, parse_float=json_number, parse_constant=json_number)
    for number, line in filled_lines(lines):
        repeated.clear()
        row = _json_row(number, line, decoder)
        yield Row(number, row.fields, row.problem or f"it has two values for {repeated[0]!r}") if repeated else row


def has_too_many_values(text: str) -> bool:
    """Each takes far more memory than its few characters. Marks inside strings count too."""
    return len(text) > MOST_VALUES and sum(map(text.count, "[{,")) > MOST_VALUES


def _json_row(number: int, line: str, decoder: json.JSONDecoder) -> Row:
    if UNDECODED.search(line):
        return Row(number, problem=NOT_UTF8)
    if has_too_many_values(line):
        return Row(number, problem=f"it has more than {MOST_VALUES:,} values, which is the limit")
    try:
        value = decoder.decode(line)
        msgspec.json.encode(value)
    except UnicodeEncodeError as error:
        half = ascii(error.object[error.start])
        return Row(number, problem=f"it has half of a character, {half}, as when a text is cut inside an emoji")
    except json.JSONDecodeError as error:
        return Row(number, problem=f"it is not JSON: {error.msg.removesuffix(' at')} at column {error.colno}")
    except (ValueError, RecursionError):
        return Row(number, problem="it has a number that is too long, or is nested too deeply")
    return Row(number, value) if isinstance(value, dict) else Row(number, problem="it is not a JSON object")


def json_number(given: str | float) -> float | str | None:
    """In a form that JSON can hold."""
    number = float(given)
    if math.isnan(number):
        return None
    return number if math.isfinite(number) else str(given)
