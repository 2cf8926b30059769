"""How far apart two accounts of the same distribution are."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from logparity_conformance.entries import Entry, Token

Pairs = list[tuple[Entry, Entry]]

_SAME_VALUE = 1e-3
_NEARLY_TIED = 0.75


@dataclass(frozen=True, slots=True)
class Gap:
    size: float = 0.0  # in nats
    expected: str = ""
    actual: str = ""


def same_context(first: list[Entry], second: list[Entry]) -> Pairs:
    """The positions that follow the same tokens in both replies: up to the first other pick, and that one too."""
    pairs = []
    for one, other in zip(first, second, strict=False):
        a, b = one.picked, other.picked
        same = a.key == b.key and (not a.blurred or abs(a.logprob - b.logprob) < _SAME_VALUE)
        # Some servers list only the last piece of a character, whose context then has pieces that cannot be seen.
        if same or not (_may_hide_pieces(a) or _may_hide_pieces(b)):
            pairs.append((one, other))
        if not same:
            break
    return pairs


def widest(pairs: Iterable[tuple[Entry, Entry]]) -> Gap:
    worst = Gap()
    for position, (one, other) in enumerate(pairs):
        size = distance(one, other)
        if size > worst.size:
            worst = Gap(size, f"position {position}: {_describe(one)}", f"position {position}: {_describe(other)}")
    return worst


def distance(one: Entry, other: Entry) -> float:
    """The largest change in a token's value that is certain from what the two entries list."""
    sizes = [*_changes(one, other), *_changes(other, one)]
    size = max((math.inf if math.isnan(size) else size for size in sizes), default=0.0)
    # Short lists bound the change poorly. Noise can swap all their tokens only if those nearly tie.
    ours, theirs = values(one), values(other)
    unrelated = min(len(ours), len(theirs)) >= 4 and ours.keys().isdisjoint(theirs) and size > _NEARLY_TIED
    return math.inf if unrelated else size


def values(entry: Entry) -> dict[bytes, float]:
    """By token, leaving out those that the reply does not tell apart."""
    counts = Counter(token.key for token in entry.top)
    return {token.key: token.logprob for token in entry.tokens if not token.blurred and counts[token.key] <= 1}


def _changes(one: Entry, other: Entry) -> Iterator[float]:
    theirs, mentioned = values(other), {token.key for token in other.tokens}
    # A listed pick may have displaced the last alternative, which is a fault of its own (V2), so it sets no bound.
    bound = min((token.logprob for token in other.top if token.key != other.picked.key), default=0.0)
    # A map has one key more when the pick is outside it, and fewer where tokens are written alike.
    if len(other.top) < len(one.top) - 2 and not any(token.blurred for token in (*one.top, *other.top)):
        bound = -math.inf
    for key, value in values(one).items():
        if key in theirs:
            yield 0.0 if value == theirs[key] else abs(value - theirs[key])
        elif key not in mentioned:
            yield max(0.0, value - bound)
    if one.picked.key == other.picked.key and not one.picked.blurred and one.picked.logprob != other.picked.logprob:
        yield abs(one.picked.logprob - other.picked.logprob)


def _may_hide_pieces(token: Token) -> bool:
    return not token.key.isascii() and not token.fragment


def _describe(entry: Entry) -> str:
    return f"{entry.picked} among {entry}"
