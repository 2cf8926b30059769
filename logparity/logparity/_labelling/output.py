"""The results file: one JSON line for each input row, in order. It is its own record of how far a run has come."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import orjson

from logparity._reading import CommandError, Row
from logparity._results import Choices

FORMAT_VERSION = 1
_OPENING = b'{"version":'
_FRESH = "Name another --output, or delete this one to start again."


def record(row: Row, task: str, result: Choices | str) -> dict[str, Any]:
    """`task` is a digest of the settings, and a `result` that is text says what is wrong with the row."""
    head = {"version": FORMAT_VERSION, "task": task, "line": row.line, "row": row.fields}
    if isinstance(result, str):
        return head | {"error": result}
    return head | {
        "choice": result.best.text,
        "probabilities": result.probabilities,
        "logprobs": {option.text: option.logprob for option in result.options},
        "healed": result.healed,
        "model": result.model,
        **({"inexact": result.inexact} if result.inexact else {}),
    }


class Output:
    def __init__(self, file: BinaryIO, path: Path | None) -> None:
        self.rows = 0
        self.bad_rows = 0
        self._model: str | None = None
        self._file = file
        self._path = path

    def write(self, result: dict[str, Any]) -> None:
        self._count(result)
        self._file.write(orjson.dumps(result) + b"\n")
        self._file.flush()

    def skip_finished(self, rows: Iterator[Row], task: str) -> None:
        """Takes from `rows` those that the file already has. It is left as it is unless it belongs to this run."""
        if self._path is None:
            return
        self._file.seek(0)
        whole = 0
        for number, line in enumerate(self._file, 1):
            if not line.endswith(b"\n") and _OPENING.startswith(line[: len(_OPENING)]):
                break  # cut short by the interruption
            self._count(self._matching(line, number, next(rows, None), task))
            whole += len(line)
        self._file.truncate(whole)

    def _matching(self, line: bytes, number: int, row: Row | None, task: str) -> dict[str, Any]:
        try:
            done = dict(orjson.loads(line.removeprefix(b"\xef\xbb\xbf")))
            version, done_task, fields = done["version"], done["task"], done["row"]
        except (ValueError, TypeError, KeyError):
            raise CommandError(f"{self._path}, line {number}, is not a result of this command. {_FRESH}") from None
        if version != FORMAT_VERSION:
            raise CommandError(f"{self._path} has format version {version!r}; this release writes {FORMAT_VERSION}.")
        if done_task != task:
            raise CommandError(f"{self._path} was made with another template, options or settings. {_FRESH}")
        if row is None or row.fields != fields:
            raise CommandError(
                f"{self._path}, line {number}, is for a row that the input no longer has there. {_FRESH}"
            )
        return done

    def _count(self, result: dict[str, Any]) -> None:
        model = result.get("model", self._model)
        if self._model not in (None, model):
            raise CommandError(f"The earlier rows were labelled by {self._model!r}, and now {model!r} is served.")
        self._model = model
        self.rows += 1
        self.bad_rows += "error" in result


@contextmanager
def open_output(path: Path | None) -> Iterator[Output]:
    """Standard output if there is no path."""
    if path is None:
        yield Output(sys.stdout.buffer, None)
        return
    try:
        with path.open("a+b") as file:
            _lock(file, path)
            yield Output(file, path)
    except OSError as error:
        raise CommandError(f"Cannot write {path}: {error.strerror}") from None


def _lock(file: BinaryIO, path: Path) -> None:
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CommandError(f"Another run is writing {path}.") from None
