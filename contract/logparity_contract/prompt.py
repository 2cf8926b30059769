"""A prompt as ids and as text, and where each token starts in that text (T4, L5)."""

import codecs
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from logparity_contract.clauses import Clause
from logparity_contract.errors import Unsupported
from logparity_contract.vocabulary import Vocabulary


def shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    """Halving keeps the comparisons in C, which matters for 1,024 options after a long prompt."""
    low, high = 0, min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if one[low:middle] == other[low:middle] else (low, middle - 1)
    return low


def utf8_decoder() -> codecs.IncrementalDecoder:
    return codecs.getincrementaldecoder("utf-8")("replace")


class OffsetCounter:
    """Gives the character offset of each token in turn. One that starts inside a character has that character's."""

    def __init__(self, start: int = 0, unfinished: bytes = b"") -> None:
        self._decoder = utf8_decoder()
        self._characters = start + len(self._decoder.decode(unfinished))

    def place(self, data: bytes) -> int:
        if not data:
            return self._characters + bool(self._decoder.getstate()[0])
        self._characters += len(self._decoder.decode(data[:1]))
        first_byte_is_pending = bool(self._decoder.getstate()[0])
        offset = self._characters if first_byte_is_pending else self._characters - 1
        self._characters += len(self._decoder.decode(data[1:]))
        return offset


@dataclass(frozen=True, slots=True)
class Prompt:
    ids: Sequence[int]
    text: str
    unfinished: bytes = b""  # ids may end inside a character, which the first generated token can complete
    tokenizer_offsets: Callable[[], list[int] | None] | None = None
    opening: int = 0  # how many special tokens were added before the text's own, and after them
    closing: int = 0

    @classmethod
    def from_ids(cls, ids: Sequence[int], vocabulary: Vocabulary) -> "Prompt":
        decoder = utf8_decoder()
        text = decoder.decode(vocabulary.join(ids))
        return cls(ids, text, decoder.getstate()[0])

    def offsets(self, vocabulary: Vocabulary) -> list[int]:
        """Where each token starts in `text`."""
        for source in (self.text.encode() + self.unfinished, vocabulary.join(self.ids)):
            spans = _align(self.ids, source, vocabulary)
            if spans is not None and source.decode(errors="replace").startswith(self.text):
                counter = OffsetCounter()
                return [counter.place(span) for span in spans]
        # A tokenizer that normalises text has tokens that do not spell the prompt.
        if self.tokenizer_offsets is not None and (offsets := self.tokenizer_offsets()) is not None:
            return offsets
        raise Unsupported(
            Clause.L5, "The prompt's tokens do not spell its text", "Send the prompt as token ids", param="prompt"
        )


def _align(ids: Sequence[int], source: bytes, vocabulary: Vocabulary) -> list[bytes] | None:
    """The bytes of `source` that each token covers, or None if the tokens do not spell it."""
    spans = []
    cursor = 0
    opens_text = True  # a dummy space comes first, or after a special token
    for position, token in enumerate(ids):
        span = vocabulary.literal(token)
        special = vocabulary.is_special(token)
        if special:
            span = span if source.startswith(span, cursor) else b""
        elif opens_text and span.startswith(b" ") and _has_dummy_space(ids, position, source, cursor, vocabulary):
            span = span[1:]
        if not source.startswith(span, cursor):
            return None
        spans.append(span)
        cursor += len(span)
        opens_text = special
    return spans if cursor == len(source) else None


def _has_dummy_space(ids: Sequence[int], position: int, source: bytes, cursor: int, vocabulary: Vocabulary) -> bool:
    """Whether the tokens from `position` open with more spaces than the text does."""
    spaces = 0
    for index in range(position, len(ids)):
        piece = vocabulary.literal(ids[index])
        rest = piece.lstrip(b" ")
        spaces += len(piece) - len(rest)
        if rest:
            break
    return not source.startswith(b" " * spaces, cursor)
