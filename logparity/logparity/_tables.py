"""Reads the rows of a CSV or JSON file, one at a time."""

from collections.abc import Iterator
from pathlib import Path

from logparity._dialects import Header, Layout, Record, TextFormat, find_layout, records
from logparity._reading import (
    NOT_UTF8,
    UNDECODED,
    CommandError,
    OneDocument,
    Row,
    bounded_lines,
    document_rows,
    json_rows,
    open_text,
    peek_at_json,
    read_text,
)

_LONGEST_LINE = 2**26


class TextRows:
    """Can be read again and again. After a whole reading, `notes` say what was left out or decided."""

    def __init__(self, path: Path, name: str, header: Header, given: TextFormat) -> None:
        self.notes: list[str] = []
        self.unit = "line"  # what a row's number counts
        self._path, self._name, self._header, self._given = path, name, header, given
        self._layout: Layout | None = None

    def __iter__(self) -> Iterator[Row]:
        try:
            is_json, lines = self._peek()
        except OneDocument:
            self.unit = "row"
            text = read_text(self._path, self._given.encoding, _LONGEST_LINE, name=self._name)
            return document_rows(text, self._name)
        if is_json:
            return json_rows(lines)
        self._layout = self._layout or find_layout(lambda: self._peek()[1], self._name, self._header, self._given)
        return self._table_rows(lines, self._layout)

    def _peek(self) -> tuple[bool, Iterator[str]]:
        return peek_at_json(self._lines(), Path(self._name))

    def _lines(self) -> Iterator[str]:
        with open_text(self._path, self._given.encoding, self._name) as file:
            yield from bounded_lines(file, Path(self._name), _LONGEST_LINE)

    def _table_rows(self, lines: Iterator[str], layout: Layout) -> Iterator[Row]:
        blank = spanning = first_span = 0
        for record in records(lines, layout):
            if record.is_blank:
                blank += 1
                continue
            if len(record.lines) > 1:
                self._check_span(record, layout)
                spanning, first_span = spanning + 1, first_span or record.line
            yield _row(record, layout)
        counts = {
            "lines left out above the header": layout.header_line - 1,
            "blank rows left out": blank,
            f"rows that span several lines, the first from line {first_span}": spanning,
        }
        self.notes = [f"{what}: {count:,}" for what, count in counts.items() if count]
        if layout.quoting != (self._given.quoting or "double"):
            self.notes.append(f"read with --quoting {layout.quoting}")

    def _check_span(self, record: Record, layout: Layout) -> None:
        opening = f"{self._name}, line {record.line}: a quote opens here"
        if record.error:
            raise CommandError(f"{opening} and does not close. If quotes are plain text, give --quoting none.")
        if not self._given.quoting and _look_like_rows(record.lines, layout):
            raise CommandError(
                f"{opening} and closes on line {record.line + len(record.lines) - 1}, but each of those lines could "
                "be a row. Give --quoting none if they are, or --quoting double if they are one text."
            )


def _look_like_rows(lines: list[str], layout: Layout) -> bool:
    """Prose often has commas, so with those each line must also open with a number, as an id would."""
    rows = [line.split(layout.delimiter) for line in lines if line.strip()]
    if layout.delimiter == "\t":
        return len(layout.names) > 1 and all(len(row) == len(layout.names) and row[0].strip() for row in rows)
    return len(layout.names) > 1 and all(len(row) >= len(layout.names) and row[0].isdigit() for row in rows)


def _row(record: Record, layout: Layout) -> Row:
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
