"""The marks that set a model's reasoning and tool calls apart from its answer, and a reader of them.

The reader serves replies that are generated from ids, past the server's own parser. It knows no model: an adapter
finds the marks and what the server does with the white space around them, and checks the reader against the server.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

from logparity_contract.entries import Json

REASONING_MARKS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|channel>thought", "<channel|>"),
    ("<|channel|>analysis", "<|end|>"),
)
REASONING_FIELDS = ("reasoning_content", "reasoning")
TEXT_FIELDS = (*REASONING_FIELDS, "content")
CALL_FIELDS = ("tool_calls", "function_call")
BROKEN = "\ufffd"  # servers differ in how many of these they write for bytes that are not UTF-8
WORD = re.compile(rf"[^\s{BROKEN}]+")
ANY_SPACE = r"\s*"
MARK = re.compile("|".join(re.escape(mark) for pair in REASONING_MARKS for mark in pair))


@dataclass(frozen=True, slots=True, kw_only=True)
class ReasoningBlock:
    opening: str
    closing: str
    field: str  # of the message
    after_opening: str  # patterns for the white space that the server drops there
    after_closing: str
    trims_end: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class Markup:
    reasoning: ReasoningBlock | None
    call: str | None = None  # opens the first tool call; from there on, the server's own parser reads the text
    special_tokens: frozenset[int] = frozenset()  # those that are part of the marks, and so of the text
    drops_leading_space: bool = False
    shows_lone_marks: bool = False  # whether a whole reply that holds nothing but marks has them as its content

    @property
    def marks(self) -> tuple[str, ...]:
        block = (self.reasoning.opening, self.reasoning.closing) if self.reasoning else ()
        return (*block, self.call) if self.call else block


class Reader(Protocol):
    """Makes a message of one reply's text, which may be cut anywhere."""

    @property
    def is_in_call(self) -> bool:
        """Whether a tool call has opened. The rest of the text is then held back until it ends."""

    @property
    def call_text(self) -> str:
        """What it leaves for the server's parser."""

    def feed(self, text: str, *, final: bool = False) -> Json:
        """What the text adds to the message."""


class _Place(Enum):
    START = auto()
    REASONING = auto()
    CONTENT = auto()
    CALL = auto()


class MessageReader:
    """Feed it a reply's text, cut anywhere. Text that may yet become a mark is held back."""

    def __init__(self, markup: Markup, *, prompt: str = "", continues: bool = False, reads_calls: bool = False) -> None:
        self.reasoning = ""
        self.content = ""
        self._markup = markup
        self._call = markup.call if reads_calls else None
        self._pending = ""
        self._droppable = ""  # a pattern for white space that may come next
        self._place = _Place.CONTENT
        if (block := markup.reasoning) is None:
            return
        if prompt.rstrip().endswith(block.opening):
            self._place = _Place.REASONING
            self._droppable = block.after_opening if prompt.endswith(block.opening) else ""
        elif continues and prompt.rfind(block.opening) > prompt.rfind(block.closing):
            self._place = _Place.REASONING
        elif prompt.rstrip().endswith(block.closing):
            self._droppable = ANY_SPACE if block.after_closing == ANY_SPACE and markup.drops_leading_space else ""
        elif not continues:
            self._place = _Place.START

    @property
    def is_in_call(self) -> bool:
        return self._place is _Place.CALL

    @property
    def call_text(self) -> str:
        """Everything from the first call's mark on."""
        return self._pending if self.is_in_call else ""

    def feed(self, text: str, *, final: bool = False) -> Json:
        """What the text adds to the message."""
        reasoning, content = len(self.reasoning), len(self.content)
        self._pending += text
        while self._drop_space(final) and self._read(final):
            pass
        added = {"content": self.content[content:]}
        if self._markup.reasoning is not None:
            added[self._markup.reasoning.field] = self.reasoning[reasoning:]
        return {name: part for name, part in added.items() if part}

    def _drop_space(self, final: bool) -> bool:
        """False while more white space may follow."""
        if self._droppable:
            if not (final or self._pending.strip()):
                return False
            self._pending = re.sub(f"^{self._droppable}", "", self._pending)
            self._droppable = ""
        return True

    def _read(self, final: bool) -> bool:
        """Reads as far as the next mark. False if there is none yet."""
        block = self._markup.reasoning
        if self._place is _Place.START and block is not None:
            return self._read_start(block, final)
        if self._place is _Place.REASONING and block is not None:
            return self._read_reasoning(block, final)
        if self._place is _Place.CONTENT:
            self._read_content(final)
        return False

    def _read_start(self, block: ReasoningBlock, final: bool) -> bool:
        text = self._pending.lstrip()
        if text.startswith(block.opening):
            self._pending = text.removeprefix(block.opening)
            self._place, self._droppable = _Place.REASONING, block.after_opening
            return True
        if block.opening.startswith(text) and not final:
            return False
        self._place, self._droppable = _Place.CONTENT, ANY_SPACE if self._markup.drops_leading_space else ""
        return True

    def _read_reasoning(self, block: ReasoningBlock, final: bool) -> bool:
        thought, closed, rest = self._pending.partition(block.closing)
        if not (closed or final):
            thought = thought[: len(thought) - begun_length(thought, block.closing)]
        # White space alone is no thought.
        if block.trims_end or not (self.reasoning or thought.strip()):
            thought = thought.rstrip()
        self.reasoning += thought
        self._pending = rest if closed else self._pending[len(thought) :]
        if closed:
            self._place, self._droppable = _Place.CONTENT, block.after_closing
        return bool(closed)

    def _read_content(self, final: bool) -> None:
        end = len(self._pending)
        if self._call is not None and self._call in self._pending:
            end, self._place = self._pending.index(self._call), _Place.CALL
        elif self._call is not None and not final:
            end -= begun_length(self._pending, self._call)
        self.content += self._pending[:end]
        self._pending = self._pending[end:]


def without_marks(spelled: str, *, unless_in: str) -> str:
    """With each mark blanked out, or a letter of a text could be found inside one."""
    return spelled if MARK.search(unless_in) else MARK.sub(lambda mark: "\0" * len(mark[0]), spelled)


def find_in_order(parts: Iterable[str], text: str) -> tuple[int, int] | None:
    first, end = None, 0
    for part in parts:
        if (start := text.find(part, end)) < 0:
            return None
        first, end = start if first is None else first, start + len(part)
    return first or 0, end


def begun_length(text: str, mark: str) -> int:
    """How much of the text's end is the start of the mark."""
    return next((length for length in range(len(mark) - 1, 0, -1) if text.endswith(mark[:length])), 0)
