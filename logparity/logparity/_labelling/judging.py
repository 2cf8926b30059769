"""Holds results against their known answers, in memory that does not grow with the rows."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from logparity._measuring.intervals import independent_share
from logparity_contract.entries import Json

_BINS = 10
# Rows are ranked by their log odds, rounded down to a thousandth. Past 30, float64 hardly tells them apart.
_STEPS, _FARTHEST = 1000, 30


@dataclass(slots=True)
class _Bin:
    rows: int = 0
    correct: int = 0
    probability: float = 0.0  # summed

    def add(self, probability: float, is_correct: bool) -> None:
        self.rows += 1
        self.correct += is_correct
        self.probability += probability


class Judging:
    """Labels go by their place among a row's. `scale` has the value of each, for a rubric."""

    def __init__(self, precision: float, scale: Sequence[float] | None) -> None:
        self.confusion: Counter[tuple[int, int]] = Counter()
        self._precision, self._scale = precision, scale
        self._bins = [_Bin() for _ in range(_BINS)]
        self._by_confidence: defaultdict[int, _Bin] = defaultdict(_Bin)
        self._by_first_label: defaultdict[int, _Bin] = defaultdict(_Bin)  # `correct` are the rows that it is right for
        self._has_two_labels = True
        self._squares = self._distance = 0.0

    def add(self, probabilities: Sequence[float], answer: int, choice: int) -> None:
        confidence = probabilities[choice]
        self.confusion[answer, choice] += 1
        self._bins[min(_BINS - 1, int(confidence * _BINS))].add(confidence, choice == answer)
        self._by_confidence[_rank(confidence, 1 - confidence)].add(confidence, choice == answer)
        self._squares += math.fsum((chance - (place == answer)) ** 2 for place, chance in enumerate(probabilities))
        self._has_two_labels &= len(probabilities) == 2
        if self._has_two_labels:
            self._by_first_label[_rank(*probabilities)].add(probabilities[0], answer == 0)
        if self._scale is not None:
            self._distance += abs(expected_value(self._scale, probabilities) - self._scale[answer])

    def summary(self, labels: Sequence[str]) -> Json:
        judged, correct = self.confusion.total(), sum(found.correct for found in self._bins)
        figures = self._figures(judged, correct, labels) if judged else dict.fromkeys(_FIGURES)
        cells = sorted(self.confusion.items())
        return {
            "judged": judged,
            "correct": correct,
            **figures,
            "labels": labels,
            "confusion": [{"answer": answer, "choice": choice, "rows": rows} for (answer, choice), rows in cells],
            "calibration": [_described(place, found) for place, found in enumerate(self._bins) if found.rows],
            "coverage": self._coverage(judged),
        }

    def _figures(self, judged: int, correct: int, labels: Sequence[str]) -> Json:
        accuracy = independent_share(correct, judged)
        answers, choices = Counter[int](), Counter[int]()
        for (answer, choice), rows in sorted(self.confusion.items()):
            answers[answer] += rows
            choices[choice] += rows
        ((commonest, rows),) = answers.most_common(1)
        f1 = {place: 2 * self.confusion[place, place] / both for place, both in sorted((answers + choices).items())}
        assert accuracy.interval is not None
        return {
            "accuracy": accuracy.value,
            "accuracy_interval": accuracy.interval,
            "baseline": {"label": labels[commonest], "accuracy": rows / judged},
            "beats_baseline": accuracy.interval[0] > rows / judged,
            "f1": statistics.fmean(f1.values()),
            "f1_by_label": {labels[place]: value for place, value in f1.items()},
            "auc": self._auc() if self._has_two_labels else None,
            "brier": self._squares / judged / (2 if self._has_two_labels else 1),
            "calibration_error": sum(abs(found.correct - found.probability) for found in self._bins) / judged,
            "mean_absolute_error": None if self._scale is None else self._distance / judged,
            "for_precision": {"wanted": self._precision, "reached": self._for_precision(judged)},
        }

    def _auc(self) -> float | None:
        """The chance that a row of the first label ranks above one of the second."""
        firsts = seconds = 0
        wins = 0.0
        for _, found in sorted(self._by_first_label.items()):
            others = found.rows - found.correct
            wins += found.correct * (seconds + others / 2)
            firsts, seconds = firsts + found.correct, seconds + others
        return wins / (firsts * seconds) if firsts and seconds else None

    def _thresholds(self, judged: int) -> Iterator[Json]:
        """From the surest rows down, each with all the rows at or above it."""
        rows = correct = 0
        for rank, found in sorted(self._by_confidence.items(), reverse=True):
            rows, correct = rows + found.rows, correct + found.correct
            threshold = 1 / (1 + math.exp(-rank / _STEPS))
            yield {"threshold": threshold, "rows": rows, "coverage": rows / judged, "accuracy": correct / rows}

    def _coverage(self, judged: int) -> list[Json]:
        """The first threshold to reach each tenth of the rows."""
        by_tenth: dict[int, Json] = {}
        for kept in self._thresholds(judged):
            by_tenth.setdefault(_BINS * kept["rows"] // judged, kept)
        return [kept for tenth, kept in by_tenth.items() if tenth]

    def _for_precision(self, judged: int) -> Json | None:
        enough = (kept for kept in self._thresholds(judged) if kept["accuracy"] >= self._precision)
        if (widest := max(enough, key=lambda kept: kept["rows"], default=None)) is None:
            return None
        correct = round(widest["accuracy"] * widest["rows"])
        return widest | {"accuracy_interval": independent_share(correct, widest["rows"]).interval}


_FIGURES = (
    *("accuracy", "accuracy_interval", "baseline", "beats_baseline", "f1", "f1_by_label", "auc", "brier"),
    *("calibration_error", "mean_absolute_error", "for_precision"),
)


def expected_value(scale: Sequence[float], probabilities: Sequence[float]) -> float:
    return math.fsum(value * chance for value, chance in zip(scale, probabilities, strict=True))


def _rank(chance: float, other: float) -> int:
    odds = math.log(chance) - math.log(other) if chance > 0 and other > 0 else math.copysign(math.inf, chance - other)
    return math.floor(_STEPS * max(-_FARTHEST, min(_FARTHEST, odds)))


def _described(place: int, found: _Bin) -> Json:
    span = {"from": place / _BINS, "to": (place + 1) / _BINS, "rows": found.rows}
    return span | {"probability": found.probability / found.rows, "accuracy": found.correct / found.rows}
