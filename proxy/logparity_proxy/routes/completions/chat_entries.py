"""Writes the entries of a chat or a response as JSON, from a kept fragment for each token.

A long reply lists thousands of alternatives, and a dictionary for each would cost more than all other work together.
"""

from collections.abc import Sequence
from enum import Enum, auto
from weakref import WeakKeyDictionary, proxy

import orjson

from logparity_contract.entries import Entry, Json
from logparity_contract.vocabulary import Vocabulary

_MOST_KEPT = 2**16
_NEXT = b"},"


class Form(Enum):
    """What stands for the bytes of a token that has none."""

    CHAT = auto()  # null
    RESPONSE = auto()  # an empty list


class Openings(dict[int, bytes]):
    """For each token, the end of the object before it, and its own object up to the value."""

    def __init__(self, vocabulary: Vocabulary, form: Form, *, by_id: bool) -> None:
        self._vocabulary = vocabulary
        self._form = form
        self._by_id = by_id

    def __missing__(self, token: int) -> bytes:
        spelled, data = self._vocabulary.spell(token), self._vocabulary.own_bytes(token)
        known: Json = {"token": f"token_id:{token}" if self._by_id else spelled}
        known["bytes"] = None if data is None and self._form is Form.CHAT else list(data or b"")
        if len(self) >= _MOST_KEPT:
            self.clear()
        opening = self[token] = _NEXT + orjson.dumps(known)[:-1] + b',"logprob":'
        return opening


_SHARED: WeakKeyDictionary[Vocabulary, dict[tuple[Form, bool], Openings]] = WeakKeyDictionary()


def openings_for(vocabulary: Vocabulary, form: Form, *, by_id: bool) -> Openings:
    kept = _SHARED.setdefault(vocabulary, {})
    if (form, by_id) not in kept:
        kept[form, by_id] = Openings(proxy(vocabulary), form, by_id=by_id)
    return kept[form, by_id]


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
