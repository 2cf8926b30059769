"""Regroups a choice's chunks, so that each has one part of the message and the entries that spell it (V8, R2).

Entries that spell no text, such as delimiters, go in a chunk without any. From a mismatch on, the message and the
entries pass as they come, and the reply is flagged (C7).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from logparity_contract.entries import Chunk, Entry, Json, Kind
from logparity_contract.errors import UpstreamFault
from logparity_contract.formats import REASONING_FIELDS
from logparity_contract.vocabulary import Vocabulary
from logparity_proxy.reading.comparison import BROKEN, Comparison, Mismatch, Placed
from logparity_proxy.reading.spans import Piece, Reader, Speller

_TEXT_FIELDS = (*REASONING_FIELDS, "content")


@dataclass(frozen=True, slots=True, kw_only=True)
class Slicing:
    """What a request says of its entries."""

    every_token: bool
    stops: Sequence[str] = ()
    may_be_parsed: bool = False  # whether it has tools or a grammar
    on_mismatch: Callable[[], None]


class Slicer:
    """Follows one choice, whose chunks have every token. Those without a message have their text in its place."""

    def __init__(self, vocabulary: Vocabulary, speller: Speller, reader: Reader, slicing: Slicing) -> None:
        self._vocabulary = vocabulary
        self._speller = speller
        self._reader = reader
        self._slicing = slicing
        self._comparison = Comparison()
        self._is_aligned = True
        self._names: dict[Kind, Sequence[str]] = {Kind.REASONING: REASONING_FIELDS[:1], Kind.CONTENT: ["content"]}
        self._divided: list[Placed] = []  # the first parts of a token
        self._others: list[Json] = []  # the rest of the message, such as calls, which waits for the text before it
        self._is_plain = reader.kind is Kind.CONTENT  # whether the reply has been nothing but content
        self._is_telling = not slicing.may_be_parsed  # and nothing that servers spell in ways of their own
        self._unmatched = ["", ""]  # of the tokens and of the message

    def whole(self, chunk: Chunk, *, is_stopped: bool) -> Chunk:
        """For a choice that comes as one chunk, and leaves as one."""
        given, slices = chunk.message or {}, self.advance(chunk, is_stopped=is_stopped)
        message = {name: value for name, value in given.items() if name != "tool_calls" or not value}
        message |= {name: "" for name in _TEXT_FIELDS if given.get(name) and isinstance(given[name], str)}
        for name, value in (pair for part in slices for pair in (part.message or {}).items()):
            is_text = name in _TEXT_FIELDS and isinstance(value, str)
            message[name] = (message.get(name) or "") + value if is_text else value
        return replace(chunk, entries=[entry for part in slices for entry in part.entries], message=message, kind=None)

    def advance(self, chunk: Chunk, *, is_stopped: bool) -> list[Chunk]:
        """The first has the prompt, and the last the finish. `is_stopped` says that the server went on past the end."""
        texts, other = self._parts_of(chunk)
        if len(texts) == 1 and not other and self._passes(chunk, *next(iter(texts.items()))):
            return [chunk]
        for kind, text in texts.items():
            self._comparison.fields[kind].add(text)
        written, past = self._speller.spell(chunk)
        is_cut = not chunk.end_token or is_stopped
        spans = self._reader.feed(written, is_last=chunk.finish is not None, is_cut=is_cut)
        self._is_plain &= Kind.REASONING not in texts and all(s.kind is Kind.CONTENT or s.cut_in for s in spans)
        self._comparison.add_spans(spans)
        self._is_telling &= not any(piece.is_special or BROKEN in piece.text for piece in written)

        slices: list[Chunk] = []
        if self._is_aligned:
            try:
                self._align(chunk, other, past, slices, is_stopped=is_stopped)
            except Mismatch:
                self._is_aligned = False
                self._slicing.on_mismatch()
        if not self._is_aligned:
            self._pass_on(chunk, past, slices, is_stopped=is_stopped)
        if other:
            self._others.append(other)
        if chunk.finish or not any(self._comparison.fields.values()):
            self._add_others(slices)
        return _framed(slices, chunk)

    def _parts_of(self, chunk: Chunk) -> tuple[dict[Kind, str], Json]:
        if (message := chunk.message) is None:
            return {Kind.CONTENT: chunk.text} if chunk.text else {}, {}
        given = {name: value for name, value in message.items() if value and name != "role"}
        texts = {}
        if names := tuple(name for name in REASONING_FIELDS if isinstance(given.get(name), str)):
            self._names[Kind.REASONING], texts[Kind.REASONING] = names, given[names[0]]  # some servers repeat it
        if isinstance(given.get("content"), str):
            names, texts[Kind.CONTENT] = (*names, "content"), given["content"]
        return texts, {name: value for name, value in given.items() if name not in names}

    def _passes(self, chunk: Chunk, kind: Kind, text: str) -> bool:
        """Whether the chunk is already a slice, as most are."""
        if not self._is_aligned or self._divided or self._others or self._speller.is_inside_character:
            return False
        entries = chunk.entries[:-1] if chunk.end_token and not self._slicing.every_token else chunk.entries
        pieces = [self._vocabulary.own_bytes(entry.id) or b"" for entry in entries]
        if not (kind is self._reader.kind and all(pieces) and b"".join(pieces) == text.encode()):
            return False
        if (
            (chunk.finish and self._comparison.has_calls)
            or not self._comparison.is_idle
            or not self._reader.passes(text)
        ):
            return False
        self._comparison.skip(kind)
        chunk.entries, chunk.kind = entries, kind
        return True

    def _align(self, chunk: Chunk, other: Json, past: list[Piece], slices: list[Chunk], *, is_stopped: bool) -> None:
        comparison, is_last = self._comparison, chunk.finish is not None
        if is_stopped:
            self._drop_later_calls(other)
        comparison.add_calls(other.get("tool_calls") or ())
        for placed in comparison.place(is_complete=is_last or chunk.message is None, is_last=is_last):
            self._add(placed, slices)
        if not is_last:
            return
        while past:
            piece = past.pop(0)
            placed = Placed(piece, Kind.DELIMITER) if is_stopped else comparison.place_past_end(piece)
            is_end = chunk.end_token and not past
            is_listed = (placed.text and not piece.is_special) or self._divided or not (is_end or self._is_plain)
            piece.entries = piece.entries if is_listed or self._slicing.every_token else []
            self._add(placed, slices)
        for field in comparison.fields.values() if is_stopped else ():
            field.take(field.rest)
        if any(comparison.fields.values()):
            raise Mismatch
        comparison.check_calls(is_cut=is_stopped or not chunk.end_token)

    def _drop_later_calls(self, other: Json) -> None:
        calls = enumerate(other.pop("tool_calls", ()))
        count = self._comparison.call_count + sum(len(call.parsed) for call in self._comparison.waiting_calls)
        if kept := [call for place, call in calls if call.get("index", place) in range(count)]:
            other["tool_calls"] = kept

    def _add(self, placed: Placed, slices: list[Chunk]) -> None:
        """A divided token's entry goes with its first part that the message has."""
        self._divided.append(placed)
        if (entries := placed.piece.entries) is None:
            return
        parts, self._divided = self._divided, []
        shown = [part for part in parts if part.text or part.kind is Kind.CALL] or parts[:1]
        for part in shown:
            if not slices or (slices[-1].kind, bool(slices[-1].text)) != (part.kind, bool(part.text)):
                slices.append(Chunk(message={}, kind=part.kind))
            self._extend(slices[-1], part.text, entries)
            entries = []

    def _extend(self, part: Chunk, text: str, entries: list[Entry]) -> None:
        part.entries += entries
        if text and part.kind is not None:
            part.text += text
            part.message = dict.fromkeys(self._names[part.kind], part.text)

    def _pass_on(self, chunk: Chunk, past: list[Piece], slices: list[Chunk], *, is_stopped: bool) -> None:
        comparison = self._comparison
        texts = {kind: field.rest for kind, field in comparison.fields.items()}
        for kind, field in comparison.fields.items():
            field.take(texts[kind])
            texts[kind] = "".join(part.text for part in self._divided if part.kind is kind) + texts[kind]
        pieces = [piece for span in comparison.waiting for piece in span.pieces]
        comparison.waiting.clear()
        self._divided.clear()
        self._check_source(pieces + past, texts[Kind.CONTENT], is_last=chunk.finish is not None)
        if is_stopped:
            texts = _up_to_a_stop(
                texts, [*self._slicing.stops, *(piece.text for piece in past[-1:] if chunk.end_token)]
            )
        pieces += past[:-1] if chunk.end_token and not self._slicing.every_token else past
        parts = [Chunk(message={}, kind=kind) for kind, text in texts.items() if text] or [Chunk(message={})]
        for part in parts:
            self._extend(part, texts[part.kind] if part.kind else "", [])
        parts[-1].entries = [entry for piece in pieces for entry in piece.entries or ()]
        slices += parts

    def _check_source(self, pieces: list[Piece], content: str, *, is_last: bool) -> None:
        """A parser only takes text out. Where a plain reply has more, its ids may be of another vocabulary."""
        self._unmatched[0] += "".join(piece.text for piece in pieces)
        self._unmatched[1] += "".join(content.split())
        letters = iter(self._unmatched[0])
        if is_last and self._is_plain and self._is_telling and not all(one in letters for one in self._unmatched[1]):
            raise UpstreamFault("The upstream's message is not what its tokens spell (clause C2).")

    def _add_others(self, slices: list[Chunk]) -> None:
        for other in self._others:
            if not (slices and slices[-1].kind is Kind.CALL and not slices[-1].message):
                slices.append(Chunk(kind=Kind.CALL))
            slices[-1].message = other
        self._others.clear()


def _up_to_a_stop(texts: dict[Kind, str], stops: Sequence[str]) -> dict[Kind, str]:
    kept = {}
    for kind, text in texts.items():
        kept[kind] = min((text.partition(stop)[0] for stop in stops if stop), key=len, default=text)
        if kept[kind] != text:
            break
    return kept


def _framed(slices: list[Chunk], chunk: Chunk) -> list[Chunk]:
    """Gives them the chunk's other fields."""
    slices = [part for part in slices if part.entries or part.message]
    if not slices and (chunk.finish or chunk.prompt_ids or chunk.choice_fields or chunk.reply_fields):
        slices = [Chunk(message={})]
    if not slices:
        return []
    for part in slices if chunk.message is None else ():
        part.message = None
    last = slices[-1]
    slices[-1] = replace(
        chunk,
        entries=last.entries,
        text=last.text,
        message=last.message,
        kind=last.kind,
        prompt_ids=None,
        prompt_entries=None,
    )
    slices[0].prompt_ids, slices[0].prompt_entries = chunk.prompt_ids, chunk.prompt_entries
    return slices
