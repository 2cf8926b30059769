"""Writes chat's `logprobs.content` as JSON, from a kept fragment for each token.

A long reply lists thousands of alternatives, and a dictionary for each would cost more than all other work together.
"""

from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary, proxy

import orjson

from logparity_contract.entries import Entry
from logparity_contract.vocabulary import Vocabulary

_MOST_KEPT = 2**16


class Openings(dict[int, bytes]):
    """For each token, its JSON object up to the value, which is left as `%b`."""

    def __init__(self, vocabulary: Vocabulary, spell: Callable[[int], str] | None = None) -> None:
        self._vocabulary = vocabulary
        self._spell = spell

    def __missing__(self, token: int) -> bytes:
        spelled, data = self._vocabulary.spell(token), self._vocabulary.own_bytes(token)
        known = {"token": self._spell(token) if self._spell else spelled, "bytes": None if data is None else list(data)}
        if len(self) >= _MOST_KEPT:
            self.clear()
        opening = self[token] = orjson.dumps(known)[:-1].replace(b"%", b"%%") + b',"logprob":%b'
        return opening


_SHARED: WeakKeyDictionary[Vocabulary, Openings] = WeakKeyDictionary()


def shared_openings(vocabulary: Vocabulary) -> Openings:
    if vocabulary not in _SHARED:
        _SHARED[vocabulary] = Openings(proxy(vocabulary))
    return _SHARED[vocabulary]


def write_entries(entries: Sequence[Entry], openings: Openings) -> orjson.Fragment:
    if not entries:
        return orjson.Fragment(b"[]")
    opening_of, parts = openings.__getitem__, []
    values: list[float | None] = []
    for entry in entries:
        values.append(entry.logprob)
        top = b""
        if entry.top:
            tokens, listed = zip(*entry.top, strict=True)
            values += listed
            top = b"},".join(map(opening_of, tokens)) + b"}"
        parts.append(opening_of(entry.id) + b',"top_logprobs":[' + top + b"]}")
    return orjson.Fragment((b"[" + b",".join(parts) + b"]") % tuple(orjson.dumps(values)[1:-1].split(b",")))
