"""Reads text and JSONL as people really save them, one line at a time."""

import codecs
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import orjson

UNDECODED = re.compile("[\udc80-\udcff]")
NOT_UTF8 = "it is not UTF-8; name the file's encoding, such as --encoding cp1252"
_BOMS = ((codecs.BOM_UTF32_LE, "utf-32"), (codecs.BOM_UTF16_LE, "utf-16"), (codecs.BOM_UTF16_BE, "utf-16"))


class CommandError(Exception):
    """A fault of the whole run, which the user must mend."""


@dataclass(frozen=True, slots=True)
class Row:
    line: int  # where it starts
    fields: dict[str, Any] | None = None
    problem: str | None = None


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[TextIO]:
    """Bytes that the encoding cannot read become `UNDECODED` characters, so that their line can be named."""
    try:
        with path.open("rb") as file:
            encoding = encoding or _stated_encoding(file.peek(512)[:512], path)
            with io.TextIOWrapper(file, encoding, errors="surrogateescape") as text:
                yield text
    except (OSError, LookupError, UnicodeError) as error:
        raise CommandError(f"Cannot read {path}: {error}") from None


def _stated_encoding(start: bytes, path: Path) -> str:
    if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"PAR1")):
        raise CommandError(f"{path} is a spreadsheet or a packed file. Save it as text, such as CSV or JSONL.")
    encoding = next((name for mark, name in _BOMS if start.startswith(mark)), None)
    if encoding is None and b"\0" in start:
        raise CommandError(f"{path} is not UTF-8. Name its encoding, such as --encoding utf-16-le.")
    return encoding or "utf-8"


def read_text(path: Path, encoding: str | None, longest: int) -> str:
    """Without the last line break, which editors add."""
    with open_text(path, encoding) as file:
        text = file.read(longest + 3).removeprefix("\ufeff").removesuffix("\n")
    if len(text) > longest:
        raise CommandError(f"{path} has more than {longest:,} characters, which is the limit.")
    if stray := UNDECODED.search(text):
        line = text.count("\n", 0, stray.start()) + 1
        raise CommandError(f"{path}, line {line}: {NOT_UTF8}.")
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
    is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json") or (start[:1] == "{" and start[-1:] == "}")
    if is_json and (start in ("[", "{") or start.startswith("[{")):
        raise CommandError(f"{path} is one JSON document. JSONL has one object on each line.")
    return is_json, itertools.chain(itertools.repeat("\n", blanks), [first.lstrip("\ufeff")], lines)


def filled_lines(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Those that are not blank, trimmed, each with its number."""
    for number, line in enumerate(lines, 1):
        if line := line.lstrip("\ufeff").strip().rstrip("\x1a"):  # joined files bring a BOM each
            yield number, line


def json_rows(lines: Iterable[str]) -> Iterator[Row]:
    for number, line in filled_lines(lines):
        if UNDECODED.search(line):
            yield Row(number, problem=NOT_UTF8)
            continue
        try:
            value = orjson.loads(line)
        except orjson.JSONDecodeError as error:
            yield Row(number, problem=f"it is not JSON: {error.msg}")
        else:
            yield Row(number, value) if isinstance(value, dict) else Row(number, problem="it is not a JSON object")
