"""Finds the tokens behind Ollama's entries, in which each byte that is not UTF-8 has become U+FFFD."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

from logparity_adapters.common.next_tokens import Row
from logparity_contract.entries import Json
from logparity_contract.vocabulary import Vocabulary

_STRAY_BYTE = re.compile("[\udc80-\udcff]")


class Pick(NamedTuple):
    """One generated token."""

    token: int
    logprob: float | None
    row: Row
    is_sure: bool = True  # otherwise it stands only if the reply's count agrees, and no stop string was given
    listed: Sequence[Json] = ()  # the row as the server spelled it, where some of it may yet be named


def as_spelled(data: bytes) -> str:
    return _STRAY_BYTE.sub("\ufffd", data.decode(errors="surrogateescape"))


def picked_tokens(listed: Sequence[Json], text: str | None, vocabulary: Vocabulary) -> list[int] | None:
    """The entries share out `text`, which gives a fragment its true bytes. None if some token stays unknown."""
    if text is None:
        found = [_by_spelling(entry, vocabulary) for entry in listed]
        return None if None in found else [token for token in found if token is not None]
    return _share_out(listed, text.encode(), vocabulary, min) or _share_out(listed, text.encode(), vocabulary, max)


def _share_out(
    listed: Sequence[Json], data: bytes, vocabulary: Vocabulary, pick: Callable[..., int]
) -> list[int] | None:
    tokens = []
    for entry in listed:
        spelled = entry["token"]
        # A U+FFFD stands for one byte, or for itself.
        lengths = range(len(spelled.encode()) - 2 * spelled.count("\ufffd"), len(spelled.encode()) + 1, 2)
        length = pick((length for length in lengths if as_spelled(data[:length]) == spelled), default=0)
        if (token := vocabulary.find(data[:length])) is None:
            return None
        tokens.append(token)
        data = data[length:]
    return None if data else tokens


def row_of(entry: Json, picked: int, vocabulary: Vocabulary) -> Row:
    def identify(other: Json) -> int | None:
        is_picked = (other["token"], other["logprob"]) == (entry["token"], entry["logprob"])
        return picked if is_picked else _by_spelling(other, vocabulary)

    return [(identify(other), other["logprob"]) for other in entry.get("top_logprobs") or ()]


def _by_spelling(entry: Json, vocabulary: Vocabulary) -> int | None:
    spelled = entry["token"]
    return _fragments(vocabulary).get(spelled) if "\ufffd" in spelled else vocabulary.find(spelled.encode())


@lru_cache(16)
def _fragments(vocabulary: Vocabulary) -> dict[str, int | None]:
    """By spelling: the one token that is spelled so, or None if there are several."""
    found: dict[str, int | None] = {}
    for token in range(vocabulary.size):
        if "\ufffd" in (spelled := as_spelled(vocabulary.literal(token))):
            found[spelled] = None if spelled in found else token
    return found


def cut_at_stop(message: Json, stops: Sequence[str]) -> bool:
    """Ends a native message at a stop string that the server has missed, as it does one in the last token allowed."""
    for name in ("thinking", "content"):
        text = message.get(name) or ""
        if starts := [text.index(stop) for stop in stops if stop and stop in text]:
            message[name] = text[: min(starts)]
            return True
    return False


def greedy_end_token(row: Row, lowered: Sequence[int], vocabulary: Vocabulary) -> int | None:
    """Which token ended a greedy run, if only one can have. A penalty may have passed over those in `lowered`."""
    candidates = []
    for token, _ in row:
        if token is not None and vocabulary.is_special(token):
            candidates.append(token)
        if token is not None and token not in lowered:
            return candidates[0] if len(candidates) == 1 else None
    return None
