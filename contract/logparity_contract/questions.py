"""A typed question, and the words in which a model is asked it (D2). The proxy and the labeller both ask in these."""

import hashlib
import string
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal, NamedTuple

import orjson

from logparity_contract.entries import Json
from logparity_contract.rotation import rotations
from logparity_contract.thinking import Think

WORDING = 1  # any change to what the model reads needs a new number, since calibrations rest on it
MAX_QUESTIONS, MAX_CHOICES, MAX_LEVELS = 400, 255, 10
YES, NO = "true", "false"  # a predicate's labels

QuestionType = Literal["predicate", "choice", "score"]
Part = str | Json  # text, or a picture as a part of a chat message


class Option(NamedTuple):
    label: str
    description: str = ""


@dataclass(frozen=True, slots=True)
class Method:
    """How a question is asked, besides its words."""

    orders: int | None = None  # at most; None for the usual budget
    think: Think | None = None
    reasoning_effort: str | None = None


@dataclass(frozen=True, slots=True)
class Question:
    type: QuestionType
    instructions: Sequence[Part]
    options: Sequence[Option]

    @classmethod
    def predicate(cls, instructions: Sequence[Part], if_true: str = "", if_false: str = "") -> "Question":
        return cls("predicate", instructions, [Option(YES, if_true), Option(NO, if_false)])

    @property
    def labels(self) -> list[str]:
        return [option.label for option in self.options]

    @property
    def markers(self) -> list[str]:
        """What the model writes for each place in the list. They have one length, so none begins another."""
        count = len(self.options)
        if self.type == "predicate":
            return ["Yes", "No"]
        if count <= len(string.ascii_uppercase):
            return list(string.ascii_uppercase[:count])
        first = 10 if count <= 90 else 100
        return [str(first + place) for place in range(count)]

    def orders(self, method: Method) -> list[list[int]]:
        """The options' indexes, for each asking. Choices are sorted first, so the caller's order does not count."""
        indexes = range(len(self.options))
        if self.type != "choice":
            return [list(indexes)]
        in_order = sorted(indexes, key=self.options.__getitem__)
        return [[in_order[place] for place in turned] for turned in rotations(len(in_order), method.orders)]

    def content(self, subject: Sequence[Part], order: Sequence[int]) -> str | list[Json]:
        """Of the user's message. The input comes first, so that a server's cache holds it for every question."""
        parts = [*subject, "\n\n---\n\nQuestion: ", *self.instructions, self._listing(order)]
        joined: list[Json] = []
        for is_text, run in groupby(parts, lambda part: isinstance(part, str)):
            if is_text:
                joined.append({"type": "text", "text": "".join(map(str, run))})
            else:
                joined += [part for part in run if isinstance(part, dict)]
        return joined if len(joined) > 1 else str(joined[0]["text"])

    def _listing(self, order: Sequence[int]) -> str:
        listed = zip(self.markers, (self.options[index] for index in order), strict=True)
        if self.type == "predicate":
            lines = [f"{marker}: {option.description}" for marker, option in listed if option.description]
            return "\n".join(["", *lines, "Answer with only Yes or No."])
        lines = [f"{marker}. {': '.join(filter(None, option))}" for marker, option in listed]
        kind = "letter" if self.markers[0].isalpha() else "number"
        return "\n".join(["", *lines, f"Answer with only the {kind} of the best option."])

    def digest(self, method: Method) -> str:
        """Of all that bears on an answer but the model, the wording and the input."""
        orders = self.orders(method)
        think = method.think and method.think.model_dump(exclude={"seed"}, exclude_defaults=True)
        options = [list(self.options[index]) for index in orders[0]]
        described = [self.type, list(self.instructions), options, len(orders), think, method.reasoning_effort]
        return hashlib.sha256(orjson.dumps(described, option=orjson.OPT_SORT_KEYS)).hexdigest()[:12]


def choice_labels(values: Sequence[str | bool]) -> list[str]:
    """Texts are quoted where one of them would read as a boolean beside it."""
    written = [orjson.dumps(value).decode() for value in values]
    plain = [value if isinstance(value, str) else text for value, text in zip(values, written, strict=True)]
    return plain if len(set(plain)) == len(plain) else written
