"""Counts results as they go by, in memory that does not grow with them."""

import math
from collections import Counter
from dataclasses import asdict, dataclass

from logparity._labelling.task import Task
from logparity._measuring.intervals import independent_share
from logparity._reports.labels import LITTLE_MASS
from logparity_contract.entries import Json

SUMMARY_VERSION = 1
_BINS = 10


@dataclass(slots=True)
class _Bin:
    rows: int = 0
    correct: int = 0
    probability: float = 0.0  # summed


@dataclass(slots=True)
class Counts:
    labelled: int = 0
    bad: int = 0
    resumed: int = 0  # of both
    shortened: int = 0
    inexact: int = 0
    low_mass: int = 0


class Tally:
    def __init__(self, task: Task) -> None:
        self.counts = Counts()
        self._task = task
        self._model: str | None = None
        self._mass = 0.0
        self._unanswered = self._unmatched = 0
        self._first_unmatched: str | None = None
        self._confusion: Counter[tuple[int, int]] = Counter()
        self._bins = [_Bin() for _ in range(_BINS)]

    @property
    def rows(self) -> int:
        return self.counts.labelled + self.counts.bad

    @property
    def mean_mass(self) -> float | None:
        return self._mass / self.counts.labelled if self.counts.labelled else None

    def add(self, record: Json, *, is_resumed: bool) -> None:
        counts = self.counts
        counts.resumed += is_resumed
        if "error" in record:
            counts.bad += 1
            return
        mass = record["mass"] if "mass" in record else sum(map(math.exp, record["logprobs"].values()))
        self._model = record["model"]
        self._mass += mass
        counts.labelled += 1
        counts.low_mass += mass < LITTLE_MASS
        counts.shortened += "kept_characters" in record
        counts.inexact += "inexact" in record
        answer = record.get("answer")
        if answer is None:
            self._unanswered += 1
        elif answer not in record["probabilities"]:
            self._unmatched += 1
            self._first_unmatched = self._first_unmatched or answer
        else:
            self._judge(record, answer)

    def _judge(self, record: Json, answer: str) -> None:
        labels, choice = self._task.labels(record["row"]), record["choice"]
        self._confusion[labels.index(answer), labels.index(choice)] += 1
        probability = record["probabilities"][choice]
        found = self._bins[min(_BINS - 1, int(probability * _BINS))]
        found.rows += 1
        found.correct += choice == answer
        found.probability += probability

    def summary(self) -> Json:
        head = {"version": SUMMARY_VERSION, "task": self._task.digest, "model": self._model, "rows": self.rows}
        answers = self._answers() if self._task.answer else None
        return head | asdict(self.counts) | {"mean_mass": self.mean_mass, "answers": answers}

    def _answers(self) -> Json:
        judged, correct = self._confusion.total(), sum(found.correct for found in self._bins)
        accuracy = independent_share(correct, judged) if judged else None
        gap = sum(abs(found.correct - found.probability) for found in self._bins)
        return {
            "judged": judged,
            "unanswered": self._unanswered,
            "unmatched": self._unmatched,
            "first_unmatched": self._first_unmatched,
            "correct": correct,
            "accuracy": accuracy and accuracy.value,
            "accuracy_interval": accuracy and accuracy.interval,
            "calibration_error": gap / judged if judged else None,
            "labels": self._label_names(),
            "confusion": [
                {"answer": answer, "choice": choice, "rows": rows}
                for (answer, choice), rows in sorted(self._confusion.items())
            ],
            "calibration": [
                {
                    "from": place / _BINS,
                    "to": (place + 1) / _BINS,
                    "rows": found.rows,
                    "probability": found.probability / found.rows,
                    "accuracy": found.correct / found.rows,
                }
                for place, found in enumerate(self._bins)
                if found.rows
            ],
        }

    def _label_names(self) -> list[str]:
        """Options from the row go by their place."""
        if self._task.fixed_labels:
            return self._task.fixed_labels
        places = range(1 + max(map(max, self._confusion), default=-1))
        return [self._task.markers[place] if self._task.markers else f"#{place}" for place in places]
