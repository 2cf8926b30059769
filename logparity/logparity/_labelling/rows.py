"""Reads the rows of a JSONL or CSV file, one at a time."""

import csv
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from logparity._labelling.template import folded
from logparity._reading import NOT_UTF8, UNDECODED, CommandError, Row, json_rows, open_text, peek_at_json

_DELIMITERS = ",;\t|"
_HEADER_SEARCH = 20  # lines; a title may come first
_LONGEST_FIELD = 2**24


def read_rows(path: Path, needed: Sequence[str], encoding: str | None) -> Iterator[Row]:
    """Blank rows are left out. `needed` are the template's fields, by which a CSV's header is recognised."""
    with open_text(path, encoding) as file:
        is_json, lines = peek_at_json(file, path)
        if is_json:
            yield from json_rows(lines)
        else:
            yield from _table_rows(list(itertools.islice(lines, _HEADER_SEARCH)), lines, needed, path)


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
                raise CommandError(f"{path}, line {line}: a quote opens here and does not close.") from None
            yield Row(line, problem=f"its quotes are wrong: {error}")
            continue
        if cells is None:
            return
        cells = [cell.strip().rstrip("\x1a") for cell in cells]
        if not any(cells) or [*map(folded, cells)] == [*map(folded, header)]:
            continue
        if any(map(UNDECODED.search, cells)):
            yield Row(line, problem=NOT_UTF8)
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
                raise CommandError(f"{path}, line {number}: the header has {repeated!r} twice.")
            return number, delimiter, readings[delimiter]
    first = next((line.strip() for line in opening if line.strip()), None)
    if first is None:
        raise CommandError(f"{path} is empty.")
    raise CommandError(f"{path} has no header with {', '.join(map(repr, needed))}. It starts with {first[:80]!r}.")
