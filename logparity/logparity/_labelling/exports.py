"""Where results go. Only plain JSONL can be resumed, so any other form is made from a journal when that is complete."""

import csv
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from xopen import xopen

from logparity._labelling.extras import parquet
from logparity._labelling.fields import as_text
from logparity._labelling.journal import records_in
from logparity._labelling.records import with_lists
from logparity._labelling.resuming import opens_like_results
from logparity._reading import CommandError, is_packed, suffix_of
from logparity_contract.entries import Json

OutputFormat = Literal["jsonl", "csv", "parquet"]

_FORMATS: dict[str, OutputFormat] = {".csv": "csv", ".parquet": "parquet"}
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")  # with the full-width signs
_NUMBER = re.compile(r"-\d+(\.\d+)?([eE][+-]?\d+)?")


@contextmanager
def exporting(output: Path | None, given: OutputFormat | None, labels: list[str] | None) -> Iterator[Path | None]:
    """Yields the journal to write. `labels` are the task's, if every row has the same."""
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
            _export(journal, Path(folder, "export"), form, labels)
            with Path(folder, "export").open("rb") as export:
                shutil.copyfileobj(export, sys.stdout.buffer)
        return
    journal = output.with_name(f"{output.name}.journal")
    if output.exists() and output.stat().st_size and not journal.exists():
        raise CommandError(
            f"{output} is there already, without {journal.name} to resume from. Delete it, or name another."
        )
    yield journal
    unfinished = output.with_name(f".unfinished-{output.name}")
    _export(journal, unfinished, form, labels)
    unfinished.replace(output)


def _is_a_journal(output: Path | None) -> bool:
    """The first release wrote JSONL whatever the name."""
    if output is None or not output.exists():
        return False
    with output.open("rb") as file:
        return bool(start := file.read(20)) and opens_like_results(start)


def _export(journal: Path, path: Path, form: OutputFormat, labels: list[str] | None) -> None:
    if form == "parquet":
        parquet().write_parquet(lambda: records_in(journal), path)
    elif form == "csv":
        _write_csv(lambda: (_cells(record, labels) for record in records_in(journal)), path, labels)
    else:
        with journal.open("rb") as source, xopen(path, "wb", threads=0) as target:
            shutil.copyfileobj(source, target)


def _write_csv(rows: Callable[[], Iterable[Json]], path: Path, labels: list[str] | None) -> None:
    used = dict.fromkeys(name for row in rows() for name in row)
    scores = ["labels", "probabilities", "logprobs"]
    if labels is not None:
        scores = [f"{key}.{label}" for key in scores[1:] for label in labels]
    fields = [name for name in used if name.startswith("row.")]
    columns = ["version", "task", "input", "line", *fields, "answer", "choice", *scores]
    columns += ["healed", "model", "inexact", "kept_characters", "error"]
    with xopen(path, "wt", threads=0, newline="") as file:
        # All text is quoted, so that a spreadsheet which splits at semicolons finds no formula inside it.
        writer = csv.DictWriter(file, columns, quoting=csv.QUOTE_NONNUMERIC)
        writer.writeheader()
        writer.writerows({name: _harmless(value) for name, value in row.items()} for row in rows())


def _cells(record: Json, labels: list[str] | None) -> Json:
    cells: Json = {}
    for key, value in (with_lists(record) if labels is None else record).items():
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
