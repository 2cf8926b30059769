"""Holds the message that a server's own parser wrote against the text that the entries spell (C2, C3).

Each part of the message must be found in that text, in order. What is left over at the end was cut short, such as
half a tool call or half a character, and is added to the message. So are words that a parser drops before a thought,
and a call that it gives up on. From such a call or a broken character on, a field is spelled as the entries spell it.
"""

import re
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from logparity_contract.entries import Chunk, Json
from logparity_contract.errors import UpstreamFault
from logparity_contract.influences import GRAMMAR_FIELDS, TOOL_FIELDS
from logparity_contract.markup import (
    BROKEN,
    CALL_FIELDS,
    MARK,
    REASONING_FIELDS,
    REASONING_MARKS,
    TEXT_FIELDS,
    WORD,
    begun_length,
    find_in_order,
    without_marks,
)
from logparity_contract.vocabulary import Vocabulary

_Parts = defaultdict[str, str]  # the message's text by field

_OPENING_MARK = re.compile("|".join(re.escape(opening) for opening, _ in REASONING_MARKS))
_CLOSING_MARKS = tuple(closing for _, closing in REASONING_MARKS)
_TAG = re.compile(r"<[^<>]*>|\[[^\[\]]*\]")
_PADDING_NAME = re.compile(r"\[PAD\d+\]")
_PART_OF_A_CALL = re.compile(r"[<>\[{]")


class Accountant:
    """Follows one choice. A delta waits until the entries have caught up with it."""

    def __init__(self, vocabulary: Vocabulary, fields: Mapping[str, Any]) -> None:
        self._vocabulary = vocabulary
        self._stops: Collection[str] = fields.get("stop", ())
        self._defers_stops = bool(fields.get("min_tokens"))  # so that the text may hold one
        self._has_tools = not TOOL_FIELDS.isdisjoint(fields)
        # Whether a parser may have taken words out of the text.
        self._is_parsed = self._has_tools or not GRAMMAR_FIELDS.isdisjoint(fields)
        self._has_calls = False
        self._has_calls_by_now = False  # with those of the chunk at hand
        self._has_padding = False
        self._respelled_field: str | None = None
        self._specials: set[str] = set()
        self._unplaced = ""
        self._waiting: deque[tuple[str, str]] = deque()  # each a field's name and a part of its text
        self._field = "content"

    def advance(self, chunk: Chunk, *, is_cut: bool) -> None:
        """Changes the chunk's message. `is_cut` says that the choice has ended where the server went on."""
        given = chunk.message or {}
        self._note(chunk, given)
        if is_cut:
            given = {name: value for name, value in given.items() if name not in CALL_FIELDS}
        self._has_calls_by_now = self._has_calls or any(map(given.get, CALL_FIELDS))
        placed = self._place_waiting(is_last=chunk.finish is not None)
        self._has_calls = self._has_calls_by_now
        if chunk.finish and self._waiting and not is_cut:
            self._place_out_of_order(chunk.text, placed)
        elif chunk.finish:
            self._close(placed, is_cut=is_cut)
        emptied = {name: "" for name in TEXT_FIELDS if isinstance(given.get(name), str)}
        chunk.message = {**given, **emptied, **placed}
        if chunk.finish and all(map(given.get, REASONING_FIELDS)):
            chunk.message[REASONING_FIELDS[1]] = chunk.message[REASONING_FIELDS[0]]

    def _note(self, chunk: Chunk, given: Json) -> None:
        self._unplaced += chunk.text
        ids = [entry.id for entry in chunk.entries]
        for token in self._vocabulary.special_among(ids):
            self._specials.add(self._vocabulary.spell(token))
        if self._vocabulary.any_padding(ids):
            self._has_padding = True
        thought = next(filter(given.get, REASONING_FIELDS), None)  # some servers repeat it in both
        self._is_parsed = self._is_parsed or thought is not None or bool(self._specials) or self._has_padding
        for name in (thought, "content"):
            if name is not None and given.get(name) and isinstance(given[name], str):
                self._waiting.append((name, self._take_open_end(name) + given[name]))

    def _take_open_end(self, field: str) -> str:
        """The part before, if only what follows can show where it ends."""
        name, text = self._waiting[-1] if self._waiting else (None, "")
        # A server that holds text back for a stop string may cut the spelling of a special token in two.
        is_open = _ends_broken(text) or any(begun_length(text, special) for special in self._specials)
        return self._waiting.pop()[1] if name == field and is_open else ""

    def _place_waiting(self, *, is_last: bool) -> _Parts:
        placed: _Parts = defaultdict(str)
        while self._waiting:
            field, given = self._waiting[0]
            may_grow = not is_last and len(self._waiting) == 1 and _ends_broken(given)
            is_ahead = not is_last and given != self._unplaced and given.startswith(self._unplaced)
            text = None if may_grow or is_ahead else self._place(field, given)
            if text is None and is_last:
                text = self._place_odd(field, given)
            if text is None:
                break
            self._field, _ = self._waiting.popleft()
            placed[field] += text
        return placed

    def _place_odd(self, field: str, given: str) -> str | None:
        if (before := self._before_cut_special(given)) is not None and (text := self._place(field, before)) is not None:
            return text
        # A parser may take a stray mark out of the middle of a word.
        marked, self._unplaced = self._unplaced, MARK.sub("", self._unplaced)
        if self._unplaced.lstrip().startswith(given.strip()):
            return self._place(field, given)
        self._unplaced = marked
        return None

    def _before_cut_special(self, text: str) -> str | None:
        """A server that writes special tokens out may find a stop string in one's spelling, even the end token's."""
        spellings = map(self._vocabulary.spell, self._vocabulary.special)
        begun = {spelled.partition(stop)[0] for spelled in spellings for stop in self._stops if stop in spelled}
        longest = max(filter(text.endswith, begun), key=len, default="")
        return text.removesuffix(longest) if longest else None

    def _place(self, field: str, text: str) -> str | None:
        """The text as the entries spell it, or None if they do not hold it yet."""
        unplaced = self._unplaced
        if unplaced.startswith(text) and not text.endswith(BROKEN):  # as most do
            self._unplaced = unplaced[len(text) :]
            return text
        span = self._find(text)
        if span is None:
            return None
        skipped, own, self._unplaced = unplaced[: span[0]], unplaced[span[0] : span[1]], unplaced[span[1] :]
        dropped, between = self._dropped_before_thought(skipped), MARK.split(skipped)[-1]
        skips_call = self._has_tools and _PART_OF_A_CALL.search(between) and WORD.search(_TAG.sub("", between))
        if self._has_calls or (skips_call and self._has_calls_by_now):
            return dropped + text
        if skips_call or BROKEN in text + skipped + own + MARK.split(self._unplaced, maxsplit=1)[0]:
            self._respelled_field = field
        is_respelled = field == self._respelled_field
        if not (self._is_parsed or is_respelled) and WORD.search(_TAG.sub("", skipped)):
            raise _disagreement()
        has_specials = any(special in text and special not in own for special in self._specials)
        return dropped + (between + own if is_respelled or has_specials or self._has_padding else text)

    def _dropped_before_thought(self, skipped: str) -> str:
        """Nothing if those words may be a call, or if the message has them further on."""
        before, *thought = _OPENING_MARK.split(skipped, maxsplit=1)
        before = MARK.sub("", before)
        word = WORD.search(before)
        if not thought or word is None or (self._has_tools and _PART_OF_A_CALL.search(before)):
            return ""
        return "" if any(word[0] in text for name, text in self._waiting if name == "content") else before

    def _find(self, text: str) -> tuple[int, int] | None:
        unplaced = without_marks(self._unplaced, unless_in=text)
        if self._has_padding:  # it has no text, but servers write the first token's for it, or its name in a GGUF
            text = _PADDING_NAME.sub(" ", text.replace(self._vocabulary.spell(0), " "))
        start = -1 if BROKEN in text else unplaced.find(text)
        if start >= 0 and BROKEN not in unplaced[:start] and self._respelled_field is None:
            return start, start + len(text)
        plain = text
        for special in self._specials:  # they have no bytes, though a server may write them out
            plain = plain if special in unplaced else plain.replace(special, " ")
        words = WORD.findall(plain)
        span = _find_across_broken(words, unplaced) or find_in_order(words, unplaced)
        if span is None or not _ends_broken(text):
            return span
        skipped = span[1] if words else len(unplaced) - len(unplaced.lstrip("\0"))
        end = (unplaced + "\0").index("\0", skipped)
        return span[0] if words else end, end

    def _place_out_of_order(self, whole: str, placed: _Parts) -> None:
        """A parser may find a thought in the middle of the content."""
        self._unplaced = whole
        for name, text in self._waiting:
            if not placed or self._find(text) is None:
                raise _disagreement()
            placed[name] += text

    def _kept_with_marks(self, text: str) -> str:
        """The start of a text that was cut short, if the parser took the marks in it for plain text."""
        for start in (0, *(mark.end() for mark in MARK.finditer(self._unplaced))):
            rest = self._unplaced[start:].lstrip()
            if MARK.search(rest) and text.lstrip().startswith(rest):
                return text[: text.index(rest) + len(rest)]
        return ""

    def _close(self, placed: _Parts, *, is_cut: bool) -> None:
        if self._has_calls:
            return
        if self._waiting and (kept := self._kept_with_marks(self._waiting[0][1])):
            placed[self._waiting[0][0]] += kept
            return
        *before, tail = MARK.split(self._unplaced)
        marks = MARK.findall(self._unplaced)
        field = self._waiting[0][0] if self._waiting else self._field
        if marks and marks[-1] in _CLOSING_MARKS:
            field, tail = "content", tail.lstrip()
        elif marks:
            field, tail = REASONING_FIELDS[0] if field == "content" else field, tail.lstrip()
        if dropped := self._dropped_before_thought(self._unplaced):
            placed[field] += dropped
        for stop in () if is_cut or self._defers_stops else self._stops:
            tail = "" if stop.startswith(tail) else tail.partition(stop)[0]
        is_plain = not (self._is_parsed or before)
        is_respelled = BROKEN in tail or field == self._respelled_field
        if is_plain and WORD.search(_TAG.sub("", tail)) and not (is_cut or is_respelled):
            raise _disagreement()
        begun_call = self._has_tools and _PART_OF_A_CALL.search(tail)
        if tail and (is_cut or self._has_padding or begun_call or is_respelled or (is_plain and not tail.strip())):
            placed[field] += tail


def _find_across_broken(words: Iterable[str], text: str) -> tuple[int, int] | None:
    """A server may lose a broken character with its neighbours, and so join two words."""
    span = find_in_order("".join(words), text) if BROKEN in text else None
    return span if span and "\0" not in text[span[0] : span[1]] else None


def _ends_broken(text: str) -> bool:
    """Such an end may stand for whole characters too: one bad byte spoils a run of byte fallbacks."""
    return BROKEN in text[len(text.rstrip(f"{BROKEN} \n")) :]


def _disagreement() -> UpstreamFault:
    return UpstreamFault("The upstream's message is not what its tokens spell (clause C2).")
