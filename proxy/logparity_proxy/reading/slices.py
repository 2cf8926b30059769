"""Regroups a choice's chunks, so that each has one part of the message and the entries that spell it (V8, R2).

Entries that spell no text, such as delimiters, go in a chunk without any. From a mismatch on, the message and the
entries pass as they come (C7).
"""

from collections.abc import Sequence
from dataclasses import replace

from logparity_contract.entries import Chunk, Entry, Json, Kind
from logparity_contract.formats import REASONING_FIELDS
from logparity_contract.vocabulary import Vocabulary
from logparity_proxy.reading.comparison import Comparison, Field, Mismatch
from logparity_proxy.reading.spans import Piece, Reader, spell_exactly


class Slicer:
    """Follows one choice, whose chunks have every token. Those without a message have their text in its place."""

    def __init__(self, reader: Reader, *, every_token: bool) -> None:
        self.is_aligned = True
        self._is_idle = True  # whether all so far is aligned, and has gone out
        self._reader = reader
        self._every_token = every_token
        self._comparison = Comparison()
        self._names: dict[Kind, Sequence[str]] = {Kind.REASONING: REASONING_FIELDS[:1], Kind.CONTENT: ["content"]}
        self._slices: list[Chunk] = []
        self._divided: list[tuple[Kind, str]] = []  # the first parts of a token
        self._others: list[Json] = []  # the rest of the message, such as calls, which waits for the text before it

    @property
    def is_plain(self) -> bool:
        return self._reader.is_plain

    def advance(self, chunk: Chunk) -> list[Chunk]:
        """The first has the prompt, and the last the finish."""
        texts, other = self._parts_of(chunk)
        if len(texts) == 1 and not other:
            ((kind, text),) = texts.items()
            if self._is_a_slice(chunk, kind, text):
                return [chunk]
        spans, past = self._reader.read(chunk)
        if chunk.is_stopped and (calls := other.pop("tool_calls", None)):  # some may lie past the stop
            spelled = range(sum(len(call.parsed) for call in self._reader.calls))
            other |= (
                {"tool_calls": kept}
                if (kept := [c for at, c in enumerate(calls) if c.get("index", at) in spelled])
                else {}
            )
        self._comparison.add(texts, other.get("tool_calls", ()), spans)
        try:
            if self.is_aligned:
                self._align(chunk, past)
        except Mismatch:
            self.is_aligned = False
        if not self.is_aligned:
            self._pass_on(chunk, past)
        self._others += [other] if other else []
        while self._others and (chunk.finish or not any(self._comparison.fields.values())):
            if not (self._slices and self._slices[-1].kind is Kind.CALL and not self._slices[-1].message):
                self._slices.append(Chunk(kind=Kind.CALL))
            self._slices[-1].message = self._others.pop(0)
        self._is_idle = self.is_aligned and self._comparison.is_idle and not (self._divided or self._others)
        return self._take_slices(chunk)

    def _parts_of(self, chunk: Chunk) -> tuple[dict[Kind, str], Json]:
        message = {"content": chunk.text} if chunk.message is None else chunk.message
        other, texts = {name: value for name, value in message.items() if value and name != "role"}, {}
        if len(other) == 1 and isinstance(other.get("content"), str):
            return {Kind.CONTENT: other["content"]}, {}
        if names := [name for name in REASONING_FIELDS if isinstance(other.get(name), str)]:  # some servers fill both
            self._names[Kind.REASONING], (texts[Kind.REASONING], *_) = names, map(other.pop, names)
        if isinstance(other.get("content"), str):
            texts[Kind.CONTENT] = other.pop("content")
        return texts, other

    def _is_a_slice(self, chunk: Chunk, kind: Kind, text: str) -> bool:
        """As most chunks are."""
        entries = _listed(chunk, every_token=self._every_token)
        if chunk.is_stopped or not (self._is_idle and self._reader.passes(entries, kind, text)):
            return False
        self._comparison.has_letters = True
        self._comparison.may_be_unparsed &= kind is Kind.CONTENT
        chunk.entries, chunk.kind = entries, kind
        return True

    def _align(self, chunk: Chunk, past: list[Piece]) -> None:
        fields = self._comparison.fields
        for piece, kind, text in self._comparison.place(is_complete=bool(chunk.finish) or chunk.message is None):
            self._add(kind, text, piece.entries)
        if chunk.is_stopped:
            fields |= dict.fromkeys(fields, Field())
        while past:  # a parser that reads ids leaves a stop string in
            piece = past.pop(0)
            kind = next((kind for kind, field in fields.items() if field and field.take(piece.text)), Kind.DELIMITER)
            text, is_end = piece.text if kind in fields else "", chunk.end_token and not past
            entries = piece.entries or []
            if self._divided and not (text or is_end):  # of a character's tokens, only the first has bytes of the text
                self._add(kind, "", entries[:1])
                entries = entries[1:]
            is_listed = (text and not piece.is_special) or not (is_end or (self.is_plain and not self._divided))
            self._add(kind, text, entries if is_listed or self._every_token else [])
        if chunk.finish:
            self._comparison.check_rest(is_cut=chunk.is_cut)

    def _add(self, kind: Kind, text: str, entries: list[Entry] | None) -> None:
        """A divided token's entry goes with its first part that the message has."""
        self._divided.append((kind, text))
        if entries is None:
            return
        parts, self._divided = self._divided, []
        for kind, text in [part for part in parts if part[1] or part[0] is Kind.CALL] or parts[:1]:
            if not self._slices or (self._slices[-1].kind, bool(self._slices[-1].text)) != (kind, bool(text)):
                self._slices.append(Chunk(kind=kind))
            self._slices[-1].text += text
            self._slices[-1].entries += entries
            entries = []

    def _pass_on(self, chunk: Chunk, past: list[Piece]) -> None:
        """Where the server went on past the end, its text cannot be cut, so that of the tokens stands for it."""
        comparison = self._comparison
        pieces = [piece for span in comparison.waiting for piece in span.pieces]
        texts = {kind: field.rest for kind, field in comparison.fields.items()}
        if chunk.is_stopped:
            texts = {Kind.CONTENT: "".join(piece.text for piece in pieces if not piece.is_special)}
        pieces += past[:-1] if chunk.end_token and not self._every_token else past
        self._divided += texts.items()
        self._add(Kind.CONTENT, "", [])
        self._slices[-1].kind = self._slices[-1].kind if self._slices[-1].text else None
        self._slices[-1].entries += [entry for piece in pieces for entry in piece.entries or ()]
        comparison.waiting.clear()
        comparison.fields |= dict.fromkeys(texts.keys() | comparison.fields.keys(), Field())

    def _take_slices(self, chunk: Chunk) -> list[Chunk]:
        slices, self._slices = [part for part in self._slices if part.entries or part.text or part.message], []
        if not (slices or chunk.finish or chunk.prompt_ids or chunk.choice_fields or chunk.reply_fields):
            return []
        *slices, last = slices or [Chunk()]
        slices.append(replace(chunk, entries=last.entries, text=last.text, message=last.message, kind=last.kind))
        for part in slices:
            part.prompt_ids = part.prompt_entries = None
            if chunk.message is not None:
                part.message = (
                    dict.fromkeys(self._names[part.kind], part.text) if part.kind and part.text else part.message or {}
                )
        slices[0].prompt_ids, slices[0].prompt_entries = chunk.prompt_ids, chunk.prompt_entries
        return slices


def _listed(chunk: Chunk, *, every_token: bool) -> list[Entry]:
    return chunk.entries[:-1] if chunk.end_token and not every_token else chunk.entries


def as_written(reply: Chunk, vocabulary: Vocabulary, *, every_token: bool) -> Chunk | None:
    """A whole reply whose message is only the text of its tokens is aligned in any format, and needs no reader."""
    said = {name: value for name, value in (reply.message or {}).items() if value and name != "role"}
    text = said.pop("content", None)
    if said or not isinstance(text, str) or reply.is_stopped:
        return None
    if not spell_exactly(_listed(reply, every_token=False), text, vocabulary):
        return None
    reply.entries = _listed(reply, every_token=every_token)
    return reply


def joined(chunk: Chunk, slices: Sequence[Chunk]) -> Chunk:
    """A whole reply's chunk again. Its message keeps the server's shape, with nulls and the order of fields."""
    said: Json = {}
    for name, value in (pair for part in slices for pair in (part.message or {}).items()):
        said[name] = said[name] + value if name in said else value
    emptied = {
        name: type(value)() if value and name != "role" else value for name, value in (chunk.message or {}).items()
    }
    return replace(chunk, entries=[entry for part in slices for entry in part.entries], message=emptied | said)
