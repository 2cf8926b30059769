"""Tokens and their values, read from either of OpenAI's two shapes as leniently as a client would."""

import math
import re
from dataclasses import dataclass
from typing import Any

from logparity_conformance.verdicts import quoted
from logparity_conformance.wire import Json

REPLACEMENT = "\ufffd"
_ESCAPE = re.compile(rb"\\x([0-9a-fA-F]{2})")


@dataclass(frozen=True, slots=True)
class Token:
    text: str
    logprob: float  # NaN where the server sent null
    data: bytes | None = None

    @property
    def key(self) -> bytes:
        """The token's bytes, as well as the reply lets them be known."""
        if self.data:
            return self.data
        spelled = self.text.encode(errors="replace")
        if spelled.startswith(b"bytes:") and _ESCAPE.search(spelled):
            return unescape(self.text.removeprefix("bytes:"))
        return spelled

    @property
    def blurred(self) -> bool:
        """Whether many tokens could be written like this one."""
        return not self.key or REPLACEMENT.encode() in self.key

    @property
    def plain(self) -> bool:
        return bool(self.key) and self.key.isascii()

    @property
    def fragment(self) -> bool:
        return self.key.decode(errors="ignore").encode() != self.key

    def __str__(self) -> str:
        # Pieces of characters are often all spelled alike, and a report has to tell them apart.
        return f"{quoted(self.key if self.fragment else self.text, 40)} {self.logprob:.5g}"


@dataclass(frozen=True, slots=True)
class Entry:
    picked: Token
    top: tuple[Token, ...] = ()
    id: int | None = None
    offset: int | None = None

    @property
    def ranked(self) -> list[Token]:
        return sorted(self.top, key=lambda token: -token.logprob)

    @property
    def tokens(self) -> tuple[Token, ...]:
        return (self.picked, *self.top)

    def listed(self, token: Token) -> Token | None:
        """The most likely alternative that is written like `token`."""
        return next((other for other in self.ranked if other.key == token.key), None)

    def __str__(self) -> str:
        return f"[{', '.join(map(str, self.top[:6]))}{', …' if len(self.top) > 6 else ''}]"


def unescape(text: str) -> bytes:
    return _ESCAPE.sub(lambda match: bytes([int(match[1], 16)]), text.encode(errors="replace"))


def spelled(entries: list[Entry]) -> str:
    return b"".join(entry.picked.key for entry in entries).decode(errors="replace")


def names(entries: list[Entry]) -> str:
    return f"{len(entries)} entries {quoted([entry.picked.text for entry in entries], 240)}"


def read_entries(logprobs: Json) -> list[Entry]:
    """Raises TypeError, ValueError or their like on what cannot be read."""
    if "tokens" not in logprobs:
        return [_chat_entry(item) for item in logprobs.get("content") or ()]
    count = len(logprobs["tokens"])
    columns = [_padded(logprobs.get(name), count) for name in ("token_logprobs", "top_logprobs", "text_offset")]
    return [
        Entry(_token(text, value), tuple(_token(*pair) for pair in (top or {}).items()), offset=_whole(offset))
        for text, value, top, offset in zip(logprobs["tokens"], *columns, strict=True)
    ]


def _chat_entry(item: Json) -> Entry:
    picked, *top = (
        _token(each["token"], each["logprob"], each.get("bytes")) for each in (item, *(item.get("top_logprobs") or ()))
    )
    return Entry(picked, tuple(top), id=_whole(item.get("id")))


def _token(text: object, value: object, data: object = None) -> Token:
    if not isinstance(text, str):
        raise TypeError(f"the token {quoted(text)} is not a string")
    if isinstance(value, bool) or not isinstance(value, int | float | None):
        raise TypeError(f"the logprob {quoted(value)} is not a number")
    if not isinstance(data, list | None):
        raise TypeError(f"the bytes {quoted(data)} are not a list")
    return Token(text, math.nan if value is None else float(value), None if data is None else bytes(data))


def _padded(column: list[Any] | None, count: int) -> list[Any]:
    return [*(column or ()), *[None] * count][:count]


def _whole(value: object) -> int | None:
    return value if type(value) is int else None
