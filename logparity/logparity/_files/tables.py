"""Reads the rows of a CSV or JSON file, one at a time."""

import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path

from logparity._errors import CommandError
from logparity._files.dialects import Header, Layout, Record, TextFormat, find_layout, records
from logparity._files.json_arrays import items_of
from logparity._files.pasted import count_below, fence_before_json, is_fence, is_rule
from logparity._files.reading import (
    NOT_UTF8,
    UNDECODED,
    Row,
    bounded_lines,
    is_named_json,
    json_rows,
    open_text,
    opens_document,
    peek_at_json,
)

_LONGEST_LINE, _PIECE = 2**26, 2**16  # characters
_OPENING_LINES, _LONGEST_REMARK = 20, 3
_SENTENCE = re.compile(r"[^\W\d]\S* \S+ .*\s*")
_OTHER_QUOTING = 'give --quoting none if quotes are plain text, or --quoting backslash if they are written \\"'
_STANDS_APART = "it stands apart below the table, like a remark; if it is a row, delete the blank line above it"


class TextRows:
    """Can be read again and again. After a whole reading, `notes` say what was left out or decided."""

    def __init__(self, path: Path, name: str, header: Header, given: TextFormat) -> None:
        self.notes: list[str] = []
        self.unit = "line"  # what a row's number counts
        self._path, self._name, self._header, self._given = path, name, header, given
        self._layout: Layout | None = None
        self._rule, self._closing_fence = 0, math.inf  # their lines
        self._remarks: float | None = None

    def __iter__(self) -> Iterator[Row]:
        path = Path(self._name)
        opening = list(itertools.islice(self._pieces(), _OPENING_LINES))
        fence = fence_before_json(opening)
        first = next(filter(None, (line.lstrip("\ufeff").strip() for line in opening[fence:])), "")
        if opens_document(first) and (fence or is_named_json(path) or first != "{"):
            self.unit = "row"
            return json_rows(items_of(self._unfenced(self._pieces(), fence), self._name, _LONGEST_LINE))
        if fence:
            return json_rows(self._unfenced(self._lines(), fence))
        is_json, lines = self._peek()
        if is_json:
            return json_rows(lines)
        self._layout = self._layout or find_layout(self._peek()[1], self._name, self._header, self._given)
        return self._table_rows(lines, self._layout, any(map(is_fence, opening[: self._layout.header_line])))

    def leaves_out(self, line: int) -> bool:
        """Known after a whole reading."""
        return line == self._rule or line >= self._closing_fence

    def _peek(self) -> tuple[bool, Iterator[str]]:
        return peek_at_json(self._lines(), Path(self._name))

    def _lines(self) -> Iterator[str]:
        with open_text(self._path, self._given.encoding, self._name) as file:
            yield from bounded_lines(file, Path(self._name), _LONGEST_LINE)

    def _pieces(self) -> Iterator[str]:
        """Lines, of which a long one comes in parts."""
        with open_text(self._path, self._given.encoding, self._name) as file:
            yield from iter(lambda: file.readline(_PIECE), "")

    def _unfenced(self, lines: Iterator[str], fence: int) -> Iterator[str]:
        """Blank lines stand for those down to the opening fence, so that the rest keep their numbers."""
        below = 0
        for number, line in enumerate(lines, 1):
            if fence and number > fence and is_fence(line):
                below = count_below(lines, number, self._name)
                break
            yield line if number > fence else "\n"
        self.notes = [f"lines left out around the fenced block: {fence + below:,}"] if fence else []

    def _table_rows(self, lines: Iterator[str], layout: Layout, is_fenced: bool) -> Iterator[Row]:
        if self._remarks is None:
            has_prose_above = layout.header_line > 1 and not is_fenced
            self._remarks = _start_of_remarks(records(self._peek()[1], layout)) if has_prose_above else math.inf
        remarks = self._remarks
        blank = spanning = first_span = below = 0
        for record in records(lines, layout):
            if is_fenced and is_fence(record.lines[0]):
                self._closing_fence, below = record.line, count_below(lines, record.line, self._name)
                break
            if record.is_blank:
                blank += 1
                continue
            if len(record.lines) > 1:
                self._check_span(record, layout)
                spanning, first_span = spanning + 1, first_span or record.line
            if record.line == layout.header_line + 1 and layout.delimiter == "|" and is_rule(record.cells):
                self._rule = record.line
            elif is_fence(record.lines[0]):
                yield Row(record.line, problem="it is a Markdown fence; quote it if it is text", is_remark=True)
            elif record.line >= remarks:
                yield Row(record.line, problem=_STANDS_APART, is_remark=True)
            else:
                yield _row(record, layout)
        counts = {
            "lines left out above the header": max(layout.header_line - 1, 0),
            "lines left out below the table": below,
            "blank rows left out": blank,
            f"rows that span several lines, the first from line {first_span}": spanning,
        }
        self.notes = [f"{what}: {count:,}" for what, count in counts.items() if count]

    def _check_span(self, record: Record, layout: Layout) -> None:
        opening = f"{self._name}, line {record.line}: a quote opens here"
        if record.error:
            raise CommandError(f"{opening} and does not close; {_OTHER_QUOTING}.")
        if not self._given.quoting and _look_like_rows(record.lines, layout):
            raise CommandError(
                f"{opening} and closes on line {record.line + len(record.lines) - 1}, but each of those lines could "
                "be a row. Give --quoting none if they are, or --quoting double if they are one text."
            )


def _start_of_remarks(table: Iterator[Record]) -> float:
    """The line of a few last sentences, after a table's only gap."""
    above, gaps, was_blank = 0, 0, False
    below: list[Record] = []
    for record in table:
        gaps += was_blank and not record.is_blank and above > 0
        was_blank = record.is_blank
        if gaps > 1 or len(below) > _LONGEST_REMARK:
            return math.inf
        if not record.is_blank:
            above += not gaps
            below += [record] if gaps else []
    is_prose = 0 < len(below) <= _LONGEST_REMARK and all(_SENTENCE.fullmatch(record.lines[0]) for record in below)
    return below[0].line if is_prose else math.inf


def _look_like_rows(lines: list[str], layout: Layout) -> bool:
    """Prose often has commas, so with those each line must also open with a number, as an id would."""
    rows = [line.split(layout.delimiter) for line in lines if line.strip()]
    if layout.delimiter == "\t":
        return len(layout.names) > 1 and all(len(row) == len(layout.names) and row[0].strip() for row in rows)
    return len(layout.names) > 1 and all(len(row) >= len(layout.names) and row[0].isdigit() for row in rows)


def _row(record: Record, layout: Layout) -> Row:
    cells, names = record.cells, layout.names
    naming = "the header" if layout.header_line else "--columns"
    if record.error:
        problem = f"its quotes are wrong: {record.error}; {_OTHER_QUOTING}"
    elif any(map(UNDECODED.search, cells)):
        problem = NOT_UTF8
    elif len(names) > 1 and [cell.strip().lstrip("\ufeff").strip('"') for cell in cells] == names:
        problem = "it repeats the header, as when files are joined" if layout.header_line else "it is a header"
    elif any(cells[len(names) :]) or any(
        cell for name, cell in zip(names, cells, strict=False) if not name and names.index(name)
    ):
        problem = f"it has more fields than {naming}; quote text that holds {layout.delimiter!r}"
    elif any(names[len(cells) :]):
        problem = f"it has fewer fields than {naming}"
    else:
        return Row(record.line, {name: cell for name, cell in zip(names, cells, strict=False) if name})
    return Row(record.line, problem=problem)
