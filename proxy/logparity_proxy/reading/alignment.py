"""Regroups a choice's chunks, so that each has the text of one field and the entries that spell it (V8).

Text and entries arrive out of step: a character may take several tokens, and text is held back in the middle of a
token if a stop string or a mark may begin there. Entries that spell no text, such as marks, go in a chunk without any.
"""

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import accumulate

from logparity_contract.entries import Chunk, Entry, Json
from logparity_contract.markup import CALL_FIELDS, REASONING_FIELDS, TEXT_FIELDS, WORD, find_in_order, without_marks
from logparity_contract.prompt import utf8_decoder
from logparity_contract.vocabulary import Vocabulary
from logparity_proxy.reading.transcript import text_bytes

_CONTINUING = range(0x80, 0xC0)  # the bytes that can only follow another in UTF-8
_LONGEST_WAIT = 32  # chunks; a text that its entries do not spell by then goes on without them


@dataclass(slots=True)
class _Run:
    """Entries that end where a character does."""

    entries: list[Entry]
    text: str


@dataclass(slots=True)
class _Part:
    """A text under the names that its message gives it, or else the rest of a message."""

    names: tuple[str, ...]
    text: str = ""
    rest: Json | None = None


class Aligner:
    """Follows one choice. `unfinished` are the bytes of a character inside which the prompt ends.

    `shown` are the special tokens of marks, which a message may hold as text.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        *,
        shows_special: bool = False,
        shown: Collection[int] = (),
        unfinished: bytes = b"",
    ) -> None:
        self._vocabulary = vocabulary
        self._shows_special = shows_special
        self._shown = shown
        self._decoder = utf8_decoder()
        self._decoder.decode(unfinished)
        self._runs: list[_Run] = []
        self._parts: deque[_Part] = deque()
        self._waited = 0

    def advance(self, chunk: Chunk) -> list[Chunk]:
        """The first that it returns has the prompt, and the last the finish."""
        parts = _parts_of(chunk)
        if self._is_in_step(chunk, parts):
            return [chunk]
        self._add_entries(chunk)
        for part in parts:
            if part.names and self._parts and self._parts[-1].names == part.names:
                self._parts[-1].text += part.text
            else:
                self._parts.append(part)

        ready = self._release(is_last=chunk.finish is not None)
        if chunk.finish and self._runs:
            ready.append(Chunk(self._take(len(self._runs)), message={}))
        if not ready and (chunk.finish or chunk.prompt_ids or chunk.choice_fields or chunk.reply_fields):
            ready = [Chunk(message={})]
        if not ready:
            return []
        for piece in ready if chunk.message is None else ():
            piece.message = None
        ready[-1] = replace(
            chunk,
            entries=ready[-1].entries,
            text=ready[-1].text,
            message=ready[-1].message,
            prompt_ids=None,
            prompt_entries=None,
        )
        ready[0].prompt_ids, ready[0].prompt_entries = chunk.prompt_ids, chunk.prompt_entries
        return ready

    @property
    def _is_inside_character(self) -> bool:
        return bool(self._decoder.getstate()[0])

    def _bytes_of(self, entry: Entry) -> bytes:
        return text_bytes(entry.id, self._vocabulary, shows_special=self._shows_special or entry.id in self._shown)

    def _is_in_step(self, chunk: Chunk, parts: list[_Part]) -> bool:
        """As most chunks are."""
        if self._runs or self._parts or len(parts) != 1 or not parts[0].names or self._is_inside_character:
            return False
        pieces = list(map(self._bytes_of, chunk.entries))
        return all(pieces) and b"".join(pieces) == parts[0].text.encode()

    def _add_entries(self, chunk: Chunk) -> None:
        for entry in chunk.entries:
            data = self._bytes_of(entry)
            if self._runs and data and data[0] not in _CONTINUING:  # a character that was begun stays broken
                self._runs[-1].text += self._decoder.decode(b"", final=True)
            if not (self._runs and self._is_inside_character):
                self._runs.append(_Run([], ""))
            self._runs[-1].entries.append(entry)
            self._runs[-1].text += self._decoder.decode(data)
        if chunk.finish and self._runs:
            self._runs[-1].text += self._decoder.decode(b"", final=True)

    def _release(self, *, is_last: bool) -> list[Chunk]:
        ready = []
        while self._parts:
            part = self._parts[0]
            if part.rest is not None:
                is_call = any(name in part.rest for name in CALL_FIELDS)
                ready.append(Chunk(self._take(len(self._runs)) if is_call else [], message=part.rest))
            else:
                is_whole = is_last or len(self._parts) > 1 or self._waited >= _LONGEST_WAIT
                ready += self._release_text(part, is_whole=is_whole)
                if part.text:
                    break
            self._parts.popleft()
        self._waited = self._waited + 1 if self._parts and not ready else 0
        return ready

    def _release_text(self, part: _Part, *, is_whole: bool) -> list[Chunk]:
        """Leaves in the part what must wait for the rest of its last token."""
        spelled = "".join(run.text for run in self._runs)
        blanked = without_marks(spelled, unless_in=part.text)
        span = _find(part.text, blanked, loosely=is_whole)
        if span is None and is_whole and self._runs:  # a stop string may have cut the last mark, which is then text
            last_start = len(spelled) - len(self._runs[-1].text)
            span = _find(part.text, blanked[:last_start] + spelled[last_start:], loosely=True)
        if span is None:
            return [_text_chunk([], part, len(part.text))] if is_whole else []
        ends = list(accumulate(len(run.text) for run in self._runs))
        first, last = bisect_right(ends, span[0]), bisect_left(ends, span[1])
        length = len(part.text)
        is_open = last == len(ends) - 1 and self._is_inside_character
        if not is_whole and (ends[last] > span[1] or is_open):
            last -= 1
            if last < first or not (length := ends[last] - span[0]):
                return []
            last = bisect_left(ends, ends[last])
        unspoken = [Chunk(self._take(first), message={})] if first else []
        return [*unspoken, _text_chunk(self._take(last + 1 - first), part, length)]

    def _take(self, count: int) -> list[Entry]:
        taken, self._runs = self._runs[:count], self._runs[count:]
        return [entry for run in taken for entry in run.entries]


def _parts_of(chunk: Chunk) -> list[_Part]:
    message = chunk.message
    if message is None:
        return [_Part(("content",), chunk.text)] if chunk.text else []
    texts = {name: text for name in TEXT_FIELDS if (text := message.get(name)) and isinstance(text, str)}
    thoughts = tuple(name for name in REASONING_FIELDS if name in texts)  # some servers repeat it in both
    parts = [_Part(thoughts, texts[thoughts[0]])] if thoughts else []
    if "content" in texts:
        parts.append(_Part(("content",), texts["content"]))
    if rest := {name: value for name, value in message.items() if value and name != "role" and name not in texts}:
        parts.append(_Part((), rest=rest))
    return parts


def _find(text: str, spelled: str, *, loosely: bool) -> tuple[int, int] | None:
    """Loosely, a parser may have changed the white space, or taken something out of the middle."""
    if (start := spelled.find(text)) >= 0:
        return start, start + len(text)
    words = WORD.findall(text)
    return find_in_order(words, spelled) if loosely and words else None


def _text_chunk(entries: list[Entry], part: _Part, length: int) -> Chunk:
    text, part.text = part.text[:length], part.text[length:]
    return Chunk(entries, text=text, message=dict.fromkeys(part.names, text))
