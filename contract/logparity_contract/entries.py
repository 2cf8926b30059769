"""The one internal form of a reply. Adapters produce it; repairs and renderers know nothing else."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from operator import gt
from typing import Any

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
_NEGLIGIBLE = -6


@dataclass(slots=True)
class Entry:
    """One token. `logprob` is None until it has been measured, and for the first token of a prompt."""

    id: int
    logprob: float | None = None
    top: Sequence[Alternative] = ()
    rank: int | None = None
    margin: float | None = None  # how far the raw value is below the best token's, where only that is known

    def is_complete(self, alternatives: int) -> bool:
        return self.logprob is not None and len(self.top) >= alternatives

    def take(self, other: "Entry") -> None:
        """Take the values of a second measurement of this token, unless it knows less."""
        if other.logprob is not None or self.logprob is None:
            self.logprob, self.top, self.rank = other.logprob, other.top, other.rank
        if self.logprob is None and self.margin is not None and self.top:
            self.logprob = self.top[0][1] - self.margin


@dataclass(slots=True)
class Chunk:
    """The next part of one choice. An unstreamed reply is a single chunk, and only the last has `finish`."""

    entries: list[Entry] = field(default_factory=list)
    text: str = ""
    message: Json | None = None  # the server's own message or delta, which then stands in for `text`
    finish: str | None = None
    end_token: bool = False  # whether the last entry is a token that ends generation
    prompt_ids: Sequence[int] | None = None
    prompt_entries: list[Entry] | None = None
    usage: Json = field(default_factory=dict)
    choice_fields: Json = field(default_factory=dict)  # the server's extras, passed on untouched
    reply_fields: Json = field(default_factory=dict)


def clean_value(value: float | None) -> float | None:
    """A value that meets V4, or None for a sentinel."""
    if value is None or value <= _MASKED:
        return None
    if not value <= _ROUNDING:
        raise Drift(Clause.V4, f"The upstream reported {value} as a logprob")
    return min(float(value), 0.0)


def measured(token: int, logprob: float | None, alternatives: Iterable[tuple[int, float | None]], count: int) -> Entry:
    """An entry that meets V2 to V4, from alternatives that include the true `count` most likely tokens."""
    given: dict[int, Any] = dict(alternatives)
    listed = list(given.values())
    if (  # nothing to mend, as at most positions
        listed
        and logprob is not None
        and None not in listed
        and _MASKED < listed[-1] <= listed[0] < 0
        and _MASKED < logprob < 0
        and given.get(token, logprob) == logprob
        and all(map(gt, listed, listed[1:]))
    ):
        return Entry(token, logprob, list(given.items())[:count])

    own = clean_value(logprob)
    values = {other: clean for other, value in given.items() if (clean := clean_value(value)) is not None}
    if own is not None and abs(values.get(token, math.inf) - own) <= NOISE:  # a wider gap is drift
        values[token] = own
    # Among ties the picked token leads, so that a greedy pick reads as greedy.
    top = sorted(values.items(), key=lambda pair: (-pair[1], pair[0] != token, pair[0]))[:count]
    return Entry(token, own, top)


def check_entries(entries: Iterable[Entry]) -> None:
    """V2 and V3 cost little to check, and show a server that has changed. V4 is checked where a value is read."""
    for entry in entries:
        top, own = entry.top, entry.logprob
        if not top or own is None:
            continue
        mass = 0.0
        for _, value in top:
            if value < _NEGLIGIBLE:
                break
            mass += math.exp(value)
        if mass > _MOST_MASS:
            raise Drift(Clause.V2, "The probabilities of the upstream's alternatives add up to more than 1")
        listed = top[0][1] if top[0][0] == entry.id else dict(top).get(entry.id)
        if listed is None and own > top[-1][1] + NOISE:
            raise Drift(Clause.V2, "The upstream's alternatives leave out a more likely token")
        if listed is not None and listed != own:
            raise Drift(Clause.V3, "The upstream gave one token two values")
