"""The one equality between a choice's spans and its message (C7).

Each piece must be the next text of its field. Only these may be missing there: delimiters, special tokens, white space
at a span's edge, and what lies past the text's end. Bytes that are not UTF-8 may be any number of U+FFFD. Calls are
compared by name and parsed arguments. Nothing is searched for.
"""

import json
import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from logparity_contract.entries import Json, Kind
from logparity_contract.formats import Call
from logparity_proxy.reading.spans import CallText, Piece, Span

BROKEN = "\ufffd"
_LETTER = re.compile(rf"[^\s{BROKEN}]")


class Mismatch(Exception):
    """The message is not what the tokens spell."""


@dataclass(slots=True)
class Field:
    """Its text has entries up to `at`."""

    text: str = ""
    at: int = 0

    def __bool__(self) -> bool:
        return self.at < len(self.text)

    @property
    def rest(self) -> str:
        return self.text[self.at :]

    def take(self, text: str) -> bool:
        is_next = self.text.startswith(text, self.at)
        self.at += len(text) * is_next
        return is_next


class Comparison:
    """Give it the message and the spans as they come, in any rhythm. `place` then goes as far as both allow."""

    def __init__(self) -> None:
        self.fields = {Kind.REASONING: Field(), Kind.CONTENT: Field()}
        self.waiting: deque[Span] = deque()
        self.has_letters = False  # in the span at hand
        self.may_be_unparsed = True  # whether thoughts and delimiters may be content, as on a server without a parser
        self._is_unparsed = self._lacks_space = self._is_complete = False
        self._calls_given: dict[str, Call] = {}
        self._calls_read: dict[CallText, Kind] = {}  # each with the kind as which the message has it

    @property
    def is_idle(self) -> bool:
        is_busy = self.waiting or self._lacks_space or self._is_unparsed or self._calls_given or self._calls_read
        return not (is_busy or any(self.fields.values()))

    def add(self, texts: dict[Kind, str], calls: Iterable[Json], spans: Iterable[Span]) -> None:
        self.fields |= {kind: Field(self.fields[kind].rest + text) for kind, text in texts.items()}
        self.may_be_unparsed &= Kind.REASONING not in texts
        for place, delta in enumerate(calls):
            function = given if isinstance(given := delta.get("function"), dict) else {}
            begun = self._calls_given.get(key := str(delta.get("index", place)), Call("", ""))
            self._calls_given[key] = Call(
                *(getattr(begun, part) + str(function.get(part) or "") for part in Call._fields)
            )
        self.waiting += spans

    def place(self, *, is_complete: bool) -> Iterator[tuple[Piece, Kind, str]]:
        """Each piece with its kind, and what the message has of it. `is_complete` says that no more will come."""
        self._is_complete = is_complete
        while self.waiting:
            span = self.waiting[0]
            if span.call or span.kind is Kind.DELIMITER:
                if (kind := self._kind_of_call(span.call) if span.call else self._kind_of_delimiter(span)) is None:
                    return
                span = self.waiting[0] = Span(kind, span.pieces, is_markup=True)
            while span.pieces:
                if (placed := self._place(span.pieces[0], span.kind, span.is_markup)) is None:
                    return
                yield span.pieces.popleft(), *placed
            self.waiting.popleft()

    def check_rest(self, *, is_cut: bool) -> None:
        """A call that was cut short may be missing."""
        read = [call for call, kind in self._calls_read.items() if kind is Kind.CALL]
        if (
            is_cut
            and read
            and not read[-1].is_closed
            and len(self._calls_given) <= sum(len(c.parsed) for c in read[:-1])
        ):
            read.pop()
        is_equal = _parsed(call for text in read for call in text.parsed) == _parsed(self._calls_given.values())
        if any(self.fields.values()) or not (is_equal and all(text.parsed for text in read)):
            raise Mismatch

    @property
    def _has_further_call(self) -> bool:
        read = (call.parsed for call, kind in self._calls_read.items() if kind is Kind.CALL and call.is_done)
        return bool(self._calls_given) and len(self._calls_given) > sum(map(len, read))

    def _kind_of_call(self, call: CallText) -> Kind | None:
        """The message has it either as a call, or as content."""
        if call not in self._calls_read:
            is_call = self._has_further_call and (not call.is_done or bool(call.parsed))
            is_content = not is_call and _LETTER.search(self.fields[Kind.CONTENT].rest)
            if not (is_call or is_content or self._is_complete):
                return None
            self._calls_read[call] = Kind.CONTENT if is_content else Kind.CALL
            self.has_letters = self._lacks_space = False
        return self._calls_read[call]

    def _kind_of_delimiter(self, span: Span) -> Kind | None:
        """A server without a parser leaves it in, and any may leave in one that ends the reply."""
        is_last = span.cut_in or (self._is_complete and len(self.waiting) == 1)
        kind = Kind.REASONING if is_last and self.fields[Kind.REASONING] else Kind.CONTENT
        forms = (span.text(), span.text(with_special=False)) if is_last or self.may_be_unparsed else ()
        rest = self.fields[kind].rest
        if not (self._is_complete or self._has_further_call) and any(f != rest and f.startswith(rest) for f in forms):
            return None
        self.may_be_unparsed = any(map(rest.startswith, forms))
        if self._is_unparsed and not (self.may_be_unparsed or span.cut_in):
            raise Mismatch
        self.has_letters = self._lacks_space = self._is_unparsed = False
        return kind if any(form and rest.startswith(form) for form in forms) else Kind.DELIMITER

    def _place(self, piece: Piece, own: Kind, is_markup: bool) -> tuple[Kind, str] | None:
        if own not in self.fields:
            return own, ""
        kind = Kind.CONTENT if self.may_be_unparsed and (self.fields[Kind.CONTENT] or self._is_unparsed) else own
        if BROKEN not in piece.text and not self._lacks_space and self.fields[kind].take(piece.text):
            text = piece.text
            self.has_letters |= bool(text.strip())
        elif not self._is_past(piece, kind):
            return None
        elif piece.is_special:
            return Kind.DELIMITER if is_markup else own, ""
        else:
            field = replace(self.fields[kind])  # a mismatch leaves the real one whole
            text = "".join(self._place_character(character, field) for character in piece.text)
            self.fields[kind] = field
        self._is_unparsed |= kind is not own and bool(text.strip())
        return kind if text or not piece.text else Kind.DELIMITER, text

    def _is_past(self, piece: Piece, kind: Kind) -> bool:
        """Whether the message has gone so far that it will have no more of the piece."""
        others = (field for other, field in self.fields.items() if other is not kind)
        if self._is_complete or self._has_further_call or any(_LETTER.search(field.rest) for field in others):
            return True
        rest = self.fields[kind].rest
        return not piece.text.startswith(rest) if piece.is_special else _letters(rest) > _letters(piece.text)

    def _place_character(self, character: str, field: Field) -> str:
        while character == BROKEN and field.take(BROKEN):
            pass
        is_there = character == BROKEN or field.take(character)
        is_there = is_there or (
            not field and self._is_at_cut_character() and (self.has_letters or not character.isspace())
        )
        if character.isspace():
            self._lacks_space |= self.has_letters and not is_there
            return character if is_there else ""
        if self._lacks_space or not is_there:
            raise Mismatch
        self.has_letters = True
        return character

    def _is_at_cut_character(self) -> bool:
        """Servers hold back a token that ends inside a character, and then trim the white space before it."""
        pieces = (piece.text for span in self.waiting for piece in span.pieces)
        return all(text.isspace() or text.endswith(BROKEN) for text in pieces) and self.waiting[-1].text().endswith(
            BROKEN
        )


def _letters(text: str) -> int:
    return len(_LETTER.findall(text))


def _parsed(calls: Iterable[Call]) -> list[tuple[str, str]]:
    try:  # written again, since in Python `true` equals 1
        return [(call.name, json.dumps(json.loads(call.arguments or "{}"), sort_keys=True)) for call in calls]
    except (ValueError, RecursionError):
        raise Mismatch from None
