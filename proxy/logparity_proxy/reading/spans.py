"""Reads one choice's tokens as spans of reasoning, content, calls and delimiters."""

import re
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import regex

from logparity_contract.entries import Chunk, Entry, Json, Kind
from logparity_contract.formats import Call, Place, Region, Start
from logparity_contract.prompt import utf8_decoder
from logparity_contract.vocabulary import Vocabulary

_CONTINUING = range(0x80, 0xC0)  # the bytes that can only follow another in UTF-8
_JSON_STRING = re.compile(r'"(?:[^"\\\n]|\\.)*+(")?')


@dataclass(slots=True)
class Piece:
    """The text of a token, or of those that share a character. If it is divided, its last part has the entries."""

    text: str
    entries: list[Entry] | None
    is_special: bool = False


@dataclass(eq=False)
class CallText:
    """One region of calls. Its text grows until it is done."""

    region: Region
    functions: Mapping[str, Json]
    text: str = ""
    is_done: bool = False
    is_closed: bool = False

    @cached_property
    def parsed(self) -> list[Call]:
        return self.region.parse(self.text, self.functions) if self.region.parse else []


@dataclass(slots=True)
class Span:
    """A delimiter comes whole. Any other kind may go on in the next span."""

    kind: Kind
    pieces: deque[Piece]
    call: CallText | None = None
    cut_in: Kind | None = None  # for a delimiter that the reply's end has cut, the kind of text that it may as well be
    is_markup: bool = False  # for a call or a delimiter that the message has as text

    def text(self, *, with_special: bool = True) -> str:
        return "".join(piece.text for piece in self.pieces if with_special or not piece.is_special)


class Speller:
    """Makes pieces of entries. `unfinished` are the bytes of a character inside which the prompt ends."""

    def __init__(self, vocabulary: Vocabulary, unfinished: bytes = b"") -> None:
        self.vocabulary = vocabulary
        self._decoder = utf8_decoder()
        self._decoder.decode(unfinished)
        self._open: Piece | None = None

    @property
    def is_inside_character(self) -> bool:
        return bool(self._decoder.getstate()[0])

    def spell(self, chunk: Chunk) -> tuple[list[Piece], list[Piece]]:
        """Those of the text, and those past its end."""
        written: list[Piece] = []
        beyond: list[tuple[bytes, Entry, bool]] = []
        literals = [self.vocabulary.literal(entry.id) for entry in chunk.entries]
        left = sum(map(len, literals)) - chunk.overrun
        for count, (entry, data) in enumerate(zip(chunk.entries, literals, strict=True), 1):
            is_special = self.vocabulary.is_special(entry.id)
            if len(data) <= left and not (chunk.end_token and count == len(literals)):
                self._add(data, [entry], is_special, written)
            else:
                if left > 0:
                    self._add(data[:left], None, is_special, written)
                beyond.append((data[max(left, 0) :], entry, is_special))
            left -= len(data)
        past: list[Piece] = []
        if chunk.finish:
            self._close(written)
            for data, entry, is_special in beyond:
                self._add(data, [entry], is_special, past)
            self._close(past)
        return written, past

    def _add(self, data: bytes, entries: list[Entry] | None, is_special: bool, written: list[Piece]) -> None:
        if self._open is not None and data and not is_special and data[0] not in _CONTINUING:
            self._close(written)  # a character that was begun stays broken
        if self._open is None:
            piece = Piece(
                data.decode(errors="replace") if is_special else self._decoder.decode(data), entries, is_special
            )
        else:
            piece = self._open
            piece.text += "" if is_special else self._decoder.decode(data)
            piece.entries = [*(piece.entries or ()), *(entries or ())]
        self._open = piece if self.is_inside_character else None
        if self._open is None:
            written.append(piece)

    def _close(self, written: list[Piece]) -> None:
        if self._open is not None:
            self._open.text += self._decoder.decode(b"", final=True)
            written.append(self._open)
            self._open = None


def spell_exactly(entries: Sequence[Entry], text: str, vocabulary: Vocabulary) -> bool:
    """Whether they are all ordinary tokens, and their bytes are the text's."""
    pieces = vocabulary.own_pieces([entry.id for entry in entries])
    return all(pieces) and b"".join(filter(None, pieces)) == text.encode()


class Reader:
    """Give it a choice's chunks as they come. Text that may yet become a delimiter is held back."""

    def __init__(
        self, speller: Speller, regions: Sequence[Region], start: Start, functions: Mapping[str, Json]
    ) -> None:
        self.start = start
        self.calls: list[CallText] = []
        self._speller = speller
        self._regions = regions
        self._functions = functions
        self._inside = start.thought if start.thought in regions else None
        self.is_plain = self._inside is None  # whether the reply has been nothing but content
        self._has_answer = start.place is Place.ANSWER and start.space is None
        self._held: deque[Piece] = deque()
        self._text = ""  # of those
        if self._inside and start.space:  # a server may count it as the thought's
            self._held, self._text = deque([Piece(start.space, None)]), start.space

    @property
    def _kind(self) -> Kind:
        return self._inside.kind if self._inside else Kind.CONTENT

    @property
    def _call(self) -> CallText | None:
        return self.calls[-1] if self._kind is Kind.CALL else None

    def passes(self, entries: Sequence[Entry], kind: Kind, text: str) -> bool:
        """Reads entries at once, if they spell that text and only go on with the thought or the answer."""
        if kind is not self._kind or self._held or self._speller.is_inside_character or text.isspace():
            return False
        if not spell_exactly(entries, text, self._speller.vocabulary) or self._next_delimiter(text, is_last=False):
            return False
        self._has_answer |= self._inside is None
        return True

    def read(self, chunk: Chunk) -> tuple[list[Span], list[Piece]]:
        """The spans that are now certain, and the pieces past the end of the text."""
        pieces, past = self._speller.spell(chunk)
        return self.feed(pieces, is_last=bool(chunk.finish), is_cut=chunk.is_cut), past

    def read_text(self, chunk: Chunk) -> list[Span]:
        """As `read`, for a caller that needs no entries. Ordinary tokens then need not be read one by one."""
        written = chunk.entries[:-1] if chunk.end_token else chunk.entries
        if self._speller.is_inside_character or not spell_exactly(written, chunk.text, self._speller.vocabulary):
            return self.read(chunk)[0]
        return self.feed([Piece(chunk.text, [])] * bool(written), is_last=bool(chunk.finish), is_cut=chunk.is_cut)

    def feed(self, pieces: Sequence[Piece], *, is_last: bool, is_cut: bool) -> list[Span]:
        self._held += pieces
        self._text += "".join(piece.text for piece in pieces)
        spans = []
        while (found := self._next_delimiter(self._text, is_last=is_last)) is not None:
            match, region = found
            if match.partial and is_last and (self._call or not is_cut):
                break
            spans.append(self._take_text(match.start()))
            if not is_last and len(match[0]) == len(self._text):  # what follows may yet belong to it
                return [span for span in spans if span.pieces]
            if match.partial:
                spans.append(Span(Kind.DELIMITER, self._take(len(self._text)), cut_in=self._kind))
            else:
                spans.append(self._take_delimiter(region, len(match[0])))
        spans.append(self._take_text(len(self._text)))
        if is_last and self._call is not None:
            self._call.is_done = True
        return [span for span in spans if span.pieces]

    def _next_delimiter(self, text: str, *, is_last: bool) -> tuple[regex.Match[str], Region] | None:
        if (inside := self._inside) is not None:
            matches = inside.closing.finditer(text, partial=True) if inside.closing else ()
            closings = (match for match in matches if match.start() < len(text) and not self._is_quoted(match))
            return next(((match, inside) for match in closings), None)
        found, may_think = [], self.is_plain and self.start.place is Place.TURN_START
        for region in self._regions:
            if not region.leads:
                match = region.opening.search(text, partial=True)
            elif self._has_answer or (region.kind is Kind.REASONING and not may_think):
                continue
            else:
                match = region.opening.match(text, len(text) - len(text.lstrip()), partial=True)
            if match is not None and match.start() < len(text):
                found.append((match, region))
        return min(found, key=lambda pair: (pair[0].start(), is_last and pair[0].partial), default=None)

    def _is_quoted(self, match: regex.Match[str]) -> bool:
        if self._call is None or not self._call.region.holds_json or match.partial:
            return False
        text = self._call.text + match.string[: match.start()]
        return any(string.end() == len(text) and not string[1] for string in _JSON_STRING.finditer(text))

    def _take_text(self, length: int) -> Span:
        text = self._text[:length]
        self._has_answer |= self._inside is None and bool(text.strip())
        if self._call is not None:
            self._call.text += text
        return Span(self._kind, self._take(length), self._call)

    def _take_delimiter(self, region: Region, length: int) -> Span:
        """A call's own delimiters belong to it."""
        self.is_plain = False
        if (call := self._call) is not None:
            span, self._inside, call.is_done, call.is_closed = self._take_text(length), None, True, True
            return span
        self._inside = region if self._inside is None and region.kind is not Kind.DELIMITER else None
        if region.kind is Kind.CALL:
            self.calls.append(CallText(region, self._functions))
            return self._take_text(length)
        return Span(Kind.DELIMITER, self._take(length))

    def _take(self, length: int) -> deque[Piece]:
        self._text = self._text[length:]
        taken: deque[Piece] = deque()
        while self._held and len(self._held[0].text) <= length:
            taken.append(self._held.popleft())
            length -= len(taken[-1].text)
        if length:
            divided = self._held[0]
            taken.append(Piece(divided.text[:length], None, divided.is_special))
            divided.text = divided.text[length:]
        return taken
