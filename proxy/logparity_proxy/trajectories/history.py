"""Finds the turn that a request's messages go on from (J2, J3).

Messages are compared by digests that leave out what clients rewrite: the reasoning, the ids of calls, the spelling of
their arguments, and the white space around an answer. Ids and reasoning then tell apart replies that say the same.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import orjson

from logparity_contract.entries import Json
from logparity_contract.requests import text_of
from logparity_proxy.trajectories.records import Reason, Reply, Status, Trajectory, lineage, thought_of, tokens_of

# Numbers become floats, since JavaScript writes 1.0 back as 1.
_read_arguments = json.JSONDecoder(parse_int=float).decode


def digest(*parts: bytes) -> bytes:
    return hashlib.blake2b(b"".join(parts), digest_size=16).digest()


def message_digest(message: Json) -> bytes:
    if message["role"] != "assistant":
        return digest(orjson.dumps([message["role"], text_of(message)]))
    calls = [_call(call.get("function")) for call in _calls_of(message)]
    return digest(orjson.dumps(["assistant", text_of(message).strip(), calls], option=orjson.OPT_SORT_KEYS))


def _calls_of(message: Json) -> list[Json]:
    """The server or the template refuses malformed ones."""
    calls = message.get("tool_calls")
    return [call for call in calls if isinstance(call, dict)] if isinstance(calls, list) else []


def _call(function: Any) -> Any:
    if not isinstance(function, dict):
        return None
    given = function.get("arguments") or "{}"
    text = given if isinstance(given, str) else orjson.dumps(given).decode()
    try:
        said = {name: value for name, value in _read_arguments(text).items() if value is not None}
        return [function.get("name"), orjson.Fragment(orjson.dumps(said, option=orjson.OPT_SORT_KEYS))]
    except (ValueError, TypeError, AttributeError, RecursionError):
        return [function.get("name"), text]


class Conversation:
    """A request's messages. `prefixes[i]` is the digest of the first i."""

    def __init__(self, messages: Sequence[Json], *, is_continued: bool) -> None:
        self.messages = messages
        self.position = len(messages) - is_continued  # of the reply, which a continued message is the start of
        self.digests = list(map(message_digest, messages))
        self.prefixes = [b""]
        for own in self.digests:
            self.prefixes.append(digest(self.prefixes[-1], own))


class Place(NamedTuple):
    parent: int | None
    reason: Reason | None  # why the messages alone open a segment
    messages: list[Json]  # with the replies in them as the model wrote them


def find_place(conversation: Conversation, trajectory: Trajectory, replies: Mapping[int, Reply]) -> Place:
    candidates = _deepest(conversation, replies)
    if len({tokens_of(replies[number], replies) for number in candidates if len(candidates) > 1}) > 1:
        return Place(None, Reason.AMBIGUOUS, list(conversation.messages))
    parent, messages = min(candidates, default=None), list(conversation.messages)
    for reply in reversed(list(lineage(parent, replies))):
        messages[reply.position] = _restored(reply.message, conversation.messages[reply.position])
    return Place(parent, _reason(conversation, parent, trajectory, replies), messages)


def _deepest(conversation: Conversation, replies: Mapping[int, Reply]) -> list[int]:
    """The turns that fit the most messages, and of those the ones that fit best."""
    prefixes, by_position = conversation.prefixes, dict[int, list[int]]()
    for number, reply in replies.items():
        if reply.position < len(conversation.messages) and reply.digest == prefixes[reply.position + 1]:
            by_position.setdefault(reply.position, []).append(number)
    for position in sorted(by_position, reverse=True):
        fits = {number: _fit(number, conversation.messages, replies) for number in by_position[position]}
        if (best := max(fits.values())) >= 0:
            return [number for number, fit in fits.items() if fit == best]
    return []


def _fit(number: int, messages: Sequence[Json], replies: Mapping[int, Reply]) -> int:
    """How many ids of calls the messages share with that turn and those before it. -1 if they have another thought."""
    shared, checked = 0, len(messages)
    for reply in lineage(number, replies):
        if reply.position == checked:  # it was continued, and is part of that reply
            continue
        given, checked = messages[reply.position], reply.position
        if thought_of(given) not in ("", reply.thought):
            return -1
        pairs = zip(_calls_of(given), _calls_of(reply.message), strict=False)
        shared += sum(theirs.get("id") == ours.get("id") for theirs, ours in pairs)
    return shared


def _restored(written: Json, given: Json) -> Json:
    """The client's ids stay, since its tools' results name them."""
    pairs = zip(_calls_of(written), _calls_of(given), strict=False)
    calls = [ours | {"id": theirs.get("id", ours.get("id"))} for ours, theirs in pairs]
    return written | {"tool_calls": calls} if calls else written


def _reason(
    conversation: Conversation, parent: int | None, trajectory: Trajectory, replies: Mapping[int, Reply]
) -> Reason | None:
    start = 0 if parent is None else replies[parent].position + 1
    answers = [at for at in range(start, conversation.position) if conversation.messages[at]["role"] == "assistant"]
    if parent is not None and not answers:
        return None
    ended = [turn for turn in trajectory.turns if turn.status == Status.DONE]
    if ended and ended[0].conversation == conversation.prefixes[-1]:
        return replies[ended[0].number].reason
    if not ended:
        return Reason.UNKNOWN_HISTORY if answers and not trajectory.is_announced else Reason.START
    if not answers:
        return Reason.NEW_CONVERSATION
    # A reply that is none of ours is an edit if we have answered the messages before it, or have seen it before.
    asked, written = {turn.conversation for turn in ended}, {reply.message_digest for reply in replies.values()}
    seen = max((at for at, prefix in enumerate(conversation.prefixes) if prefix in asked), default=-1)
    is_known = all(at <= seen or conversation.digests[at] in written for at in answers)
    return Reason.HISTORY_EDITED if is_known else Reason.UNKNOWN_HISTORY
