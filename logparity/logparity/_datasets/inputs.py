"""The files that `--input` names, as one sequence of rows that can be read more than once."""

import glob
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from logparity._datasets.extras import parquet
from logparity._datasets.folders import has_pictures, picture_rows
from logparity._errors import CommandError
from logparity._files.dialects import EmptyFile, Header, TextFormat
from logparity._files.reading import Row
from logparity._files.tables import TextRows

STANDARD_INPUT = "-"


@dataclass(frozen=True, slots=True)
class Input:
    number: int
    name: str
    rows: Iterable[Row]
    folder: Path | None  # from which its rows' paths start; None for a pipe

    def place(self, row: Row) -> str:
        if isinstance(self.rows, list) and row.fields:
            return os.path.join(self.name, row.fields["image"])
        return f"{self.name}, {self.rows.unit if isinstance(self.rows, TextRows) else 'row'} {row.line}"


class Inputs:
    def __init__(self, files: list[Input]) -> None:
        self.files = files

    def __iter__(self) -> Iterator[tuple[Input, Row]]:
        for file in self.files:
            try:
                for row in file.rows:
                    yield file, row
            except EmptyFile:
                if len(self.files) == 1:  # among several, it is a part that happened to get no rows
                    raise

    def leaves_out(self, number: int, line: int) -> bool:
        """Whether that line of an input that has been read is no part of its table."""
        rows = self.files[number].rows if number >= 0 else None
        return isinstance(rows, TextRows) and rows.leaves_out(line)

    def notes(self) -> list[str]:
        texts = [(file.name, file.rows.notes) for file in self.files if isinstance(file.rows, TextRows)]
        return [f"{name}: {'; '.join(notes)}." for name, notes in texts if notes]


def expand(patterns: Sequence[str], written: Sequence[Path]) -> list[str]:
    """`written` are the files that the run writes, which must not be read as well, now or when it is resumed."""
    names: dict[str, str] = {}
    for pattern in patterns:
        is_pattern = glob.escape(pattern) != pattern and not os.path.exists(pattern)
        for path in written:
            if _matches(path, pattern) if is_pattern else _is_same(path, pattern):
                raise CommandError(f"The input {pattern} takes in {path}, which this run writes.")
        found = sorted(glob.glob(os.path.expanduser(pattern), recursive=True)) if is_pattern else [pattern]
        found = [name for name in found if not (is_pattern and os.path.isdir(name))]
        if not found:
            raise CommandError(f"No file matches {pattern}.")
        for name in found:
            if name != STANDARD_INPUT and not (has_pictures(name) if os.path.isdir(name) else os.path.exists(name)):
                raise CommandError(
                    f"{name} is not a file, or a folder of pictures. "
                    "For a folder's tables, give a pattern such as 'data/*.csv'."
                )
            if os.path.realpath(name) in names:
                raise CommandError(f"{name} is among the inputs twice.")
            names[os.path.realpath(name)] = name
    return list(names.values())


def _matches(path: Path, pattern: str) -> bool:
    whole = os.path.abspath(os.path.expanduser(pattern))
    if "**" in pattern:
        return fnmatchcase(os.path.abspath(path), whole.replace("**" + os.sep, "*"))
    return Path(os.path.abspath(path)).match(whole)


def _is_same(path: Path, name: str) -> bool:
    return path.exists() and os.path.exists(name) and path.samefile(name)


@contextmanager
def open_inputs(names: list[str] | tuple[Row, ...], header: Header, given: TextFormat) -> Iterator[Inputs]:
    """Of files, or of rows that are in memory."""
    if isinstance(names, tuple):
        yield Inputs([Input(0, "the data", names, None)])
        return
    with tempfile.TemporaryDirectory(prefix="logparity-") as folder:
        files = []
        for number, name in enumerate(names):
            shown = "standard input" if name == STANDARD_INPUT else os.fsencode(name).decode(errors="replace")
            if name != STANDARD_INPUT and os.path.isdir(name):
                files.append(Input(number, shown, picture_rows(Path(name)), Path(name)))
                continue
            try:
                path = _rereadable(name, Path(folder, str(number)))
                with path.open("rb") as file:
                    is_parquet = file.read(4) == b"PAR1"
            except OSError as error:
                raise CommandError(f"Cannot read {name}: {error.strerror}.") from None
            rows = parquet().ParquetRows(path, shown) if is_parquet else TextRows(path, shown, header, given)
            files.append(Input(number, shown, rows, path.parent if path == Path(name) else None))
        yield Inputs(files)


def _rereadable(name: str, copy: Path) -> Path:
    """A pipe is copied, since every row is looked at before the first request."""
    if name != STANDARD_INPUT and os.path.isfile(name):
        return Path(name)
    with copy.open("wb") as target:
        if name == STANDARD_INPUT:
            shutil.copyfileobj(sys.stdin.buffer, target)
        else:
            with open(name, "rb") as pipe:
                shutil.copyfileobj(pipe, target)
    return copy
