"""Turns generated tokens into text, ends it at a stop string, and leaves out the tokens past its end (C2, L2)."""

from collections import deque
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from logparity_contract.entries import Chunk, Entry
from logparity_contract.prompt import utf8_decoder
from logparity_contract.vocabulary import Vocabulary


class Transcript:
    """Follows one choice. A token whose text may begin a stop string is held back.

    Where chunks carry the server's own message, the server has ended the text, unless it `knows_no_stops` or
    `may_miss_stops`. `shown` are special tokens that count as text.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        fields: Mapping[str, Any],
        *,
        every_token: bool,
        unfinished: bytes = b"",
        knows_no_stops: bool = False,
        may_miss_stops: bool = False,
        shown: Collection[int] = (),
    ) -> None:
        self.generated = 0
        self.cut_short = False  # whether the choice has ended before the server's reply did
        self.matched: str | int | None = None  # the stop string or token that has ended it
        self.drops_first_space = False
        self._vocabulary = vocabulary
        self._every_token = every_token
        self._knows_no_stops = knows_no_stops
        self._finds_stops = knows_no_stops or may_miss_stops
        self._stops = [stop.encode() for stop in fields.get("stop", ())]
        self._stop_tokens = frozenset(fields.get("stop_token_ids", ()))
        self._min_tokens = fields.get("min_tokens", 0)
        self._keeps_stop = bool(fields.get("include_stop_str_in_output") or fields.get("no_stop_trim"))
        self._shows_special = not fields.get("skip_special_tokens", True)
        self._shown = shown
        self._decoder = utf8_decoder()
        self._decoder.decode(unfinished)
        self._released = 0
        self._pending = bytearray()
        self._held: deque[tuple[int, Entry]] = deque()  # each with the offset of its first byte

    def advance(self, chunk: Chunk) -> Chunk:
        """The part of the choice that is now certain. `chunk` is used up, and nothing may follow a `finish`."""
        if not (self._stops or self._stop_tokens or self._keeps_stop):
            return self._pass_on(chunk)
        for position, entry in enumerate(chunk.entries, 1):
            self.generated += 1
            last = chunk.finish is not None and position == len(chunk.entries)
            if (last and chunk.end_token) or entry.id in self._stop_tokens:
                return self._end_with(entry, chunk, last)
            searched = len(self._pending)
            self._held.append((self._released + searched, entry))
            self._pending += self._bytes_of(entry.id)
            may_stop = self.generated > self._min_tokens and (chunk.message is None or self._finds_stops or last)
            if may_stop and (cut := self._find_stop(searched)) is not None:
                self.cut_short = self._knows_no_stops or not last or chunk.finish == "length"
                return self._release(chunk, cut, "stop" if self.cut_short else chunk.finish, stopped=True)
        if chunk.finish and not chunk.unlisted:
            return self._release(chunk, len(self._pending), chunk.finish)
        certain = len(self._pending) - self._possible_stop_length()
        if chunk.finish:  # the tokens without an entry may have held the rest of a stop string
            return self._release(chunk, certain, chunk.finish, stopped=certain < len(self._pending))
        ends = [*(start - self._released for start, _ in self._held), len(self._pending)]
        return self._release(chunk, max(end for end in ends if end <= certain), None)

    def _pass_on(self, chunk: Chunk) -> Chunk:
        """Without stops nothing is held back, so tokens need not be followed one by one."""
        self.generated += len(chunk.entries)
        written = chunk.entries[:-1] if chunk.finish is not None and chunk.end_token else chunk.entries
        if len(written) < len(chunk.entries) and self._every_token:
            chunk.overrun = len(self._vocabulary.literal(chunk.entries[-1].id))
        chunk.entries = chunk.entries if self._every_token else written
        ids = [entry.id for entry in written]
        is_plain = not (self._shows_special or self._shown or self.drops_first_space)
        data = b"".join(filter(None, self._vocabulary.own_pieces(ids) if is_plain else map(self._bytes_of, ids)))
        chunk.text = self._decoder.decode(data, final=chunk.finish is not None)
        return chunk

    def _end_with(self, end: Entry, chunk: Chunk, last: bool) -> Chunk:
        self.cut_short = not (last and chunk.end_token)
        chunk.end_token, self.matched = True, end.id
        kept = self._bytes_of(end.id) if self._keeps_stop and chunk.message is None else b""
        self._pending += kept
        result = self._release(chunk, len(self._pending), "stop" if self.cut_short else chunk.finish)
        if self._every_token or (kept and not self._vocabulary.is_special(end.id)):
            result.entries.append(end)
            result.overrun = len(self._vocabulary.literal(end.id))
        return result

    def _bytes_of(self, token: int) -> bytes:
        data = text_bytes(token, self._vocabulary, shows_special=self._shows_special or token in self._shown)
        if self.drops_first_space and data:
            self.drops_first_space, data = False, data.removeprefix(b" ")
        return data

    def _find_stop(self, searched: int) -> int | None:
        """Where the text ends, if a stop string ends after the first `searched` pending bytes."""
        starts = ((self._pending.find(stop, max(0, searched - len(stop) + 1)), len(stop)) for stop in self._stops)
        match = min(((start, length) for start, length in starts if start >= 0), default=None)
        if match is None:
            return None
        self.matched = self._pending[match[0] : match[0] + match[1]].decode()
        return match[0] + match[1] if self._keeps_stop else match[0]

    def _possible_stop_length(self) -> int:
        for start in range(len(self._pending)):
            tail = self._pending[start:]
            if any(stop.startswith(tail) for stop in self._stops):
                return len(tail)
        return 0

    def _release(self, chunk: Chunk, length: int, finish: str | None, *, stopped: bool = False) -> Chunk:
        text = self._decoder.decode(bytes(self._pending[:length]), final=finish is not None)
        overrun = self._overrun(self._released + length) if stopped else 0
        del self._pending[:length]
        self._released += length
        keeps_all = self._every_token if stopped else finish is not None or not self._pending
        entries = []
        while self._held and (keeps_all or self._held[0][0] < self._released):
            entries.append(self._held.popleft()[1])
        end_token = chunk.end_token and not stopped
        return replace(chunk, entries=entries, text=text, finish=finish, end_token=end_token, overrun=overrun)

    def _overrun(self, end: int) -> int:
        """With the spellings of special tokens, whether or not the text has them."""
        starts = [start for start, _ in self._held] + [self._released + len(self._pending)]
        past = (self._vocabulary.literal(entry.id) for start, entry in self._held if start >= end)
        return min(start for start in starts if start >= end) - end + sum(map(len, past))


def text_bytes(token: int, vocabulary: Vocabulary, *, shows_special: bool) -> bytes:
    """What a generated token adds to the text."""
    return vocabulary.literal(token) if shows_special else vocabulary.own_bytes(token) or b""
