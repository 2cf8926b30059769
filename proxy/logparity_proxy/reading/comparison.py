"""The one equality between a choice's spans and its message (C7).

Each piece must be the next text of its field. Only these may be missing there: delimiters, special tokens, white space
at a span's edge, and what lies past the text's end. Bytes that are not UTF-8 may be any number of U+FFFD. Calls are
compared by name and parsed arguments. Nothing is searched for.
"""

import json
import re
from collections import deque
from collections.abc import Iterator, Sequence
from copy import copy
from typing import NamedTuple

from logparity_contract.entries import Json, Kind
from logparity_contract.formats import Call
from logparity_proxy.reading.spans import CallText, Piece, Span

BROKEN = "\ufffd"
_LETTER = re.compile(rf"[^\s{BROKEN}]")


class Mismatch(Exception):
    """The message is not what the tokens spell."""


class Placed(NamedTuple):
    """A piece, and what the message has of it. With text, the kind is that of the field."""

    piece: Piece
    kind: Kind
    text: str = ""


class _Field:
    """The part of a field's text that has no entries yet."""

    def __init__(self) -> None:
        self._text, self._at = "", 0
        self.was_given = False

    def __bool__(self) -> bool:
        return self._at < len(self._text)

    @property
    def rest(self) -> str:
        return self._text[self._at :]

    def add(self, text: str) -> None:
        self._text, self._at, self.was_given = self.rest + text, 0, True

    def take(self, text: str) -> bool:
        is_next = self._text.startswith(text, self._at)
        self._at += len(text) * is_next
        return is_next


class Comparison:
    """Give it the message and the spans as they come, in any rhythm. `place` then goes as far as both allow."""

    def __init__(self) -> None:
        self.fields = {Kind.REASONING: _Field(), Kind.CONTENT: _Field()}
        self.waiting: deque[Span] = deque()
        self._calls_given: dict[str, Call] = {}
        self._calls_read: list[CallText] = []  # without those that the message has as content
        self._call_in_content: CallText | None = None
        self._field = Kind.CONTENT  # of the last text
        self._has_letters = self._lacks_space = False  # in the span at hand
        self._has_dropped_delimiter = False
        self._is_unparsed = False  # whether the thought at hand has come as content
        self._is_complete = False
        self._cut_character: list[Piece] = []

    def add_calls(self, calls: Sequence[Json]) -> None:
        for place, delta in enumerate(calls):
            function = given if isinstance(given := delta.get("function"), dict) else {}
            name, arguments = self._calls_given.get(key := str(delta.get("index", place)), ("", ""))
            self._calls_given[key] = Call(
                name + str(function.get("name") or ""), arguments + str(function.get("arguments") or "")
            )

    def add_spans(self, spans: Sequence[Span]) -> None:
        for span in spans:
            is_whole = span.kind is Kind.DELIMITER
            self.waiting += [span] if is_whole else (Span(span.kind, [piece], span.call) for piece in span.pieces)

    @property
    def is_idle(self) -> bool:
        return not (self.waiting or self._lacks_space or self._is_unparsed or any(self.fields.values()))

    @property
    def has_calls(self) -> bool:
        return bool(self._calls_given or self._calls_read)

    @property
    def waiting_calls(self) -> set[CallText]:
        return {span.call for span in self.waiting if span.call} - set(self._calls_read)

    def skip(self, kind: Kind) -> None:
        """Notes a text with letters that the message and the tokens both went on with."""
        self._field, self._has_letters, self.fields[kind].was_given = kind, True, True

    def place(self, *, is_complete: bool, is_last: bool) -> Iterator[Placed]:
        """`is_complete` says that the message has all that it will have of these spans."""
        self._is_complete = is_complete
        if is_last:
            self._find_cut_character()
        while self.waiting:
            span = self.waiting[0]
            if span.kind is Kind.DELIMITER:
                placed = self._place_delimiter(span)
            else:
                one = self._place_call(span.call, span.pieces[0]) if span.call else self._place_text(span)
                placed = None if one is None else [one]
            if placed is None:
                return
            self.waiting.popleft()
            yield from placed

    def place_past_end(self, piece: Piece) -> Placed:
        """A parser that reads ids leaves a stop string in."""
        is_kept = piece.text and self.fields[self._field].take(piece.text)
        return Placed(piece, self._field, piece.text) if is_kept else Placed(piece, Kind.DELIMITER)

    @property
    def call_count(self) -> int:
        return sum(len(call.parsed) for call in self._calls_read if call.is_done)

    def check_calls(self, *, is_cut: bool) -> None:
        """A call that was cut short may be missing."""
        read = self._calls_read
        if is_cut and read and not read[-1].is_closed and len(self._calls_given) <= self._count_before(read[-1]):
            read = read[:-1]
        spelled = [call for text in read for call in text.parsed]
        if not all(text.parsed for text in read) or _parsed(spelled) != _parsed(list(self._calls_given.values())):
            raise Mismatch

    def _count_before(self, call: CallText) -> int:
        return sum(len(earlier.parsed) for earlier in self._calls_read if earlier is not call)

    @property
    def _may_be_unparsed(self) -> bool:
        return not (self._has_dropped_delimiter or self.fields[Kind.REASONING].was_given)

    @property
    def _has_further_call(self) -> bool:
        return len(self._calls_given) > self.call_count

    def _place_call(self, call: CallText, piece: Piece) -> Placed | None:
        """The message has a call either as one, or as content."""
        if call is not self._call_in_content and call not in self._calls_read[-1:]:
            is_call = self._has_further_call and (not call.is_done or bool(call.parsed))
            if not is_call and _LETTER.search(self.fields[Kind.CONTENT].rest):
                self._call_in_content = call
            elif is_call or self._is_complete:
                self._calls_read.append(call)
            else:
                return None
            self._has_letters = self._lacks_space = False
        if call is self._call_in_content:
            return self._place_text(Span(Kind.CONTENT, [piece]))
        return Placed(piece, Kind.CALL)

    def _place_delimiter(self, span: Span) -> list[Placed] | None:
        """A server without a parser leaves it in, and any may leave in one that is cut."""
        kind = Kind.REASONING if span.cut_in and self.fields[Kind.REASONING] else Kind.CONTENT
        field, full = self.fields[kind], span.text()
        forms = (full, span.text(with_special=False)) if span.cut_in or self._may_be_unparsed else ()
        is_decided = self._is_complete or self._has_further_call
        if not is_decided and any(form != field.rest and form.startswith(field.rest) for form in forms):
            return None
        kept = next((form for form in forms if field.take(form)), None)
        if kept is None and self._is_unparsed and span.cut_in is None:
            raise Mismatch
        self._has_dropped_delimiter = kept is None
        self._has_letters = self._lacks_space = self._is_unparsed = False
        return [
            Placed(piece, kind, piece.text)
            if kept == full or (kept and not piece.is_special)
            else Placed(piece, span.kind)
            for piece in span.pieces
        ]

    def _place_text(self, span: Span) -> Placed | None:
        (piece,), kind = span.pieces, span.kind
        if self._may_be_unparsed and (self.fields[Kind.CONTENT] or self._is_unparsed):
            kind = Kind.CONTENT
        field = self.fields[kind]
        if BROKEN not in piece.text and not self._lacks_space and field.take(piece.text):
            text = piece.text
            self._has_letters |= bool(text.strip())
        elif not self._is_past(piece, kind):
            return None
        elif piece.is_special:
            return Placed(piece, span.kind)
        else:
            trial = copy(field)  # a mismatch leaves the field whole
            text = "".join(self._place_character(character, piece, trial) for character in piece.text)
            self.fields[kind] = trial
        self._is_unparsed |= kind is not span.kind and bool(text.strip())
        self._field = kind
        return Placed(piece, kind if text or not piece.text else Kind.DELIMITER, text)

    def _is_past(self, piece: Piece, kind: Kind) -> bool:
        """Whether the message has gone so far that it will have no more of the piece."""
        if self._is_complete or self._has_further_call:
            return True
        if any(_LETTER.search(field.rest) for other, field in self.fields.items() if other is not kind):
            return True
        rest = self.fields[kind].rest
        if piece.is_special:
            return not piece.text.startswith(rest)
        return len(_LETTER.findall(rest)) > len(_LETTER.findall(piece.text))

    def _place_character(self, character: str, piece: Piece, field: _Field) -> str:
        is_lost = not field and any(piece is other for other in self._cut_character)
        if character.isspace():
            if field.take(character) or (is_lost and self._has_letters):
                return character
            self._lacks_space = self._has_letters
            return ""
        while character == BROKEN and field.take(BROKEN):
            pass
        if self._lacks_space or not (character == BROKEN or field.take(character) or is_lost):
            raise Mismatch
        self._has_letters = True
        return character

    def _find_cut_character(self) -> None:
        """Servers hold back a token that ends inside a character, and then trim the white space before it."""
        for span in reversed(self.waiting):
            text = span.text()
            if not (text.endswith(BROKEN) or (self._cut_character and text.isspace())):
                return
            self._cut_character += span.pieces


def _parsed(calls: Sequence[Call]) -> list[tuple[str, str]]:
    try:  # written again, since in Python `true` equals 1
        return [(call.name, json.dumps(json.loads(call.arguments or "{}"), sort_keys=True)) for call in calls]
    except (ValueError, RecursionError):
        raise Mismatch from None
