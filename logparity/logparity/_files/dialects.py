"""Finds how a CSV is laid out, and splits it into records.

The header is the first line that names the fields which are asked for. Where it does so with several delimiters,
CleverCSV picks one. Quoting is never guessed, since a wrong guess would change the text in silence.
"""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from logparity._errors import CommandError
from logparity._files.reading import NOT_PLAIN_TEXT, NOT_UTF8, UNDECODED, folded, suffix_of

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
    columns: Sequence[str] = ()  # the names for a CSV that has no header

    def __post_init__(self) -> None:
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\\ \r\n'):
            raise CommandError("--delimiter is `tab`, or one character other than a quote, a backslash or a space.")
        if not all(self.columns) or len(set(map(folded, self.columns))) < len(self.columns):
            raise CommandError("--columns needs a name for each column, and none twice.")


@dataclass(frozen=True, slots=True)
class Header:
    """How to know it: by all of `required`, or if there are none, by one of `optional`."""

    required: Sequence[str]
    optional: Sequence[str] = ()
    can_be_named: bool = True  # whether the command has --columns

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


def find_layout(lines: Iterator[str], name: str, header: Header, given: TextFormat) -> Layout:
    csv.field_size_limit(_LONGEST_FIELD)
    opening = list(itertools.islice(lines, _HEADER_SEARCH))
    if given.columns:
        return _without_header(opening, name, list(given.columns), given)
    for number, line in enumerate(opening, 1):
        if len(line) > _LONGEST_FIELD:
            break
        fitting = [delimiter for delimiter in given.delimiter or _DELIMITERS if header.matches(_names(line, delimiter))]
        if not fitting:
            continue
        used = [delimiter for delimiter in fitting if delimiter in line]
        delimiter = given.delimiter or _delimiter(used, line, opening[number:], name)
        names = _names(line, delimiter)
        if repeated := next((one for one in names if one and names.count(one) > 1), None):
            raise CommandError(f"{name}, line {number}: the header has {repeated!r} twice.")
        if UNDECODED.search(line):
            raise CommandError(f"{name}, line {number}: {NOT_UTF8}.")
        return Layout(number, names, delimiter, given.quoting or "double")
    raise _no_header(opening, name, header)


def _without_header(opening: list[str], name: str, names: list[str], given: TextFormat) -> Layout:
    filled = [line[:_LONGEST_FIELD] for line in opening if line.strip()]
    if not filled:
        raise EmptyFile(f"{name} is empty.")
    if given.delimiter or len(names) == 1:
        return Layout(0, names, given.delimiter or _NO_DELIMITER, given.quoting or "double")
    cells = {one: next(csv.reader(filled, delimiter=one, skipinitialspace=True)) for one in _DELIMITERS}
    fitting = [one for one in _DELIMITERS if len(cells[one]) >= len(names) and not any(cells[one][len(names) :])]
    if not fitting:
        raise CommandError(f"{name} does not have {len(names)} columns. It starts with {filled[0].strip()[:80]!r}.")
    return Layout(0, names, _delimiter(fitting, filled[0], filled[1:], name), given.quoting or "double")


def _names(line: str, delimiter: str) -> list[str]:
    return [name.strip() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]


def _delimiter(fitting: list[str], first: str, below: list[str], name: str) -> str:
    if len(fitting) == 1:
        return fitting[0]
    if not fitting:  # A single column's commas need no quotes. But if every line has one, the header may lack a name.
        has_more = suffix_of(Path(name)) != ".tsv" and all("," in line for line in below if line.strip())
        return "," if has_more else _NO_DELIMITER
    with suppress(ImportError):  # it is not installed where it has no wheel
        from clevercsv.detect import Detector

        sample = NOT_PLAIN_TEXT.sub("?", "".join([first, *below])[:_SAMPLE])  # it fails on those
        if (dialect := Detector().detect(sample, delimiters=fitting)) and dialect.delimiter in fitting:
            return str(dialect.delimiter)
    raise CommandError(f"{name} could be split at {' or '.join(map(repr, fitting))}. Say which with --delimiter.")


def _no_header(opening: list[str], name: str, header: Header) -> CommandError:
    first = next((line.strip() for line in opening if line.strip()), None)
    if first is None:
        return EmptyFile(f"{name} is empty.")
    fields = ", ".join(map(repr, header.required)) or " or ".join(map(repr, header.optional))
    problem = f"{name} has no header with {fields}. It starts with {first[:80]!r}"
    if NOT_PLAIN_TEXT.search(first):
        return CommandError(f"{problem}, and {NOT_UTF8}.")
    return CommandError(f"{problem}.{' If it has no header, name its columns with --columns.' * header.can_be_named}")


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
