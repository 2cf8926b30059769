"""What is asked about each row, whether flags or a task file say it."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, Self

from logparity._datasets.fields import BadRow, Fields, Misfit, as_text, is_empty
from logparity._datasets.filled import Filled, joined, with_literal
from logparity_contract.entries import Json

Normalize = Literal["none", "tokens", "bytes", "unconditional"]
_NUMBER = re.compile(r"[-+]?[0-9]{1,9}(\.[0-9]+)?")


@dataclass(frozen=True, slots=True)
class Candidate:
    label: str
    wordings: Sequence[str]


class Shown(Filled):
    """An option as a prompt lists it. It prints as its text."""

    marker: str | None

    @classmethod
    def of(cls, wording: str, marker: str | None) -> Self:
        shown = cls(wording)
        shown.marker, shown.spans = marker, joined([wording]).spans
        return shown


@dataclass(frozen=True, slots=True)
class Question:
    """One request, with the label that each of its options stands for."""

    body: Json
    labels: list[str]


@dataclass(frozen=True, slots=True)
class KnownAnswer:
    read: Callable[[Fields], Any]
    is_index: bool
    first_index: int = 0


@dataclass(frozen=True, slots=True)
class Shortening:
    path: Sequence[str]
    keep: Literal["start", "end"]


@dataclass(frozen=True, kw_only=True)
class Task:
    digest: str  # of all that bears on a result
    text: str  # its prompt, for a summary
    fields: Sequence[str]  # those of a row's that it may read
    candidates: Callable[[Fields], list[Candidate]]
    request: Callable[[Fields, list[Shown]], Json]  # all of it but the options
    fixed_labels: list[str] | None  # None if they come from the row
    has_images: bool = False
    has_rows_messages: bool = False
    markers: Sequence[str] = ()  # scored in place of the options' own text
    separator: str = ""
    orders: Callable[[int], list[list[int]]] | None = None  # the options' places in each asking, if they rotate
    thinks: bool = False
    synonyms: Mapping[str, str] = field(default_factory=dict)  # for known answers, in lower case
    levels: int = 0  # of a question with a rubric
    decision: Json = field(default_factory=dict)  # the wording and the question, if it asks as decisions do
    shortening: Shortening | None = None
    answer: KnownAnswer | None = None
    outdated: Mapping[str, str] = field(default_factory=dict)  # why results under another digest are wrong

    @cached_property
    def scale(self) -> list[float] | None:
        """The value of each label of a rubric: its own number, or else its place."""
        labels = self.fixed_labels or []
        if len(labels) > 1 and all(_NUMBER.fullmatch(label.strip()) for label in labels):
            return list(map(float, labels))
        return list(map(float, range(self.levels))) or None

    def labels(self, row: Fields) -> list[str]:
        return self.fixed_labels or [candidate.label for candidate in self.candidates(row)]

    def questions(self, row: Fields) -> list[Question]:
        candidates = self.candidates(row)
        if self.markers and len(candidates) > len(self.markers):
            raise Misfit(f"it has {len(candidates)} options, and the task has {len(self.markers)} markers")
        orders = self.orders(len(candidates)) if self.orders else [list(range(len(candidates)))]
        return [self._question(row, [candidates[place] for place in order]) for order in orders]

    def _question(self, row: Fields, candidates: list[Candidate]) -> Question:
        shown: list[Shown] = []
        scored: dict[str, str] = {}  # a row may have the same option twice
        for place, candidate in enumerate(candidates):
            shown.append(Shown.of(candidate.wordings[0], self.markers[place] if self.markers else None))
            for wording in [self.markers[place]] if self.markers else candidate.wordings:
                other = scored.setdefault(joined([self.separator, wording]), candidate.label)
                if other != candidate.label:
                    raise Misfit(f"{wording!r} stands for both {other!r} and {candidate.label!r}")
        return Question(with_literal(self.request(row, shown) | {"options": list(scored)}), list(scored.values()))

    def known_answer(self, row: Fields) -> str | None:
        """The label that the row names, or its own words if they name none."""
        if self.answer is None:
            return None
        try:
            value, labels = self.answer.read(row), self.labels(row)
        except BadRow:
            return None
        if is_empty(value):
            return None
        text = as_text(value).strip()
        whole = text.removesuffix(".0")  # a data frame makes floats of a column with gaps
        if self.answer.is_index:
            return next(
                (label for place, label in enumerate(labels, self.answer.first_index) if str(place) == whole),
                f"index {text}",
            )
        if text in labels:
            return text
        alike = {label for label in labels if label.strip().casefold() in (text.casefold(), whole)}
        return alike.pop() if len(alike) == 1 else self.synonyms.get(whole.casefold(), text)
