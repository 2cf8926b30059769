"""Fits a temperature and a prior by log loss, and tries the fit on rows that it has not seen. It needs an extra."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax
from sklearn.metrics import accuracy_score, brier_score_loss, log_loss
from sklearn.model_selection import KFold

from logparity_contract.entries import Json
from logparity_contract.rotation import floored_log

Array = Any
FOLDS = 5
_BINS = 10
_SHARPNESS = (1e-4, 1e3)  # the bounds of 1 / temperature
_PRIOR_SPREAD = 3.0  # in nats; it keeps a label that no row has from falling to zero


@dataclass(frozen=True, slots=True)
class Examples:
    """A row with fewer labels than the others is padded."""

    logprobs: Array
    is_label: Array
    answers: Array

    @classmethod
    def of(cls, probabilities: Sequence[Sequence[float]], answers: Sequence[int]) -> Self:
        logprobs = np.zeros((len(answers), max(map(len, probabilities))))
        for row, chances in zip(logprobs, probabilities, strict=True):
            row[: len(chances)] = list(map(floored_log, chances))
        counts = np.array(list(map(len, probabilities)))
        return cls(logprobs, np.arange(logprobs.shape[1]) < counts[:, None], np.array(answers))

    def part(self, rows: Array) -> "Examples":
        return Examples(self.logprobs[rows], self.is_label[rows], self.answers[rows])

    def adjusted(self, sharpness: float, offsets: Array) -> Array:
        return log_softmax(np.where(self.is_label, sharpness * self.logprobs + offsets, -np.inf), axis=1)


def fit(examples: Examples, *, with_prior: bool) -> tuple[float, list[float]]:
    """The temperature and the prior."""
    sharpness, offsets = _fit(examples, with_prior)
    return 1 / sharpness, softmax(offsets).tolist()


def tried(examples: Examples, *, with_prior: bool) -> Json:
    """Each row is calibrated by a fit on the other folds. The baseline knows only how common each answer is there."""
    after, baseline = np.zeros_like(examples.logprobs), np.zeros_like(examples.logprobs)
    for seen, unseen in KFold(FOLDS, shuffle=True, random_state=0).split(examples.answers):
        after[unseen] = np.exp(examples.part(unseen).adjusted(*_fit(examples.part(seen), with_prior)))
        counts = np.bincount(examples.answers[seen], minlength=after.shape[1]) + 1
        baseline[unseen] = np.exp(examples.part(unseen).adjusted(0, np.log(counts)))
    named = {"before": np.exp(examples.adjusted(1, 0)), "after": after, "baseline": baseline}
    return {name: figures(chances, examples.answers) for name, chances in named.items()}


def figures(chances: Array, answers: Array) -> Json:
    labels, choices, confidence = np.arange(chances.shape[1]), chances.argmax(axis=1), chances.max(axis=1)
    gaps = np.bincount(np.minimum(confidence * _BINS, _BINS - 1).astype(int), (choices == answers) - confidence)
    return {
        "accuracy": float(accuracy_score(answers, choices)),
        "log_loss": float(log_loss(answers, chances, labels=labels)),
        "brier": float(brier_score_loss(answers, chances, labels=labels)),
        "calibration_error": float(np.abs(gaps).sum() / len(answers)),
    }


def _fit(examples: Examples, with_prior: bool) -> tuple[float, Array]:
    rows, width = examples.logprobs.shape
    # As in Platt's scaling, an answer counts as a little less than certain. Else a run without a mistake has no fit.
    doubt = 1 / (rows + 2)
    targets = doubt * examples.is_label / examples.is_label.sum(axis=1, keepdims=True)
    targets[np.arange(rows), examples.answers] += 1 - doubt

    def loss(point: Array) -> tuple[float, Array]:
        sharpness, offsets = point[0], point[1:]
        logprobs = examples.adjusted(sharpness, offsets)
        misses = np.exp(logprobs) - targets
        total = -(targets * np.where(examples.is_label, logprobs, 0)).sum() + offsets @ offsets / _PRIOR_SPREAD**2 / 2
        slopes = np.append((misses * examples.logprobs).sum(), misses.sum(axis=0) + offsets / _PRIOR_SPREAD**2)
        return total / rows, slopes / rows

    bounds = [_SHARPNESS, *[(None, None) if with_prior else (0, 0)] * width]
    found = minimize(loss, np.append(1.0, np.zeros(width)), jac=True, bounds=bounds, method="L-BFGS-B", tol=1e-12)
    return float(found.x[0]), found.x[1:]
