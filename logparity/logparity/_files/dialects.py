"""Finds how a CSV is laid out, and splits it into records.

The header is the first line that names the fields which are asked for. CleverCSV detects the dialect, among those in
which that line does so. Its word on quotes counts only for a file that RFC 4180 cannot read.
"""

import csv
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from logparity._files.reading import NOT_PLAIN_TEXT, NOT_UTF8, UNDECODED, CommandError, folded, suffix_of

Quoting = Literal["double", "backslash", "none"]

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # for a single column
_HEADER_SEARCH = 20  # lines; a title may come first
_SAMPLE = 20_000  # characters for the detector
_LONGEST_FIELD = 2**24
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
class Layout:
    header_line: int
    names: list[str]
    delimiter: str
    quoting: Quoting


@dataclass(frozen=True, slots=True)
class Record:
    line: int
    lines: list[str]
    cells: list[str] = field(default_factory=list)
    error: csv.Error | None = None

    @property
    def is_blank(self) -> bool:
        """A line of two quotes is how a single column's empty cell is written."""
        return not (self.error or any(self.cells) or self.lines[0].strip() == '""')


class EmptyFile(CommandError):
    pass


def find_layout(lines: Callable[[], Iterator[str]], name: str, header: Header, given: TextFormat) -> Layout:
    """`lines` reads the file from its start."""
    csv.field_size_limit(_LONGEST_FIELD)
    opening = list(itertools.islice(lines(), _HEADER_SEARCH))
    for number, line in enumerate(opening, 1):
        if len(line) > _LONGEST_FIELD:
            break
        fitting = [delimiter for delimiter in given.delimiter or _DELIMITERS if header.matches(_names(line, delimiter))]
        if not fitting:
            continue
        delimiter = given.delimiter or _delimiter(fitting, line, opening[number:], name)
        names = _names(line, delimiter)
        if repeated := next((one for one in names if one and names.count(one) > 1), None):
            raise CommandError(f"{name}, line {number}: the header has {repeated!r} twice.")
        if UNDECODED.search(line):
            raise CommandError(f"{name}, line {number}: {NOT_UTF8}.")
        layout = Layout(number, names, delimiter, given.quoting or "double")
        return layout if given.quoting else _with_its_quoting(layout, lines)
    raise _no_header(opening, name, header)


def _names(line: str, delimiter: str) -> list[str]:
    return [name.strip() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]


def _delimiter(fitting: list[str], header: str, below: list[str], name: str) -> str:
    if used := [delimiter for delimiter in fitting if delimiter in header]:
        detected, _ = _detect([header, *below], used)
        return detected or max(used, key=header.count)
    # A single column's commas need no quotes. But if every line has one, the header may be short of a name.
    is_in_doubt = suffix_of(Path(name)) != ".tsv" and all("," in line for line in below if line.strip())
    return "," if is_in_doubt else _NO_DELIMITER


def _no_header(opening: list[str], name: str, header: Header) -> CommandError:
    first = next((line.strip() for line in opening if line.strip()), None)
    if first is None:
        return EmptyFile(f"{name} is empty.")
    fields = ", ".join(map(repr, header.required)) or " or ".join(map(repr, header.optional))
    problem = f"{name} has no header with {fields}. It starts with {first[:80]!r}"
    return CommandError(f"{problem}, and {NOT_UTF8}." if NOT_PLAIN_TEXT.search(first) else f"{problem}.")


def _with_its_quoting(layout: Layout, lines: Callable[[], Iterator[str]]) -> Layout:
    broken = next((record for record in records(lines(), layout) if record.error), None)
    if broken is None:
        return layout
    _, quoting = _detect([layout.delimiter.join(layout.names) + "\n", *broken.lines], [layout.delimiter])
    # With commas, text cannot do without quotes, so one that is left open means a damaged file.
    if quoting == "double" or (quoting == "none" and layout.delimiter != "\t"):
        return layout
    other = replace(layout, quoting=quoting)
    is_even = all(len(record.cells) == len(layout.names) or record.is_blank for record in records(lines(), other))
    return other if is_even else layout


def _detect(lines: list[str], delimiters: list[str]) -> tuple[str | None, Quoting]:
    try:
        from clevercsv.detect import Detector  # the proxy never needs it
    except ImportError:  # it is not installed where it has no wheel
        return None, "double"

    sample = NOT_PLAIN_TEXT.sub("?", "".join(lines)[:_SAMPLE])  # it fails on those
    dialect = Detector().detect(sample, delimiters=delimiters)
    if dialect is None or dialect.delimiter not in delimiters:
        return None, "double"
    if dialect.quotechar != '"':
        return dialect.delimiter, "none"
    return dialect.delimiter, "backslash" if dialect.escapechar == "\\" else "double"


def records(lines: Iterator[str], layout: Layout) -> Iterator[Record]:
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
            yield Record(line, taken.copy(), error=error)
        else:
            yield Record(line, taken.copy(), [_trimmed(cell, taken, layout.quoting) for cell in cells])
        taken.clear()


def _trimmed(cell: str, lines: list[str], quoting: Quoting) -> str:
    """Unless it was quoted, which the reader does not tell."""
    trimmed = cell.strip().rstrip("\x1a")
    if trimmed in (cell, "") or quoting == "none":
        return trimmed
    written = "".join(lines)
    if quoting == "backslash":
        written, cell_as_written = written.replace("\\", ""), cell.replace("\\", "")
    else:
        cell_as_written = cell.replace('"', '""')
    return cell if f'"{cell_as_written}"' in written else trimmed
