"""Reads a calibration, and applies it to results. They keep what the model gave, so it can be changed or taken off."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from logparity._errors import CommandError
from logparity_contract.calibration import Calibration
from logparity_contract.entries import Json

CalibrationSource = str | os.PathLike[str] | Mapping[str, Any]
_DERIVED = ("uncalibrated", "calibration", "expected_value")
_AGAIN = "Fit one for this run with `logparity calibrate`."


class Subject(NamedTuple):
    """What a calibration holds for."""

    model: str
    wording: int | None
    question: str


def subject_of(result: Json, task_digest: str) -> Subject:
    """A task's digest does not tell how its orders were put together, which earlier releases did otherwise."""
    own = task_digest + ("-rotated" if "flips" in result else "")
    return Subject(result["model"], result.get("wording"), result.get("question", own))


def read_calibration(source: CalibrationSource) -> Calibration:
    try:
        return Calibration.read(source if isinstance(source, Mapping) else Path(source))
    except ValueError as error:
        raise CommandError(str(error)) from None


def uncalibrated(result: Json) -> Json:
    """Without `expected_value` too, which rests on the probabilities."""
    before: Json = result.get("uncalibrated", {})
    return {key: value for key, value in result.items() if key not in _DERIVED} | before


def calibrated(result: Json, task_digest: str, calibration: Calibration) -> Json:
    subject, labels = subject_of(result, task_digest), list(result["probabilities"])
    if calibration.model != subject.model:
        raise CommandError(f"The calibration was fitted on {calibration.model!r}, not on {subject.model!r}. {_AGAIN}")
    if (calibration.wording, calibration.question) != subject[1:] or not calibration.fits(labels):
        raise CommandError(f"The calibration was fitted on another question, wording or task. {_AGAIN}")
    chances = dict(zip(labels, calibration.apply(labels, list(result["probabilities"].values())), strict=True))
    before = {key: result[key] for key in ("choice", "probabilities")}
    after = {"choice": max(chances, key=chances.__getitem__), "probabilities": chances}
    return result | after | {"calibration": calibration.digest, "uncalibrated": before}
