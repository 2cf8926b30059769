"""The results file: one JSON line for each input row, in order. It is its own record of how far a run has come.

A run appends to it. If a stored line has to change, the run writes a second file beside it, which takes its place at
the end. Either can be cut off at any byte, and is then resumed.
"""

import itertools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

import msgspec

from logparity._datasets.inputs import Input, Inputs
from logparity._datasets.pictures import Pictures
from logparity._datasets.records import encoded, record_of
from logparity._datasets.replacing import create_like, real
from logparity._datasets.resuming import Pending, pair, read_stored, whole_lines
from logparity._datasets.task import Redo, RowTask
from logparity._errors import CommandError
from logparity._files.reading import Row
from logparity_contract.entries import Json


@dataclass(frozen=True, slots=True)
class Work:
    task: RowTask
    inputs: Inputs
    rows: Callable[[], Iterator[tuple[Input, Row]]]  # this worker's share of them
    pictures: Callable[[Input], Pictures]

    def record(self, pending: Pending, result: Json) -> Json:
        return record_of(self.task, pending.file.name if len(self.inputs.files) > 1 else None, pending.row, result)

    def pending(self, stored: Path | None, redo: Redo) -> Iterator[Pending]:
        results = read_stored(stored, self.task) if stored else iter(())
        items = pair(self.rows(), results, self.inputs, self.task)
        return (replace(item, result=None) if self.reasons_to_redo(item, redo) else item for item in items)

    def reasons_to_redo(self, item: Pending, among: Redo) -> Redo:
        row, result = item.row.fields, item.result
        if row is None or result is None or item.row.problem or not among:
            return Redo.NOTHING
        if "error" in result:
            return among & Redo.ERRORS
        return self.task.faults_of_stored(row, result, self.pictures(item.file), among)


class Journal:
    """`finished` are the records that it already ends with, and `pending` the rows after those."""

    def __init__(
        self, file: BinaryIO | None, finished: Iterator[Json], pending: Iterator[Pending], model: str | None
    ) -> None:
        """Without a file it writes to standard output."""
        self.finished, self.pending = finished, pending
        self._file, self._is_stream, self._model = file or sys.stdout.buffer, file is None, model
        self._confirmed = self._size()

    def write(self, record: Json) -> None:
        model = record.get("model", self._model)
        if self._model not in (None, model):
            raise CommandError(f"The earlier rows are from {self._model!r}, and now {model!r} is served.")
        self._model = model
        self._file.write(encoded(record))
        self._file.flush()

    def confirm(self) -> None:
        """All that it holds is known to be of one model."""
        self._confirmed = self._size()

    def take_back(self) -> bool:
        """Drops what has not been confirmed. False on standard output, where that has gone."""
        if self._confirmed is not None:
            self._file.truncate(self._confirmed)
        return self._confirmed is not None

    def _size(self) -> int | None:
        return None if self._is_stream else os.fstat(self._file.fileno()).st_size


@contextmanager
def open_journal(path: Path | None, work: Work, review: Callable[[Path, Path | None], Redo]) -> Iterator[Journal]:
    """Standard output if there is no path. A file is left as it is unless it belongs to this run."""
    if path is None:
        yield Journal(None, iter(()), work.pending(None, Redo.NOTHING), None)
        return
    rewrite = real(path).with_name(f"{real(path).name}.mending")
    with ExitStack() as files:
        file = files.enter_context(path.open("ab"))
        _lock(file, path)
        redo = review(path, rewrite if rewrite.exists() else None)
        rows, size, is_intact = _intact_start(path, work, redo)
        model = next((record["model"] for record in _stored_records(path, work) if "model" in record), None)
        is_intact &= not rewrite.exists()  # which may have come further
        if not is_intact:
            create_like(rewrite, path)
            file = files.enter_context(rewrite.open("ab"))
            rows, size, _ = _intact_start(rewrite, work, Redo.NOTHING)
        if size != os.fstat(file.fileno()).st_size:  # so that a file which needs no change keeps its time
            file.truncate(size)
        finished = itertools.islice(records_in(path if is_intact else rewrite), rows)
        pending = itertools.islice(work.pending(None if is_intact else path, redo), rows, None)
        yield Journal(file, finished, pending, model)
        os.fsync(file.fileno())
    if not is_intact:
        rewrite.replace(real(path))


def records_in(path: Path) -> Iterator[Json]:
    """Without a last line that was cut short."""
    with path.open("rb") as file:
        yield from (msgspec.json.decode(line) for line in file if line.endswith(b"\n"))


def _stored_records(path: Path, work: Work) -> Iterator[Json]:
    return (stored.record for stored in read_stored(path, work.task))


def _intact_start(path: Path, work: Work, redo: Redo) -> tuple[int, int, bool]:
    """How many rows and bytes are just as this run would write them, and whether that is all of the file."""
    rows = size = 0
    pending = work.pending(path, redo)
    for line in whole_lines(path, work.task):
        item = next(pending, None)
        if item is None or item.result is None or encoded(work.record(item, item.result)) != line:
            return rows, size, False
        rows, size = rows + 1, size + len(line)
    return rows, size, True


def _lock(file: BinaryIO, path: Path) -> None:
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CommandError(f"Another run is writing {path}.") from None
