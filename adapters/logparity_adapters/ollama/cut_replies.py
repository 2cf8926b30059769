"""Finds the tokens behind the entries that Ollama passes on from llama-server.

There an alternative is spelled without a character that it leaves unfinished, and a control token as nothing at all.
An entry has the text that its token released, which may be that of earlier tokens too; those have no entry.
"""

import codecs
from collections.abc import Iterator, Sequence
from functools import lru_cache

from logparity_adapters.common.next_tokens import Row
from logparity_adapters.ollama.replies import Pick
from logparity_contract.entries import Json
from logparity_contract.vocabulary import Vocabulary

_LONGEST_GAP = 8  # tokens; it bounds the search


def picks(listed: Sequence[Json], vocabulary: Vocabulary, *, has_stops: bool) -> list[Pick] | None:
    """None if some token stays unknown."""
    found: list[Pick] = []
    for entry in listed:
        data, others = entry["token"].encode(), entry.get("top_logprobs") or ()
        if not data or "\ufffd" in entry["token"]:
            return None
        is_listed = any(is_same(other, entry) for other in others)
        tokens = _fewest_tokens(data, vocabulary)
        if tokens is None:
            return None
        *skipped, last = tokens
        # Tokens are held back only inside a character, or where a stop string may begin.
        is_sure = is_listed or (data.isascii() and not has_stops)
        found += [Pick(token, None, (), is_sure) for token in skipped]
        # A drafted token has no list, and a value of 0.
        logprob = entry["logprob"] if others else None
        found.append(Pick(last, logprob, _row_of(entry, last, vocabulary), is_sure, others))
    return found


def is_same(one: Json, other: Json) -> bool:
    return (one["token"], one["logprob"]) == (other["token"], other["logprob"])


def _row_of(entry: Json, picked: int, vocabulary: Vocabulary) -> Row:
    others = entry.get("top_logprobs") or ()
    return [(picked if is_same(other, entry) else _only_token(other, vocabulary), other["logprob"]) for other in others]


def _only_token(other: Json, vocabulary: Vocabulary) -> int | None:
    """None where several tokens are spelled so."""
    spelled = other["token"]
    return None if "\ufffd" in spelled or spelled in _cut_spellings(vocabulary) else vocabulary.find(spelled.encode())


@lru_cache(16)
def _cut_spellings(vocabulary: Vocabulary) -> frozenset[str]:
    found = {""}
    for token in range(vocabulary.size):
        data = vocabulary.literal(token)
        spelled, used = codecs.utf_8_decode(data, "replace", False)
        if used < len(data):
            found.add(spelled)
    return frozenset(found)


def _fewest_tokens(data: bytes, vocabulary: Vocabulary) -> list[int] | None:
    """None unless one reading is the shortest. The reply's count shows afterwards that none was longer."""
    for count in range(1, _LONGEST_GAP + 1):
        if found := list(_readings(data, count, vocabulary)):
            return found[0] if len(found) == 1 else None
    return None


def _readings(data: bytes, count: int, vocabulary: Vocabulary) -> Iterator[list[int]]:
    """Into this many tokens, of which all but the last end inside a character."""
    if count == 1:
        if (token := vocabulary.find(data)) is not None:
            yield [token]
        return
    for end in range(1, len(data)):
        is_inside = data[end] & 0xC0 == 0x80
        if is_inside and (token := vocabulary.find(data[:end])) is not None:
            yield from ([token, *rest] for rest in _readings(data[end:], count - 1, vocabulary))
