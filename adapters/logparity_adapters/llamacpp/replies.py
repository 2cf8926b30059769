"""Reads llama.cpp's entries, and finds the tokens that it leaves out."""

from collections.abc import Iterator, Sequence

from logparity_contract.entries import Entry, Json, measured
from logparity_contract.vocabulary import Vocabulary

_LONGEST_GAP = 8  # tokens; it bounds the search


def ends_unfinished(data: bytes) -> bool:
    """The server's own test for withholding an entry: a lead byte too near the end."""
    tail = data[-3:][::-1]
    return any(byte >= lowest and byte < 0xF8 for byte, lowest in zip(tail, (0xC0, 0xE0, 0xF0), strict=False))


def read_entry(listed: Json, alternatives: int | None) -> Entry:
    # A drafted token is listed at probability 1, with no alternatives.
    if alternatives is None or not listed.get("top_logprobs"):
        return Entry(listed["id"])
    top = ((other["id"], other["logprob"]) for other in listed["top_logprobs"])
    return measured(listed["id"], listed["logprob"], top, alternatives)


def without_entries(reply: Json) -> Json:
    """For debugging output, whose entries would be the server's own."""
    return {name: value for name, value in reply.items() if name != "completion_probabilities"}


def drafted_entry(event: Json) -> Json:
    """A server that speculates streams its tokens without values."""
    (token,) = event["tokens"]
    return {"id": token, "bytes": list(event["content"].encode())}


def whole_entries(reply: Json, vocabulary: Vocabulary, alternatives: int | None) -> list[Entry]:
    """An unstreamed reply lists every id. Those that had no entry come back without values."""
    listed = iter(reply.get("completion_probabilities") or ())
    entries, tail = [], b""
    for token in reply["tokens"]:
        tail = tail[-3:] + (vocabulary.own_bytes(token) or b"")
        given = None if ends_unfinished(tail) else next(listed, None)
        if given is not None and given["id"] != token:
            given, listed = None, iter(())
        entries.append(Entry(token) if given is None else read_entry(given, alternatives))
    return entries


def skipped_tokens(listed: Json, vocabulary: Vocabulary, count: int | None) -> list[int] | None:
    """The tokens before this entry that had none, since its text includes theirs. None unless one reading fits.

    Without a `count`, the reading with the fewest tokens is meant.
    """
    released, own = bytes(listed["bytes"]), vocabulary.own_bytes(listed["id"]) or b""
    gap = released.removesuffix(own)
    if not (released.endswith(own) and ends_unfinished(gap)):
        return None if count else []
    for length in [count] if count else range(1, _LONGEST_GAP + 1):
        if length <= _LONGEST_GAP and (found := list(_readings(gap, 0, length, vocabulary))):
            return list(found[0]) if len(found) == 1 else None
    return None


def _readings(gap: bytes, start: int, count: int, vocabulary: Vocabulary) -> Iterator[Sequence[int]]:
    if not count:
        if start == len(gap):
            yield ()
        return
    for end in range(start + 1, len(gap) + 1):
        if ends_unfinished(gap[:end]) and (token := vocabulary.find(gap[start:end])) is not None:
            yield from ((token, *rest) for rest in _readings(gap, end, count - 1, vocabulary))
