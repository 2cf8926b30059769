"""Holds the results of an earlier run against the input, to find which still stand.

Results are matched to rows in order, by what is asked about them. One that stands for no row is given up only if it is
an error, or if its line was misread. Any other means that the input has changed.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from logparity._datasets.fields import BadRow
from logparity._datasets.inputs import Input, Inputs
from logparity._datasets.records import FORMAT_VERSION, result_in
from logparity._datasets.task import RowTask
from logparity._errors import CommandError
from logparity._files.reading import Row
from logparity_contract.entries import Json

_OPENING = b'{"version":'
FRESH = "Name another --output, or delete that file to start again."
_MARKS = str.maketrans("", "", '"\\,')


@dataclass(frozen=True, slots=True)
class Stored:
    where: str
    record: Json


@dataclass(frozen=True, slots=True)
class Pending:
    file: Input
    row: Row
    result: Json | None  # if no request is needed


def opens_like_results(start: bytes) -> bool:
    return _OPENING.startswith(start.removeprefix(b"\xef\xbb\xbf")[: len(_OPENING)])


def whole_lines(path: Path, task: RowTask) -> Iterator[bytes]:
    """Without a last one that an interruption cut short. Other JSON may open alike, and lack a line break too."""
    head = f'{{"version":{FORMAT_VERSION},"task":"{task.digest}",'.encode()
    openings = (head + b'"line":', head + b'"input":')
    with path.open("rb") as file:
        for line in file:
            start = line.removeprefix(b"\xef\xbb\xbf")
            if line.endswith(b"\n") or not any(one.startswith(start[: len(one)]) for one in openings):
                yield line


def read_stored(path: Path, task: RowTask) -> Iterator[Stored]:
    for number, line in enumerate(whole_lines(path, task), 1):
        if not line.strip():
            continue
        where = f"{path}, line {number},"
        try:
            record = dict(msgspec.json.decode(line.removeprefix(b"\xef\xbb\xbf")))
            version, digest = record["version"], str(record["task"])
        except (ValueError, TypeError, KeyError):
            raise CommandError(f"{where} is not a result of this command. {FRESH}") from None
        if version != FORMAT_VERSION:
            raise CommandError(f"{path} has format version {version!r}; this release writes {FORMAT_VERSION}.")
        if digest in task.outdated:
            raise CommandError(f"{path} was made when {task.outdated[digest]}, so its results are wrong. {FRESH}")
        if digest != task.digest:
            raise CommandError(f"{path} was made with another template, options or settings. {FRESH}")
        if not _is_whole(record, task):
            raise CommandError(f"{where} is not a result of this command. {FRESH}")
        yield Stored(where, record)


def _is_whole(record: Json, task: RowTask) -> bool:
    has_result = "error" in record or record.keys() >= task.result_keys
    return has_result and isinstance(record.get("line"), int) and isinstance(record.get("row", 0), dict | None)


def pair(
    rows: Iterable[tuple[Input, Row]], stored: Iterator[Stored], inputs: Inputs, task: RowTask
) -> Iterator[Pending]:
    """Each row, with its stored result if it has one."""
    waiting = next(stored, None)
    numbers: dict[str | None, int] = {file.name: file.number for file in inputs.files}
    numbers[None] = _sole_input(waiting.record, inputs) if waiting and "input" not in waiting.record else 0
    for file, row in rows:
        result = None
        while waiting is not None:
            record = waiting.record
            here, there = (file.number, row.line), (numbers.get(record.get("input"), file.number), record["line"])
            if _asks_the_same(record, row, task) and (row.fields is not None or here >= there):
                result = result_in(record)
                waiting = next(stored, None)
                break
            if here < there:  # the row was left out, or its result was given up
                break
            was_misread = here == there and (row.is_remark or _was_misread(record["row"], row.fields))
            if "error" not in record and not (was_misread or inputs.leaves_out(*there)):
                if here == there and row.problem:
                    raise CommandError(f"{file.place(row)} has a result, and cannot be read now: {row.problem}.")
                raise _changed(waiting)
            waiting = next(stored, None)
        yield Pending(file, row, {"error": row.problem} if row.problem else result)
    while waiting is not None:
        record = waiting.record
        if "error" not in record and not inputs.leaves_out(numbers.get(record.get("input"), -1), record["line"]):
            raise _changed(waiting)
        waiting = next(stored, None)


def _asks_the_same(record: Json, row: Row, task: RowTask) -> bool:
    """A field that the task does not read, such as the known answer, may have been corrected."""
    if record["row"] == row.fields:
        return True
    if record["row"] is None or row.fields is None or "error" in record:
        return False
    try:
        return task.asked(record["row"]) == task.asked(row.fields)
    except BadRow:
        return False


def _changed(stored: Stored) -> CommandError:
    return CommandError(f"{stored.where} is for a row that the input no longer has there. {FRESH}")


def _sole_input(first: Json, inputs: Inputs) -> int:
    """Which input a run of one file read. The first release took the last that was named."""
    if len(inputs.files) > 1:
        for file in (inputs.files[0], inputs.files[-1]):
            row = next((row for _, row in Inputs([file]) if row.line >= first["line"]), None)
            if row is not None and row.fields == first["row"]:
                return file.number
    return 0


def _was_misread(stored: Any, given: Any) -> bool:
    """With a long integer made a float, or with quotes taken in another way, which may have joined several rows."""
    if isinstance(stored, dict) and isinstance(given, dict):
        return stored.keys() == given.keys() and all(_was_misread(stored[key], given[key]) for key in stored)
    if isinstance(stored, list) and isinstance(given, list):
        return len(stored) == len(given) and all(map(_was_misread, stored, given))
    if isinstance(stored, float) and isinstance(given, int):
        return stored == float(str(given))
    if isinstance(stored, str) and isinstance(given, str):
        first_line = stored.partition("\n")[0] if given.startswith('"') else stored
        return first_line.translate(_MARKS).strip() == given.translate(_MARKS).strip()
    return bool(stored == given)
