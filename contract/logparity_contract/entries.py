"""The one internal form of a reply. Adapters produce it; repairs and renderers know nothing else."""

import math
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from operator import gt
from typing import Any, Self, overload

from logparity_contract.clauses import Clause
from logparity_contract.errors import Drift

Json = dict[str, Any]
Alternative = tuple[int, float]

# Servers write probability zero as null, -9999 or the lowest float32.
_MASKED = -9998.0
# Float32 summation can leave a certain token this far above zero.
_ROUNDING = 1e-3
# Two passes of a quantized or 16-bit model differ by less than this.
NOISE = 1.0
# 16-bit arithmetic passes 1.
_MOST_MASS = 1.1
# Twenty such values add up to 0.05.
_NEGLIGIBLE = -6.0
_HALF = math.log(0.5)


class Alternatives:
    """The most likely tokens at one position, best first. It reads as a list of `(id, logprob)`, and never changes.

    It is kept as two columns, since a long reply has thousands of pairs and the steps that read them all need none.
    """

    __slots__ = ("ids", "logprobs")

    def __init__(self, ids: Sequence[int], logprobs: Sequence[float]) -> None:
        self.ids = ids
        self.logprobs = logprobs

    @classmethod
    def of(cls, pairs: Sequence[Alternative]) -> Self:
        return cls([token for token, _ in pairs], [value for _, value in pairs])

    def __len__(self) -> int:
        return len(self.ids)

    def __iter__(self) -> Iterator[Alternative]:
        return zip(self.ids, self.logprobs, strict=True)

    @overload
    def __getitem__(self, place: int) -> Alternative: ...

    @overload
    def __getitem__(self, place: slice) -> "Alternatives": ...

    def __getitem__(self, place: int | slice) -> "Alternative | Alternatives":
        if isinstance(place, slice):
            return Alternatives(self.ids[place], self.logprobs[place])
        return self.ids[place], self.logprobs[place]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Alternatives) and list(self) == list(other)

    def __hash__(self) -> int:
        return hash(tuple(self))

    def __repr__(self) -> str:
        return f"Alternatives.of({list(self)})"


NO_ALTERNATIVES = Alternatives((), ())


@dataclass(slots=True)
class Entry:
    """One token. `logprob` is None until it has been measured, and for the first token of a prompt."""

    id: int
    logprob: float | None = None
    top: Alternatives = NO_ALTERNATIVES
    rank: int | None = None
    margin: float | None = None  # how far the raw value is below the best token's, where only that is known

    @property
    def known_rank(self) -> int | None:
        """1 for the most likely token."""
        if self.id in self.top.ids:
            return self.top.ids.index(self.id) + 1
        return 1 if self.rank is None and self.logprob is not None and self.logprob > _HALF else self.rank

    @property
    def values(self) -> dict[int, float]:
        """By id, the token's own first."""
        return ({} if self.logprob is None else {self.id: self.logprob}) | dict(self.top)

    def is_complete(self, alternatives: int) -> bool:
        return self.logprob is not None and len(self.top.ids) >= alternatives

    def take(self, other: "Entry") -> None:
        """Take the values of a second measurement of this token, unless it knows less."""
        if other.logprob is not None or self.logprob is None:
            self.logprob, self.top, self.rank = other.logprob, other.top, other.rank
        elif len(other.top) > len(self.top) and self.id not in other.top.ids:  # it lies below a list that is now whole
            self.top = other.top
        if self.logprob is None and self.margin is not None and self.top:
            self.logprob = self.top.logprobs[0] - self.margin


class Kind(Enum):
    """What a part of a reply is."""

    __hash__ = object.__hash__  # Enum's own is written in Python, and every token needs several

    REASONING = auto()
    CONTENT = auto()
    CALL = auto()
    DELIMITER = auto()


@dataclass(slots=True)
class Chunk:
    """The next part of one choice. An unstreamed reply is a single chunk, and only the last has `finish`."""

    entries: list[Entry] = field(default_factory=list)
    text: str = ""
    message: Json | None = None  # the server's own message or delta, which then stands in for `text`
    finish: str | None = None
    end_token: bool = False  # whether the last entry is a token that ends generation
    unlisted: int = 0  # how many tokens ended the text without an entry, where the job needs none for them
    overrun: int = 0  # how many of the bytes that the entries spell lie past the end of the text
    stopped_by: str | int | None = None  # the stop string or token that has ended the text, where that is known
    is_stopped: bool = False  # whether the proxy has ended the choice, and the server's message goes on
    kind: Kind | None = None  # of the entries, once they are sliced
    prompt_ids: Sequence[int] | None = None
    prompt_entries: list[Entry] | None = None
    usage: Json = field(default_factory=dict)
    choice_fields: Json = field(default_factory=dict)  # the server's own, passed on untouched
    reply_fields: Json = field(default_factory=dict)

    @property
    def is_cut(self) -> bool:
        """Of a last chunk: whether something else than the model has ended the reply."""
        return self.is_stopped or not (self.end_token or self.unlisted)


def merge(chunks: Sequence[Chunk]) -> Chunk:
    """The chunks of one choice as a single chunk. An unstreamed server message is whole in the last."""
    first, last = chunks[0], chunks[-1]
    merged = Chunk(
        entries=[entry for chunk in chunks for entry in chunk.entries],
        text="".join(chunk.text for chunk in chunks),
        message=last.message,
        finish=last.finish,
        end_token=last.end_token,
        overrun=last.overrun,
        stopped_by=last.stopped_by,
        prompt_ids=first.prompt_ids,
        prompt_entries=first.prompt_entries,
        usage=last.usage,
    )
    for chunk in chunks:
        add_fields(merged.choice_fields, chunk.choice_fields)
        add_fields(merged.reply_fields, chunk.reply_fields)
    return merged


def add_fields(fields: Json, later: Json) -> None:
    """A null takes nothing away, and objects are joined."""
    for name, value in later.items():
        if isinstance(value, dict) and isinstance(fields.get(name), dict):
            fields[name] = fields[name] | value
        elif value is not None or name not in fields:
            fields[name] = value


def message_as_delta(message: Json) -> Json:
    """A whole message, to be replayed as one chunk of a stream."""
    calls = [call | {"index": index} for index, call in enumerate(message.get("tool_calls") or ())]
    return message | {"tool_calls": calls}


def clean_value(value: float | None) -> float | None:
    """A value that meets V4, or None for a sentinel."""
    if value is None or value <= _MASKED:
        return None
    if not value <= _ROUNDING:
        raise Drift(Clause.V4, f"The upstream reported {value} as a logprob")
    return 0.0 if value > 0 else float(value)


def measured(token: int, logprob: float | None, alternatives: Iterable[tuple[int, float | None]], count: int) -> Entry:
    """An entry that meets V2 to V4, from alternatives that include the true `count` most likely tokens."""
    given = dict(alternatives)
    entry = measured_from_columns(token, logprob, list(given), list(given.values()), count)
    # Arrays take a third of the room, and hold no objects that must be freed one by one.
    entry.top = Alternatives(array("l", entry.top.ids), array("d", entry.top.logprobs)) if count else NO_ALTERNATIVES
    return entry


def measured_from_columns(token: int, logprob: float | None, ids: list[int], values: list[Any], count: int) -> Entry:
    """As `measured`, for the ids and their values apart."""
    if _needs_no_mending(token, logprob, ids, values):  # as at most positions
        if len(ids) > count:
            ids, values = ids[:count], values[:count]
        return Entry(token, logprob, Alternatives(ids, values))

    own, given = clean_value(logprob), dict(zip(ids, values, strict=True))
    cleaned = {other: clean for other, value in given.items() if (clean := clean_value(value)) is not None}
    if own is not None and abs(cleaned.get(token, math.inf) - own) <= NOISE:  # a wider gap is drift
        cleaned[token] = own
    # Among ties the picked token leads, so that a greedy pick reads as greedy.
    top = sorted(cleaned.items(), key=lambda pair: (-pair[1], pair[0] != token, pair[0]))
    return Entry(token, own, Alternatives.of(top[:count]))


def _needs_no_mending(token: int, logprob: float | None, ids: list[int], values: list[Any]) -> bool:
    if not ids or logprob is None:
        return False
    try:
        in_range = _MASKED < values[-1] <= values[0] < 0 and _MASKED < logprob < 0
        descending = all(map(gt, values, values[1:]))
    except TypeError:  # a null among them; looking for one first would cost as much as this
        return False
    agrees = token not in ids or values[ids.index(token)] == logprob
    return in_range and descending and agrees and len(set(ids)) == len(ids)


def check_entries(entries: Iterable[Entry]) -> None:
    """V2 and V3 cost little to check, and show a server that has changed. V4 is checked where a value is read."""
    for entry in entries:
        ids, values, own = entry.top.ids, entry.top.logprobs, entry.logprob
        if not ids or own is None:
            continue
        mass = 0.0
        for value in values:
            if value < _NEGLIGIBLE:
                break
            mass += math.exp(value)
        if mass > _MOST_MASS:
            raise Drift(Clause.V2, "The probabilities of the upstream's alternatives add up to more than 1")
        if entry.id in ids:
            if values[ids.index(entry.id)] != own:
                raise Drift(Clause.V3, "The upstream gave one token two values")
        elif own > values[-1] + NOISE:
            raise Drift(Clause.V2, "The upstream's alternatives leave out a more likely token")


def log_of_sum(logprobs: Iterable[float]) -> float:
    values = list(logprobs)
    peak = max(values)
    return peak + math.log(math.fsum(math.exp(value - peak) for value in values))


def softmax(scores: Sequence[float]) -> list[float]:
    peak = max(scores)
    weights = [math.exp(score - peak) for score in scores]
    total = math.fsum(weights)
    return [weight / total for weight in weights]
