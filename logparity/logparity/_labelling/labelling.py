"""Labelling, as a job's task."""

from logparity._datasets.fields import Fields
from logparity._datasets.pictures import Pictures
from logparity._datasets.task import Redo, RowTask
from logparity._labelling.calibrated import calibrated, uncalibrated
from logparity._labelling.judging import expected_value
from logparity._labelling.preview import preview
from logparity._labelling.run import has_other_orders, has_other_pictures, has_tags, is_outdated, result_of
from logparity._labelling.tally import LabelTally
from logparity._labelling.task import Task
from logparity._requests.asking import Asker
from logparity_contract.calibration import Calibration
from logparity_contract.entries import Json
from logparity_contract.rotation import rotations

_COLUMNS = {
    "answer": str,
    "choice": str,
    "labels": list[str],
    "probabilities": list[float],
    "logprobs": list[float],
    "healed": str,
    "model": str,
    "inexact": list[str],
    "kept_characters": int,
    "error": str,
}
_OPTIONAL = {"flips": float, "expected_value": float, "reasoning": str, "reasoning_cut": bool, "calibration": str}


class Labelling(RowTask):
    verb = "labelled"
    result_keys = frozenset({"choice", "probabilities", "logprobs", "model"})
    columns = _COLUMNS | _OPTIONAL
    optional_columns = frozenset(_OPTIONAL)

    def __init__(self, task: Task, calibration: Calibration | None, precision: float) -> None:
        self.task, self.digest, self.outdated = task, task.digest, task.outdated
        self._calibration, self._precision = calibration, precision
        reasons = (task.orders, task.scale, task.thinks, task.thinks, calibration)
        self.unused_columns = frozenset(name for name, reason in zip(_OPTIONAL, reasons, strict=True) if not reason)

    def asked(self, row: Fields) -> object:
        return self.task.questions(row)

    async def result_of(self, row: Fields, asker: Asker, pictures: Pictures) -> Json:
        return await result_of(row, self.task, asker, pictures)

    async def preview(self, row: Fields, asker: Asker, pictures: Pictures) -> list[str]:
        return await preview(row, self.task, asker, pictures)

    def fingerprint(self, result: Json) -> dict[str, float]:
        return dict(result["without_thought" if self.task.thinks else "logprobs"])

    def tally(self) -> LabelTally:
        return LabelTally(self.task, self._precision)

    def known_answer(self, row: Fields) -> str | None:
        return self.task.known_answer(row)

    def presented(self, result: Json) -> Json:
        if "error" in result:
            return result
        result = uncalibrated(result)
        if self._calibration is not None:
            result = calibrated(result, self.digest, self._calibration)
        if (scale := self.task.scale) is not None:
            result["expected_value"] = expected_value(scale, list(result["probabilities"].values()))
        return result

    def faults_of_stored(self, row: Fields, result: Json, pictures: Pictures, among: Redo) -> Redo:
        found = Redo.NOTHING
        if Redo.OUTDATED in among and is_outdated(row, result, self.task):
            found |= Redo.OUTDATED | (Redo.MISREAD if has_tags(row) else Redo.NOTHING)
        if Redo.OTHER_ORDERS in among and has_other_orders(result, self.task):
            count = len(result["probabilities"])
            found |= Redo.OTHER_ORDERS | (Redo.MISREAD if len(rotations(count)) < count else Redo.NOTHING)
        if Redo.OTHER_PICTURES in among and has_other_pictures(row, result, self.task, pictures):
            found |= Redo.OTHER_PICTURES
        return found

    def in_columns(self, record: Json) -> Json:
        """A table's columns cannot depend on a row's labels."""
        if "error" in record:
            return record
        lists = {key: list(record[key].values()) for key in ("probabilities", "logprobs")}
        return record | lists | {"labels": list(record["probabilities"])}

    @property
    def csv_columns(self) -> list[str]:
        if (labels := self.task.fixed_labels) is None:
            return list(self.columns)
        scores = [f"{key}.{label}" for key in ("probabilities", "logprobs") for label in labels]
        return ["answer", "choice", *scores, "healed", "model", "inexact", "kept_characters", "error", *_OPTIONAL]
