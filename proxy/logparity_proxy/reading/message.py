"""Writes a message from spans, with the white space that the backend's own parser would leave."""

import re
from collections import defaultdict

from logparity_contract.entries import Json, Kind
from logparity_contract.formats import ANY_SPACE, MessageStyle, Place, Start
from logparity_proxy.reading.spans import Span

_TAG = re.compile(r"<[^<>]+>")


class MessageText:
    """The reasoning and the content of one choice. White space is held back until what follows it is known."""

    def __init__(self, style: MessageStyle, start: Start, *, shows_special: bool) -> None:
        self._style = style
        self._names = {Kind.REASONING: style.reasoning_field, Kind.CONTENT: "content"}
        self._trimmed = {Kind.REASONING: style.trims_thought, Kind.CONTENT: style.trims_before_calls}
        self._shows_special = shows_special
        self._added: defaultdict[str, str] = defaultdict(str)
        self._kind = Kind.CONTENT
        self._space = ""
        # By kind, a pattern for the white space that is dropped next. Empty once a span has words.
        self._droppable: dict[Kind, str] = {}
        if start.place is Place.THOUGHT and start.space is not None:
            self._droppable = {Kind.REASONING: style.before_thought}
        elif start.place is Place.TURN_START or (start.space is not None and style.before_answer == ANY_SPACE):
            self._droppable = {Kind.CONTENT: ANY_SPACE if style.drops_leading_space else ""}

    def add(self, span: Span) -> None:
        if span.kind is not Kind.DELIMITER:
            self._write(
                Kind.CONTENT if span.call else span.kind, span.text(with_special=self._shows_special or bool(span.call))
            )
        elif span.cut_in is None:
            self._droppable = {Kind.REASONING: self._style.before_thought, Kind.CONTENT: self._style.before_answer}
            self._space = ""
        elif not _TAG.search(span.text()):  # a header that was begun is no text, but `</thi` may be
            self._write(span.cut_in, span.text())

    def add_call(self) -> None:
        self._space = ""

    def end(self, *, has_calls: bool) -> None:
        """White space alone is no thought."""
        if self._kind is Kind.CONTENT and not (has_calls and self._trimmed[Kind.CONTENT]):
            self._added["content"] += self._without_droppable(self._space)

    def take(self) -> Json:
        """What has been added since the last call."""
        added, self._added = self._added, defaultdict(str)
        return {name: text for name, text in added.items() if text}

    def _write(self, kind: Kind, text: str) -> None:
        self._kind, text = kind, self._space + text
        if self._droppable and not text.strip():
            self._space = text
            return
        text, self._droppable = self._without_droppable(text), {}
        words = text.rstrip() if self._trimmed[kind] else text
        self._added[self._names[kind]] += words
        self._space = text[len(words) :]

    def _without_droppable(self, text: str) -> str:
        return re.sub(f"^{self._droppable.get(self._kind, '')}", "", text)
