"""`calibrate`: from labelled results to a calibration."""

import importlib
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import orjson

from logparity._datasets.records import FORMAT_VERSION
from logparity._errors import CommandError, as_public
from logparity._files.reading import open_text
from logparity._labelling.calibrated import Subject, read_calibration, subject_of, uncalibrated
from logparity_contract.calibration import CALIBRATION_VERSION, Calibration
from logparity_contract.entries import Json

FilePath = str | os.PathLike[str]
FEWEST_ROWS = 50


@as_public()
def calibrate(results: FilePath | Iterable[FilePath | Mapping[str, Any]], output: FilePath | None = None) -> Json:
    """Fits a temperature and a prior to results that have known answers. It asks no model, and needs an extra.

    It returns what the file holds. `report` there has the gain on rows that the fit had not seen.

    - `results`: what `label` returned, or the outputs of `label` or `logparity choose`
    - `output`: the file to write, for `calibration=` or `--calibration`
    """
    try:
        fitting = importlib.import_module("logparity._labelling.fitting")
    except ModuleNotFoundError:
        raise CommandError('Calibrating needs an extra. In the clone, run: pip install ".[calibrate]"') from None
    if output is not None:
        _check_replaceable(Path(output))
    known = _Known()
    for where, record in _records([results] if isinstance(results, str | os.PathLike) else results):
        try:
            known.add(record, where)
        except (KeyError, TypeError, ValueError, AttributeError):
            raise CommandError(f"{where} is not a result of `logparity choose`.") from None
    subject, labels = known.checked(), known.labels
    examples = fitting.Examples.of(known.probabilities, known.answers)
    temperature, prior = fitting.fit(examples, with_prior=labels is not None)
    report = {"rows": len(known.answers), "left_out": known.left_out, "folds": fitting.FOLDS}
    calibration = Calibration(
        version=CALIBRATION_VERSION,
        **subject._asdict(),
        temperature=temperature,
        prior=None if labels is None else dict(zip(labels, prior, strict=True)),
        report=report | fitting.tried(examples, with_prior=labels is not None),
    ).model_dump()
    if output is not None:
        try:
            Path(output).write_bytes(orjson.dumps(calibration, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE))
        except OSError as error:
            raise CommandError(f"Cannot write {os.fspath(output)}: {error.strerror}.") from None
    return calibration


@dataclass(slots=True)
class _Known:
    """The results that have a known answer."""

    subject: Subject | None = None
    labels: list[str] | None = None  # None unless every row has the same
    probabilities: list[list[float]] = field(default_factory=list)
    answers: list[int] = field(default_factory=list)
    left_out: int = 0
    _seen: set[int] = field(default_factory=set)

    def add(self, record: Json, where: str) -> None:
        if record["version"] != FORMAT_VERSION:
            raise CommandError(
                f"{where} has format version {record['version']!r}; this release reads {FORMAT_VERSION}."
            )
        chances = {} if "error" in record else uncalibrated(record)["probabilities"]
        # A row that is there twice would be tried on a fit that has seen it.
        row = hash(msgspec.json.encode([record.get("input"), record["line"], record["row"]]))
        if record.get("answer") not in chances or "inexact" in record or row in self._seen:
            self.left_out += 1
            return
        self._seen.add(row)
        subject = subject_of(record, record["task"])
        if self.subject is None:
            self.subject, self.labels = subject, list(chances)
        if subject != self.subject:
            raise CommandError(f"{where} is of another model or task than the rows before it.")
        if self.labels is not None and chances.keys() != set(self.labels):
            self.labels = None
        labels = self.labels or list(chances)
        self.probabilities.append([float(chances[label]) for label in labels])
        if not (all(0 <= chance <= 1 for chance in self.probabilities[-1]) and any(self.probabilities[-1])):
            raise ValueError("these are no probabilities")
        self.answers.append(labels.index(record["answer"]))

    def checked(self) -> Subject:
        if self.subject is None or len(self.answers) < FEWEST_ROWS:
            raise CommandError(
                f"A calibration needs {FEWEST_ROWS} rows with a known answer, and there are {len(self.answers)}. "
                "Label them with --answer, or with `answer` in the task."
            )
        if max(map(len, self.probabilities)) < 2 or (self.labels and len(set(self.answers)) < 2):
            raise CommandError("Every row has the same known answer, so nothing can be learnt about the others.")
        return self.subject


def _records(results: Iterable[FilePath | Mapping[str, Any]]) -> Iterator[tuple[str, Any]]:
    for number, result in enumerate(results, 1):
        if not isinstance(result, str | os.PathLike):
            yield f"Result {number}", result
            continue
        path = Path(result)
        journal = path.with_name(f"{path.name}.journal")  # a table has the model's values only in part
        with open_text(journal if journal.exists() else path, None, None) as file:
            for line_number, line in enumerate(file, 1):
                if line.strip():
                    yield f"{path}, line {line_number},", _decoded(line, f"{path}, line {line_number},")


def _decoded(line: str, where: str) -> Any:
    try:
        return msgspec.json.decode(line.removeprefix("\ufeff"))
    except ValueError:
        needed = "Give the JSONL of a finished run, or a CSV or Parquet output that has its journal beside it."
        raise CommandError(f"{where} is not a result of `logparity choose`. {needed}") from None


def _check_replaceable(output: Path) -> None:
    if output.is_file() and output.stat().st_size:
        try:
            read_calibration(output)
        except CommandError:
            raise CommandError(f"{output} is there already, and is no calibration. Name another file.") from None
