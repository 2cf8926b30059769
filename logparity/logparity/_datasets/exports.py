"""Where results go. Only plain JSONL can be resumed, so any other form is made from a journal when that is complete."""

import csv
import itertools
import operator
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from xopen import xopen

from logparity._datasets.extras import parquet
from logparity._datasets.fields import as_text
from logparity._datasets.journal import records_in
from logparity._datasets.records import encoded
from logparity._datasets.replacing import create_like, real
from logparity._datasets.resuming import opens_like_results
from logparity._datasets.task import RowTask
from logparity._errors import CommandError
from logparity._files.reading import is_packed, suffix_of
from logparity_contract.entries import Json

OutputFormat = Literal["jsonl", "csv", "parquet"]

_FORMATS: dict[str, OutputFormat] = {".csv": "csv", ".parquet": "parquet"}
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")  # with the full-width signs
_NUMBER = re.compile(r"-\d+(\.\d+)?([eE][+-]?\d+)?")


@contextmanager
def exporting(
    output: Path | None, given: OutputFormat | None, task: RowTask, say: Callable[[str], None]
) -> Iterator[Path | None]:
    """Yields the journal to write."""
    form = given or _FORMATS.get(suffix_of(output) if output else "", "jsonl")
    if output is not None and output.exists() and not output.is_file():
        raise CommandError(f"Cannot write {output}: it is not a file. For standard output, leave out --output.")
    if (form == "jsonl" and not (output and is_packed(output))) or (not given and _is_a_journal(output)):
        yield output
        return
    if form == "parquet":
        parquet()  # so that a missing extra is found before the work
        if output and is_packed(output):
            raise CommandError(f"Parquet packs itself, so leave {output.suffix} out of the output's name.")
    if output is None:
        with tempfile.TemporaryDirectory(prefix="logparity-") as folder:
            yield (journal := Path(folder, "journal"))
            _export(lambda: records_in(journal), Path(folder, "export"), form, task)
            with Path(folder, "export").open("rb") as export:
                shutil.copyfileobj(export, sys.stdout.buffer)
        return
    journal = output.with_name(f"{output.name}.journal")
    if output.exists() and output.stat().st_size and not journal.exists():
        raise CommandError(
            f"{output} is there already, without {journal.name} to resume from. Delete it, or name another."
        )
    if not journal.exists():
        create_like(journal, output)
    before, is_edited = _stamp(output), not _is_an_export(output, journal, form, task)
    stored = _stamp(journal)
    yield journal
    if not is_edited and _stamp(output) == before:
        unfinished = real(output).with_name(f".unfinished-{output.name}")
        create_like(unfinished, output)
        _export(lambda: records_in(journal), unfinished, form, task)
        unfinished.replace(real(output))
    elif is_edited and _stamp(journal) == stored:
        say(f"{output} has been changed since it was written, so it is left as it is.")
    else:
        raise CommandError(
            f"{output} has been changed since it was written, so it is left as it is. The new results are in "
            f"{journal.name}: move {output.name} away, and run this again to get them."
        )


def _stamp(path: Path) -> tuple[int, int, int] | None:
    about = path.stat() if path.exists() else None
    return about and (about.st_size, about.st_ino, about.st_mtime_ns if about.st_size else 0)


def _is_an_export(output: Path, journal: Path, form: OutputFormat, task: RowTask) -> bool:
    """Whether it holds nothing but the journal's first rows, as they were written when the journal ended there."""
    if not output.exists() or not output.stat().st_size:
        return True
    with tempfile.TemporaryDirectory(prefix="logparity-") as folder:
        try:
            rows, again = _count_rows(output, form), Path(folder, output.name)
            _export(lambda: itertools.islice(records_in(journal), rows), again, form, task)
            if form == "parquet":
                return bool(parquet().are_equal(output, again))
            with xopen(output, "rb", threads=0) as one, xopen(again, "rb", threads=0) as other:
                return all(itertools.starmap(operator.eq, itertools.zip_longest(one, other)))
        except Exception:  # an editor may have left anything there, and each reader has errors of its own
            return False


def _count_rows(output: Path, form: OutputFormat) -> int:
    if form == "parquet":
        return int(parquet().count_rows(output))
    with xopen(output, "rt", threads=0, newline="") as file:
        csv.field_size_limit(2**31 - 1)
        return sum(1 for _ in csv.reader(file)) - 1 if form == "csv" else sum(line.endswith("\n") for line in file)


def _is_a_journal(output: Path | None) -> bool:
    """The first release wrote JSONL whatever the name."""
    if output is None or not output.exists():
        return False
    with output.open("rb") as file:
        return bool(start := file.read(20)) and opens_like_results(start)


def _export(records: Callable[[], Iterable[Json]], path: Path, form: OutputFormat, task: RowTask) -> None:
    absent = set(task.optional_columns)
    for record in records() if absent else ():
        absent -= record.keys()
    if form == "parquet":
        parquet().write_parquet(records, path, task, absent)
    elif form == "csv":
        _write_csv(records, path, task, absent)
    else:
        with xopen(path, "wb", threads=0) as target:
            target.writelines(map(encoded, records()))


def _write_csv(records: Callable[[], Iterable[Json]], path: Path, task: RowTask, absent: set[str]) -> None:
    fields = dict.fromkeys(f"row.{name}" for record in records() for name in record["row"] or ())
    columns = ["version", "task", "input", "line", *fields, *(name for name in task.csv_columns if name not in absent)]
    rows = (_cells(task.in_columns(record)) | _cells(record) for record in records())
    with xopen(path, "wt", threads=0, newline="") as file:
        # All text is quoted, so that a spreadsheet which splits at semicolons finds no formula inside it.
        writer = csv.DictWriter(file, columns, quoting=csv.QUOTE_NONNUMERIC, extrasaction="ignore")
        writer.writeheader()
        writer.writerows({name: _harmless(value) for name, value in row.items()} for row in rows)


def _cells(record: Json) -> Json:
    cells: Json = {}
    for key, value in record.items():
        if isinstance(value, dict):
            cells |= {f"{key}.{name}": item for name, item in value.items()}
        elif value is not None:
            cells[key] = value
    return cells


def _harmless(value: Any) -> Any:
    if value is None or type(value) in (int, float):
        return value
    text = as_text(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
