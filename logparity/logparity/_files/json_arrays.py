"""Reads the items of a JSON array one at a time, so that a large file is never held whole."""

import json
import re
from collections.abc import Iterator

from logparity._errors import CommandError
from logparity._files.reading import has_too_many_values

_SPACE = re.compile(r"[\s\ufeff\x1a]*")
_DECODER = json.JSONDecoder()


class _Text:
    """The part of a file that has been read, and not yet taken."""

    def __init__(self, pieces: Iterator[str], name: str, longest: int) -> None:
        self._pieces, self._name, self._longest = pieces, name, longest
        self._text, self._at, self._lines_before = "", 0, 0

    def next_character(self) -> str:
        """After any white space. Empty at the end."""
        while (at := self._after_space(self._at)) == len(self._text):
            self._at = at
            if not self._read_more():
                return ""
        self._at = at
        return self._text[at]

    def take(self, character: str) -> bool:
        is_there = self.next_character() == character
        self._at += is_there
        return is_there

    def take_value(self) -> str:
        self.next_character()
        while True:
            try:
                _, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                if not self._read_more():
                    raise self.fault(error.msg, error.pos) from None
            except (ValueError, RecursionError):
                raise self.fault("a number is too long, or the item is nested too deeply") from None
            else:
                # A number may go on in the next piece.
                if self._text[end : end + 1] not in ("", ".", "e", "E") or not self._read_more():
                    value, self._at = self._text[self._at : end], end
                    return value

    def fault(self, problem: str, at: int | None = None) -> CommandError:
        line = self._lines_before + self._text.count("\n", 0, self._at if at is None else at) + 1
        return CommandError(
            f"{self._name} is neither JSONL, with one object on each line, nor JSON: {problem}, in line {line}."
        )

    def _after_space(self, at: int) -> int:
        space = _SPACE.match(self._text, at)
        return space.end() if space else at

    def _read_more(self) -> bool:
        """As much again, so that a long item is parsed only a few times."""
        held = len(self._text) - self._at
        more, size = [], 0
        for piece in self._pieces:
            more.append(piece)
            if (size := size + len(piece)) > max(held, 2**16):
                break
        if not more:
            return False
        if held > self._longest:
            raise self.fault(f"an item does not end within {self._longest:,} characters, which is the limit")
        self._lines_before += self._text.count("\n", 0, self._at)
        self._text, self._at = "".join([self._text[self._at :], *more]), 0
        if has_too_many_values(self._text):
            raise self.fault("an item has more values than the limit")
        return True


def items_of(pieces: Iterator[str], name: str, longest: int) -> Iterator[str]:
    """The text of each. A document that is no array is one item."""
    text = _Text(pieces, name, longest)
    if not text.take("["):
        yield text.take_value()
    elif not text.take("]"):
        yield text.take_value()
        while text.take(","):
            yield text.take_value()
        if not text.take("]"):
            raise text.fault("a comma or the array's end is missing")
    if text.next_character():
        raise text.fault("more follows its end")
