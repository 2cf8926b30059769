"""Reads entries in either of OpenAI's shapes, and finds their tokens by spelling."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass

from logparity_adapters.common.next_tokens import Row, entry_in
from logparity_contract.entries import Entry, Json, clean_value
from logparity_contract.vocabulary import Vocabulary


@dataclass(frozen=True, slots=True)
class Listed:
    token: int | None
    logprob: float | None
    row: Row


def read_listed(logprobs: Json | None, vocabulary: Vocabulary, *, asked: int) -> list[Listed]:
    if not logprobs:
        return []
    if "tokens" not in logprobs:
        return [_from_entry(entry, vocabulary) for entry in logprobs.get("content") or ()]
    maps = logprobs.get("top_logprobs") or [None] * len(logprobs["tokens"])
    columns = zip(logprobs["tokens"], logprobs["token_logprobs"], maps, strict=True)
    return [
        Listed(_by_name(name, vocabulary), value, _map_row(top or {}, vocabulary, asked))
        for name, value, top in columns
    ]


def as_entry(listed: Listed, token: int, count: int) -> Entry:
    """Servers add the pick to the list, at times in place of a better token, so a last place proves nothing."""
    row = sorted((pair for pair in listed.row if clean_value(pair[1]) is not None), key=lambda pair: -pair[1])
    value = clean_value(listed.logprob)
    if value is None:
        return Entry(token)
    in_list = next((given for other, given in row if other == token), None)
    if (in_list is None and row and value > row[-1][1]) or (in_list is not None and abs(in_list - value) > 1e-4):
        return Entry(token, value)  # this list belongs to another position
    if len(row) > 1 and row[-1][0] == token:
        row.pop()
    return entry_in(row, token, count, value)


def _from_entry(entry: Json, vocabulary: Vocabulary) -> Listed:
    row = [(_by_bytes(other, vocabulary), other["logprob"]) for other in entry.get("top_logprobs") or ()]
    return Listed(_by_bytes(entry, vocabulary), entry["logprob"], row)


def _by_bytes(entry: Json, vocabulary: Vocabulary) -> int | None:
    data = bytes(entry["bytes"]) if entry.get("bytes") is not None else entry["token"].encode()
    if not data and entry.get("id") in range(vocabulary.size):  # llama.cpp spells a special token as nothing
        return int(entry["id"]) if vocabulary.is_special(entry["id"]) else None
    return None if "\ufffd".encode() in data else vocabulary.find(data)


def _map_row(top: Json, vocabulary: Vocabulary, asked: int) -> Row:
    """Tokens that are spelled alike share a key, and nothing says where in the order the lost ones were."""
    row = [(_by_name(name, vocabulary), value) for name, value in top.items()]
    return row if len(row) >= asked else ()


def _by_name(name: str, vocabulary: Vocabulary) -> int | None:
    if name.startswith("bytes:") and "\\x" in name:
        return vocabulary.find(codecs.decode(name.removeprefix("bytes:"), "unicode_escape").encode("latin-1"))
    if "\ufffd" in name or _may_be_latin_1(name, vocabulary):
        return None
    return vocabulary.find(name.encode())


def _may_be_latin_1(name: str, vocabulary: Vocabulary) -> bool:
    """Some servers write a piece of a character as Latin-1, which can collide with a real one."""
    return not name.isascii() and max(name) <= "\xff" and vocabulary.find(name.encode("latin-1")) is not None


def fit_message(tokens: Sequence[int], message: Json, vocabulary: Vocabulary) -> bool:
    """Whether the tokens give its text, apart from a tail that a stop string cut and a stripped first space."""
    if any(value for name, value in message.items() if name not in ("role", "content")):
        return True  # tool calls and reasoning have been parsed out of the text
    text = message["content"] or ""
    spelled = b"".join(vocabulary.own_bytes(token) or b"" for token in tokens).decode(errors="replace")
    return spelled.startswith(text) or (vocabulary.dummy_space and spelled.startswith(f" {text}"))
