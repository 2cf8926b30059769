"""What is kept of a trajectory. A prompt is kept as its difference from an earlier turn's tokens."""

from array import array
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum, auto

import msgspec

from logparity_contract.entries import Json
from logparity_contract.formats import REASONING_FIELDS
from logparity_contract.sampling import Mode
from logparity_proxy.config import History

ID_BYTES = 4


class Status(StrEnum):
    RUNNING = auto()
    DONE = auto()
    CUT = auto()  # its reply never ended


class Reason(StrEnum):
    """Why a segment opens (J3)."""

    START = auto()
    NEW_CONVERSATION = auto()
    HISTORY_EDITED = auto()
    UNKNOWN_HISTORY = auto()
    AMBIGUOUS = auto()
    THOUGHTS_DROPPED = auto()
    TEMPLATE = auto()
    SETTINGS_CHANGED = auto()
    MODEL_CHANGED = auto()
    RETOKENIZED = auto()


class Reply(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    """One choice, and its prompt. Its fields are part of the store's format."""

    # Its place in the conversation
    parent: int | None  # the last turn whose reply the request holds
    reason: Reason | None  # None where the prompt continues the parent's tokens
    position: int  # of its message
    message: Json
    message_digest: bytes
    digest: bytes  # of the conversation with it

    # The prompt is `kept` tokens of the turn `base`, and then those `added`.
    base: int | None
    kept: int
    added: bytes
    sampled: bytes
    logprobs: bytes

    # What made the prompt
    model: str
    vocabulary: bytes
    settings: bytes  # a digest of the tools and the template's variables
    rendered: tuple[int, int]  # the length and checksum of the template's text, up to the last message's end

    sampling: Json
    weights: str | None
    finish: str | None
    inexact: list[str] = []

    # For giving it again
    end_token: bool = False
    overrun: int = 0
    stopped_by: str | int | None = None
    usage: Json = {}
    alternatives: list[list[tuple[int, float]]] = []

    @property
    def thought(self) -> str:
        return thought_of(self.message)

    @property
    def temperature(self) -> float:
        """By which the logits were divided (V7)."""
        return float(self.sampling["temperature"]) or 1.0

    @property
    def length(self) -> int:
        """In tokens, with the prompt."""
        return self.kept + (len(self.added) + len(self.sampled)) // ID_BYTES


@dataclass(frozen=True, slots=True)
class Turn:
    number: int
    request: bytes  # the same for the choices of one request
    status: str
    body: bytes  # digests: of the request as it was sent, and of its messages
    conversation: bytes
    reply: Reply | None  # None while it runs, and where it was cut before its first token


@dataclass(frozen=True, slots=True, kw_only=True)
class Trajectory:
    id: str
    mode: Mode | None  # None before its first turn
    history: History
    is_announced: bool  # whether the trainer has started it, so that it can have had no turn elsewhere
    is_finished: bool
    reward: float | None
    metadata: Json
    turns: list[Turn]
    size: int  # in bytes, as it is stored

    @property
    def replies(self) -> dict[int, Reply]:
        """Those that have ended, by their turn's number."""
        return {turn.number: turn.reply for turn in self.turns if turn.reply and turn.status == Status.DONE}


def packed(ids: Iterable[int]) -> bytes:
    return array("I", ids).tobytes()


def unpacked(data: bytes) -> list[int]:
    return array("I", data).tolist()


def tokens_of(reply: Reply, replies: Mapping[int, Reply]) -> bytes:
    """Its prompt and what was sampled, packed."""
    parts, wanted = [], reply.length
    while True:
        if wanted > reply.kept:
            parts.append((reply.added + reply.sampled)[: (wanted - reply.kept) * ID_BYTES])
            wanted = reply.kept
        if not wanted or reply.base is None:
            return b"".join(reversed(parts))
        reply = replies[reply.base]


def lineage(number: int | None, replies: Mapping[int, Reply]) -> Iterator[Reply]:
    """That turn's reply, and then those before it."""
    while number is not None:
        yield replies[number]
        number = replies[number].parent


def thought_of(message: Json) -> str:
    thought = next(filter(None, map(message.get, REASONING_FIELDS)), "")
    return thought.strip() if isinstance(thought, str) else ""
