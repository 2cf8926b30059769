"""Reads the rows of a CSV or JSON file, one at a time.

A CSV's header is the first line that names the fields which are asked for. CleverCSV detects the dialect, among those
in which that line does so. Its word on quotes counts only for a file that RFC 4180 cannot read.
"""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from logparity._reading import (
    NOT_PLAIN_TEXT,
    NOT_UTF8,
    UNDECODED,
    CommandError,
    OneDocument,
    Row,
    bounded_lines,
    document_rows,
    folded,
    json_rows,
    open_text,
    peek_at_json,
    read_text,
    suffix_of,
)

Quoting = Literal["double", "backslash", "none"]

_DELIMITERS = ",;\t|"
_HEADER_SEARCH = 20  # lines; a title may come first
_SAMPLE = 20_000  # characters for the detector
_LONGEST_FIELD, _LONGEST_LINE = 2**24, 2**26
_NO_DELIMITER = "\x1f"  # for a single column
_BACKSLASH = re.compile(r'(\\["\\])|\\')


@dataclass(frozen=True, slots=True)
class TextFormat:
    """What the user has said about a file."""

    encoding: str | None = None
    delimiter: str | None = None
    quoting: Quoting | None = None


@dataclass(frozen=True, slots=True)
class Header:
    """How to know it: by all of `required`, or if there are none, by one of `optional`."""

    required: Sequence[str]
    optional: Sequence[str] = ()

    def matches(self, cells: Iterable[str]) -> bool:
        names = set(map(folded, cells)) - {""}
        if self.required:
            return names.issuperset(map(folded, self.required))
        return not names.isdisjoint(map(folded, self.optional)) if self.optional else bool(names)


@dataclass(frozen=True, slots=True)
class _Layout:
    header_line: int
    names: list[str]
    delimiter: str
    quoting: Quoting


@dataclass(frozen=True, slots=True)
class _Record:
    line: int
    lines: list[str]
    cells: list[str] = field(default_factory=list)
    error: csv.Error | None = None


class EmptyFile(CommandError):
    pass


class TextRows:
    """Can be read again and again. After a whole reading, `notes` say what was left out or decided."""

    def __init__(self, path: Path, name: str, header: Header, given: TextFormat) -> None:
        self.notes: list[str] = []
        self.unit = "line"  # what a row's number counts
        self._path, self._name, self._header, self._given = path, name, header, given
        self._layout: _Layout | None = None

    def __iter__(self) -> Iterator[Row]:
        try:
            with self._open() as (is_json, lines):
                if is_json:
                    yield from json_rows(lines)
                    return
                self._layout = self._layout or self._settle_quoting(self._find_header())
                yield from self._table_rows(lines, self._layout)
        except OneDocument:
            self.unit = "row"
            yield from document_rows(
                read_text(self._path, self._given.encoding, _LONGEST_LINE, name=self._name), self._name
            )

    @contextmanager
    def _open(self) -> Iterator[tuple[bool, Iterator[str]]]:
        with open_text(self._path, self._given.encoding, self._name) as file:
            yield peek_at_json(bounded_lines(file, Path(self._name), _LONGEST_LINE), Path(self._name))

    def _find_header(self) -> _Layout:
        with self._open() as (_, lines):
            opening = list(itertools.islice(lines, _HEADER_SEARCH))
        csv.field_size_limit(_LONGEST_FIELD)
        for number, line in enumerate(opening, 1):
            possible = self._given.delimiter or _DELIMITERS
            if fitting := [delimiter for delimiter in possible if self._header.matches(_names(line, delimiter))]:
                delimiter = self._delimiter(fitting, line, opening[number:])
                names = _names(line, delimiter)
                if repeated := next((name for name in names if name and names.count(name) > 1), None):
                    raise CommandError(f"{self._name}, line {number}: the header has {repeated!r} twice.")
                if UNDECODED.search(line):
                    raise CommandError(f"{self._name}, line {number}: {NOT_UTF8}.")
                return _Layout(number, names, delimiter, self._given.quoting or "double")
        raise self._no_header(opening)

    def _delimiter(self, fitting: list[str], header: str, below: list[str]) -> str:
        if used := [delimiter for delimiter in fitting if delimiter in header]:
            detected, _ = _detect([header, *below], used)
            return detected or max(used, key=header.count)
        if self._given.delimiter:
            return self._given.delimiter
        # A single column's commas need no quotes. But if every line has one, the header may be short of a name.
        is_in_doubt = suffix_of(Path(self._name)) != ".tsv" and all("," in line for line in below if line.strip())
        return "," if is_in_doubt else _NO_DELIMITER

    def _no_header(self, opening: list[str]) -> CommandError:
        first = next((line.strip() for line in opening if line.strip()), None)
        if first is None:
            return EmptyFile(f"{self._name} is empty.")
        fields = ", ".join(map(repr, self._header.required)) or " or ".join(map(repr, self._header.optional))
        problem = f"{self._name} has no header with {fields}. It starts with {first[:80]!r}"
        return CommandError(f"{problem}, and {NOT_UTF8}." if NOT_PLAIN_TEXT.search(first) else f"{problem}.")

    def _settle_quoting(self, layout: _Layout) -> _Layout:
        if self._given.quoting:
            return layout
        with self._open() as (_, lines):
            broken = next((record for record in _records(lines, layout) if record.error), None)
        if broken is None:
            return layout
        _, quoting = _detect([layout.delimiter.join(layout.names) + "\n", *broken.lines], [layout.delimiter])
        # With commas, text cannot do without quotes, so one that is left open means a damaged file.
        if quoting == "double" or (quoting == "none" and layout.delimiter != "\t"):
            return layout
        other = replace(layout, quoting=quoting)
        with self._open() as (_, lines):
            fits = all(len(record.cells) == len(layout.names) or _is_blank(record) for record in _records(lines, other))
        return other if fits else layout

    def _table_rows(self, lines: Iterator[str], layout: _Layout) -> Iterator[Row]:
        blank = spanning = 0
        for record in _records(lines, layout):
            if _is_blank(record):
                blank += 1
                continue
            if len(record.lines) > 1:
                self._check_span(record, layout)
                spanning += 1
            yield _row(record, layout)
        counts = {
            "lines left out above the header": layout.header_line - 1,
            "blank rows left out": blank,
            "rows that span several lines": spanning,
        }
        self.notes = [f"{what}: {count:,}" for what, count in counts.items() if count]
        if layout.quoting != (self._given.quoting or "double"):
            self.notes.append(f"read with --quoting {layout.quoting}")

    def _check_span(self, record: _Record, layout: _Layout) -> None:
        opening = f"{self._name}, line {record.line}: a quote opens here"
        if record.error:
            raise CommandError(f"{opening} and does not close. If quotes are plain text, give --quoting none.")
        if not self._given.quoting and _look_like_rows(record.lines, layout):
            raise CommandError(
                f"{opening} and closes on line {record.line + len(record.lines) - 1}, but each of those lines could "
                "be a row. Give --quoting none if they are, or --quoting double if they are one text."
            )


def _names(line: str, delimiter: str) -> list[str]:
    return [name.strip() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]


def _detect(lines: list[str], delimiters: list[str]) -> tuple[str | None, Quoting]:
    from clevercsv.detect import Detector  # the proxy never needs it

    sample = NOT_PLAIN_TEXT.sub("?", "".join(lines)[:_SAMPLE])  # it fails on those
    dialect = Detector().detect(sample, delimiters=delimiters)
    if dialect is None or dialect.delimiter not in delimiters:
        return None, "double"
    if dialect.quotechar != '"':
        return dialect.delimiter, "none"
    return dialect.delimiter, "backslash" if dialect.escapechar == "\\" else "double"


def _records(lines: Iterator[str], layout: _Layout) -> Iterator[_Record]:
    """Those below the header, each with the lines that it was read from."""
    taken: list[str] = []

    def noting() -> Iterator[str]:
        for line in itertools.islice(lines, layout.header_line, None):
            taken.append(line)
            # The reader would drop a backslash that escapes nothing, as in a path.
            yield _BACKSLASH.sub(lambda found: found[1] or "\\\\", line) if layout.quoting == "backslash" else line

    reader = csv.reader(
        noting(),
        delimiter=layout.delimiter,
        quoting=csv.QUOTE_NONE if layout.quoting == "none" else csv.QUOTE_MINIMAL,
        escapechar="\\" if layout.quoting == "backslash" else None,
        skipinitialspace=True,
        strict=True,
    )
    while True:
        line = layout.header_line + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            yield _Record(line, taken.copy(), error=error)
        else:
            yield _Record(line, taken.copy(), [cell.strip().rstrip("\x1a") for cell in cells])
        taken.clear()


def _is_blank(record: _Record) -> bool:
    """A line of two quotes is how a single column's empty cell is written."""
    return not (record.error or any(record.cells) or record.lines[0].strip() == '""')


def _look_like_rows(lines: list[str], layout: _Layout) -> bool:
    """Prose often has commas, so with those each line must also open with a number, as an id would."""
    rows = [line.split(layout.delimiter) for line in lines if line.strip()]
    if layout.delimiter == "\t":
        return len(layout.names) > 1 and all(len(row) == len(layout.names) and row[0].strip() for row in rows)
    return len(layout.names) > 1 and all(len(row) >= len(layout.names) and row[0].isdigit() for row in rows)


def _row(record: _Record, layout: _Layout) -> Row:
    cells, names = record.cells, layout.names
    if record.error:
        problem = f"its quotes are wrong: {record.error}; if quotes are plain text, give --quoting none"
    elif any(map(UNDECODED.search, cells)):
        problem = NOT_UTF8
    elif len(names) > 1 and [cells[0].lstrip("\ufeff").strip('"'), *cells[1:]] == names:
        problem = "it repeats the header, as when files are joined"
    elif any(cells[len(names) :]) or any(
        cell for name, cell in zip(names, cells, strict=False) if not name and names.index(name)
    ):
        problem = f"it has more fields than the header; quote text that holds {layout.delimiter!r}"
    elif any(names[len(cells) :]):
        problem = "it has fewer fields than the header"
    else:
        return Row(record.line, {name: cell for name, cell in zip(names, cells, strict=False) if name})
    return Row(record.line, problem=problem)
