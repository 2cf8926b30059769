"""Finds whether two sides read a prompt alike, and the first place where they part."""

import itertools
import json
import operator
from collections.abc import Sequence

from logparity._measuring.side import Side
from logparity_contract.entries import Json

_TOKENS_SHOWN, _CHARACTERS_SHOWN = 4, 40


def other_vocabulary(a: Side, b: Side) -> str | None:
    """How they differ, if an id means other text on each. Special tokens are often renamed, and padding varies."""
    for token in range(min(a.vocabulary.size, b.vocabulary.size)):
        one, other = a.vocabulary.own_bytes(token), b.vocabulary.own_bytes(token)
        if one != other and None not in (one, other):
            return (
                f"id {token} is {_quoted(a.vocabulary.spell(token))} on A and {_quoted(b.vocabulary.spell(token))} on B"
            )
    return None


def find_mismatch(a: Side, b: Side, ids_a: Sequence[int], ids_b: Sequence[int], *, is_chat: bool) -> Json | None:
    """A template is at fault where the texts differ, and a tokenizer where only their tokens do."""
    if ids_a == ids_b:
        return None
    text_a, text_b = (side.text_of(ids[len(side.start_of(ids)) :]) for side, ids in ((a, ids_a), (b, ids_b)))
    if is_chat and text_a != text_b:
        same = _shared(text_a, text_b)
        on_a, on_b = ([text[same : same + _CHARACTERS_SHOWN]] for text in (text_a, text_b))
        return _mismatch("chat_template", _shared(ids_a, ids_b), text_a[:same], on_a, on_b)
    if split := find_other_split(a, b, ids_a, ids_b):
        return split
    at = _shared(ids_a, ids_b)  # two ids are spelled alike
    return _mismatch("tokenizer", at, a.text_of(ids_a[:at]), [f"token_id:{ids_a[at]}"], [f"token_id:{ids_b[at]}"])


def find_other_split(a: Side, b: Side, ids_a: Sequence[int], ids_b: Sequence[int]) -> Json | None:
    """By spelling, so it serves also where the vocabularies differ."""
    on_a, on_b = list(map(a.vocabulary.spell, ids_a)), list(map(b.vocabulary.spell, ids_b))
    if on_a == on_b:
        return None
    at = _shared(on_a, on_b)
    shown = slice(at, at + _TOKENS_SHOWN)
    return _mismatch("tokenizer", at, a.text_of(ids_a[:at]), on_a[shown], on_b[shown])


def _mismatch(kind: str, position: int, before: str, on_a: list[str], on_b: list[str]) -> Json:
    return {"kind": kind, "position": position, "context": before[-_CHARACTERS_SHOWN:], "a": on_a, "b": on_b}


def _shared(one: Sequence[object], other: Sequence[object]) -> int:
    return sum(itertools.takewhile(bool, map(operator.eq, one, other)))


def place_of(mismatch: Json) -> str:
    where = f"after {_quoted(mismatch['context'])}" if mismatch["context"] else "at the start"
    on_a, on_b = (" ".join(map(_quoted, filter(None, mismatch[side]))) or "nothing" for side in "ab")
    return f"{where}, A has {on_a} and B has {on_b}"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
