"""Writes chat's `logprobs.content` as JSON, from a kept fragment for each token.

A long reply lists thousands of alternatives, and a dictionary for each would cost more than all other work together.
"""

from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary, proxy

import orjson

from logparity_contract.entries import Entry
from logparity_contract.vocabulary import Vocabulary

_MOST_KEPT = 2**16
_NEXT = b"},"


class Openings(dict[int, bytes]):
    """For each token, the end of the object before it, and its own object up to the value."""

    def __init__(self, vocabulary: Vocabulary, spell: Callable[[int], str] | None = None) -> None:
        self._vocabulary = vocabulary
        self._spell = spell

    def __missing__(self, token: int) -> bytes:
        spelled, data = self._vocabulary.spell(token), self._vocabulary.own_bytes(token)
        known = {"token": self._spell(token) if self._spell else spelled, "bytes": None if data is None else list(data)}
        if len(self) >= _MOST_KEPT:
            self.clear()
        opening = self[token] = _NEXT + orjson.dumps(known)[:-1] + b',"logprob":'
        return opening


_SHARED: WeakKeyDictionary[Vocabulary, Openings] = WeakKeyDictionary()


def shared_openings(vocabulary: Vocabulary) -> Openings:
    if vocabulary not in _SHARED:
        _SHARED[vocabulary] = Openings(proxy(vocabulary))
    return _SHARED[vocabulary]


def write_entries(entries: Sequence[Entry], openings: Openings) -> orjson.Fragment:
    if not entries:
        return orjson.Fragment(b"[]")
    tokens: list[int] = []
    values: list[float | None] = []
    for entry in entries:
        tokens.append(entry.id)
        tokens += entry.top.ids
        values.append(entry.logprob)
        values += entry.top.logprobs

    # What stands before each value. It is right as it is for every alternative but an entry's first.
    texts = list(map(openings.__getitem__, tokens))
    at, ending = 0, b"["
    for entry in entries:
        listed = len(entry.top.ids)
        texts[at] = ending + texts[at].removeprefix(_NEXT)
        if listed:
            texts[at + 1] = b',"top_logprobs":[' + texts[at + 1].removeprefix(_NEXT)
        ending = b"}]}," if listed else b',"top_logprobs":[]},'
        at += 1 + listed

    parts = texts * 2
    parts[0::2] = texts
    parts[1::2] = orjson.dumps(values)[1:-1].split(b",")  # one call writes all the numbers
    parts.append(ending.removesuffix(b",") + b"]")
    return orjson.Fragment(b"".join(parts))
