"""Reads JSONL and CSV as people really save them, one row at a time."""

import codecs
import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson

from logparity._labelling.template import LabellingError, folded

_DELIMITERS = ",;\t|"
_HEADER_SEARCH = 20  # lines; a title may come first
_LONGEST_FIELD = 2**24
_UNDECODED = re.compile("[\udc80-\udcff]")
_BOMS = ((codecs.BOM_UTF32_LE, "utf-32"), (codecs.BOM_UTF16_LE, "utf-16"), (codecs.BOM_UTF16_BE, "utf-16"))


@dataclass(frozen=True, slots=True)
class Row:
    line: int  # where it starts
    fields: dict[str, Any] | None = None
    problem: str | None = None


def read_rows(path: Path, needed: Sequence[str], encoding: str | None) -> Iterator[Row]:
    """Blank rows are left out. `needed` are the template's fields, by which a CSV's header is recognised."""
    try:
        encoding = encoding or _stated_encoding(path)
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            lines = itertools.chain([file.readline().lstrip("\ufeff")], file)
            opening = list(itertools.islice(lines, _HEADER_SEARCH))
            first = next((line.strip() for line in opening if line.strip()), "")
            if path.suffix.lower() in (".jsonl", ".ndjson", ".json") or (first[:1] == "{" and first[-1:] == "}"):
                if first in ("[", "{") or first.startswith("[{"):
                    raise LabellingError(f"{path} is one JSON document. JSONL has one object on each line.")
                yield from _json_rows(itertools.chain(opening, lines))
            else:
                yield from _table_rows(opening, lines, needed, path)
    except (OSError, LookupError, UnicodeError) as error:
        raise LabellingError(f"Cannot read {path}: {error}") from None


def _stated_encoding(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(512)
    if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"PAR1")):
        raise LabellingError(f"{path} is a spreadsheet or a packed file. Save it as CSV or JSONL.")
    encoding = next((name for mark, name in _BOMS if start.startswith(mark)), None)
    if encoding is None and b"\0" in start:
        raise LabellingError(f"{path} is not UTF-8. Name its encoding, such as --encoding utf-16-le.")
    return encoding or "utf-8"


def _undecoded(line: int) -> Row:
    return Row(line, problem="it is not UTF-8; name the file's encoding, such as --encoding cp1252")


def _json_rows(lines: Iterable[str]) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        if not (line := line.lstrip("\ufeff").strip().rstrip("\x1a")):  # joined files bring a BOM each
            continue
        if _UNDECODED.search(line):
            yield _undecoded(number)
            continue
        try:
            value = orjson.loads(line)
        except orjson.JSONDecodeError as error:
            yield Row(number, problem=f"it is not JSON: {error.msg}")
        else:
            yield Row(number, value) if isinstance(value, dict) else Row(number, problem="it is not a JSON object")


def _table_rows(opening: list[str], rest: Iterable[str], needed: Sequence[str], path: Path) -> Iterator[Row]:
    csv.field_size_limit(_LONGEST_FIELD)
    skipped, delimiter, header = _find_header(opening, needed, path)
    reader = _reader(itertools.chain(opening[skipped:], rest), delimiter)
    while True:
        line = skipped + reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if skipped + reader.line_num > line:  # the rows between were read as one field
                raise LabellingError(f"{path}, line {line}: a quote opens here and does not close.") from None
            yield Row(line, problem=f"its quotes are wrong: {error}")
            continue
        if cells is None:
            return
        cells = [cell.strip().rstrip("\x1a") for cell in cells]
        if not any(cells) or [*map(folded, cells)] == [*map(folded, header)]:
            continue
        if any(map(_UNDECODED.search, cells)):
            yield _undecoded(line)
        elif any(cells[len(header) :]) or any(
            cell for name, cell in zip(header, cells, strict=False) if not name and header.index(name)
        ):
            yield Row(line, problem=f"it has more fields than the header; quote text that holds {delimiter!r}")
        elif len(cells) < max(index for index, name in enumerate(header, 1) if name):
            yield Row(line, problem="it has fewer fields than the header")
        else:
            yield Row(line, {name: cell for name, cell in zip(header, cells, strict=False) if name})


def _reader(lines: Iterable[str], delimiter: str) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)


def _find_header(opening: list[str], needed: Sequence[str], path: Path) -> tuple[int, str, list[str]]:
    """The first line that names every needed field: how many lines end with it, its delimiter, and its names."""
    wanted = set(map(folded, needed))
    for number, line in enumerate(opening, 1):
        readings = {
            delimiter: [
                name.strip() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            ]
            for delimiter in _DELIMITERS
        }
        fitting = [delimiter for delimiter, names in readings.items() if wanted <= set(map(folded, names))]
        if fitting:
            delimiter = max(fitting, key=lambda candidate: len(readings[candidate]))
            names = [name for name in readings[delimiter] if name]
            if repeated := next((name for name in names if names.count(name) > 1), None):
                raise LabellingError(f"{path}, line {number}: the header has {repeated!r} twice.")
            return number, delimiter, readings[delimiter]
    first = next((line.strip() for line in opening if line.strip()), None)
    if first is None:
        raise LabellingError(f"{path} is empty.")
    raise LabellingError(f"{path} has no header with {', '.join(map(repr, needed))}. It starts with {first[:80]!r}.")
