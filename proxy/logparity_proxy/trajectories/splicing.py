"""Finds what a template writes after one of the model's own turns, so that it can follow the sampled ids (J2).

It rests on renderings alone, and knows no model's format.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate

import orjson

from logparity_contract.backend import Model
from logparity_contract.entries import Json
from logparity_contract.formats import REASONING_FIELDS
from logparity_contract.prompt import shared_length
from logparity_contract.requests import text_of
from logparity_contract.vocabulary import Vocabulary
from logparity_proxy.trajectories.records import thought_of

# Plain letters pass through any template, and these come last among sorted arguments.
_END_MARK, _NEXT_MARK = "zzqendqzz", "zzqnextqzz"
_TAG = re.compile(rb"<[^<>]+>|\[[/A-Z_]+\]")


def after_same_text(own: Sequence[int], rendered: Sequence[int], vocabulary: Vocabulary) -> Sequence[int] | None:
    """The rest of the rendering, if it begins with the text of our ids, however it splits that."""
    shared = shared_length(own, rendered)
    text, pieces = b"".join(vocabulary.literals(own[shared:])), vocabulary.literals(rendered[shared:])
    if not (whole := b"".join(pieces)).startswith(text):
        return None
    start, length = len(pieces), len(whole)
    while length > len(text):  # from the end, since what is new is short
        start -= 1
        length -= len(pieces[start])
    return rendered[shared + start :] if length == len(text) else None


def with_marks(messages: Sequence[Json], position: int, rendered: str) -> list[Json] | None:
    """With a mark at the end of that reply, and another for the next message's text. None if they have no place."""
    if position + 1 == len(messages):
        return None
    reply, marked = messages[position], list(messages)
    if reply.get("tool_calls"):
        *calls, last = reply["tool_calls"]
        try:
            arguments = orjson.loads(text := last["function"]["arguments"].strip() or "{}")
        except ValueError:
            return None
        if not isinstance(arguments, dict):
            return None
        function = last["function"] | {"arguments": f'{text[:-1]}{", " if arguments else ""}"{_END_MARK}": 0}}'}
        marked[position] = reply | {"tool_calls": [*calls, last | {"function": function}]}
    elif (
        not text_of(reply) and (thought := thought_of(reply)) and thought in rendered
    ):  # an empty answer may be left out
        marked[position] = reply | {name: thought + _END_MARK for name in REASONING_FIELDS if reply.get(name)}
    else:
        marked[position] = reply | {"content": text_of(reply) + _END_MARK}
    marked[position + 1] = messages[position + 1] | {"content": _NEXT_MARK}
    return marked


def after_marked_turn(
    rendered: Sequence[int], marked: Sequence[int], end_token: int | None, model: Model
) -> Sequence[int] | None:
    """The rest of the rendering after a turn that it spells in another way. `end_token` is the one that was sampled.

    The two renderings part at the end of the turn's words, and the marks show which token closes it.
    """
    vocabulary, parting = model.vocabulary, shared_length(rendered, marked)
    if (found := _between_marks(marked[parting:], vocabulary)) is None:
        return None
    before, joint = found
    if (place := _closing(joint, model)) is None or (closing := joint[place]) in before:
        return None
    if closing not in rendered[parting:]:
        return None
    rest, header = rendered[rendered.index(closing, parting) :], joint[place + 1 :]
    if list(rest[1 : len(header)]) != list(header[:-1]):  # its last token may have merged with the message's text
        return None
    # Another end token can stand for the template's, unless that one also opens the next message.
    is_closed = end_token == closing or (end_token is not None and any(_is_tag(t, vocabulary) for t in header))
    return rest[1:] if is_closed else rest


def _between_marks(ids: Sequence[int], vocabulary: Vocabulary) -> tuple[Sequence[int], Sequence[int]] | None:
    """The ids up to the end of the first mark, and those from there to the second."""
    pieces = vocabulary.literals(ids)
    text, ends = b"".join(pieces), list(accumulate(map(len, pieces)))
    first = text.find(_END_MARK.encode())
    if first < 0 or (second := text.find(_NEXT_MARK.encode(), first)) < 0:
        return None
    start = bisect_left(ends, first + len(_END_MARK)) + 1
    return ids[:start], ids[start : bisect_right(ends, second)]


def _closing(joint: Sequence[int], model: Model) -> int | None:
    """An end token's place. Some templates close an earlier answer with another tag than the model does."""
    ends = (at for at, token in enumerate(joint) if token in model.end_tokens)
    words = (at for at, token in enumerate(joint) if model.vocabulary.literal(token).strip())
    place = next(ends, next(words, None))
    return place if place is not None and _is_tag(joint[place], model.vocabulary) else None


def _is_tag(token: int, vocabulary: Vocabulary) -> bool:
    """GGUF files have some control tokens as ordinary ones."""
    return vocabulary.is_special(token) or _TAG.fullmatch(vocabulary.literal(token)) is not None
