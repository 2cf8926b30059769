"""How a model sets its reasoning and tool calls apart from its answer. Adapters find it; the proxy reads by it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import regex

from logparity_contract.entries import Json, Kind
from logparity_contract.sampling import forces_call

REASONING_FIELDS = ("reasoning_content", "reasoning")
THINKING_SWITCHES = ("enable_thinking", "thinking")  # the variables by which templates turn it on
ANY_SPACE = r"\s*"
_LONGEST_DELIMITER = 256  # characters


class Call(NamedTuple):
    name: str
    arguments: str


# Takes a text and each function's schema. Gives no call at all if any part of the text is unreadable.
ParseCalls = Callable[[str, Mapping[str, Json]], list[Call]]
Pattern = regex.Pattern[str]


def pattern(source: str) -> Pattern:
    return regex.compile(source, regex.DOTALL)


def literal(text: str) -> Pattern:
    return pattern(regex.escape(text))


@dataclass(frozen=True, slots=True)
class Region:
    """A thought or a call, from its opening to its closing or the reply's end. Or a delimiter that stands alone."""

    kind: Kind
    opening: Pattern
    closing: Pattern | None = None
    leads: bool = False  # whether it counts only before the answer's first word; later it is text, as in a JSON string
    parse: ParseCalls | None = field(default=None, compare=False)  # each probe makes a new one
    holds_json: bool = False  # so that a closing inside a string closes nothing


class Place(Enum):
    """Where a prompt ends."""

    TURN_START = auto()
    THOUGHT = auto()
    ANSWER = auto()


class Start(NamedTuple):
    place: Place
    thought: Region | None = None  # that is open
    space: str | None = None  # after the delimiter that ends the prompt; None if it ends otherwise


@dataclass(frozen=True, slots=True, kw_only=True)
class Thought:
    """As the model's template spells one."""

    opening: str
    closing: str
    empty: str | None  # a whole one without words, with the white space up to the answer
    expected_after: str | None = None  # the header after which an answer without a thought follows an empty one


@dataclass(frozen=True, slots=True, kw_only=True)
class ReplyFormat:
    regions: tuple[Region, ...] = ()
    calls: tuple[Region, ...] = ()
    forced_calls: tuple[Region, ...] = ()  # in forms that a server's grammar demands
    fences: tuple[Region, ...] = ()  # around an answer in JSON
    thought: Thought | None = None
    answer_opening: str | None = None  # comes before an answer's first word; None if it is unknown

    def regions_for(self, fields: Mapping[str, Any]) -> tuple[Region, ...]:
        may_call = "tools" in fields and fields.get("tool_choice") != "none"
        asked_for = self.forced_calls * forces_call(fields) + self.fences * ("response_format" in fields)
        return self.regions + self.calls * may_call + asked_for

    def start(self, prompt: str, begun: str = "") -> Start:
        """`begun` is the assistant's text that ends the prompt. Only that counts: a user may well write delimiters."""
        text = prompt.rstrip()
        before = text.removesuffix(begun.strip()).rstrip()
        first = max(0, len(before) - _LONGEST_DELIMITER)
        found: list[tuple[int, Region | None]] = []
        for region in self.regions:
            opened = region if region.kind is Kind.REASONING else None
            found += [(match.end(), opened) for match in region.opening.finditer(text, first)]
            found += [(match.end(), None) for match in region.closing.finditer(text, first)] if region.closing else []
        end, thought = max(found, key=lambda pair: pair[0], default=(-1, None))
        if end < len(before):
            return Start(Place.TURN_START if before == text else Place.ANSWER)
        return Start(Place.THOUGHT if thought else Place.ANSWER, thought, prompt[end:] if end == len(text) else None)

    def up_to_answer(self, prompt: str) -> str | None:
        """A generation prompt, taken on to where an answer without a thought begins. None if that is unknown."""
        place, thought = self.start(prompt).place, self.thought
        if self.answer_opening is None:
            return None
        if place is Place.THOUGHT:
            if thought is None or thought.empty is None or not prompt.rstrip().endswith(thought.opening):
                return None
            prompt = prompt[: prompt.rindex(thought.opening)] + thought.empty.lstrip()
        elif thought is not None and thought.expected_after and prompt.endswith(thought.expected_after):
            prompt += thought.empty or ""
        return prompt + (self.answer_opening.lstrip() if prompt[-1:].isspace() else self.answer_opening)


@dataclass(frozen=True, slots=True, kw_only=True)
class MessageStyle:
    """How a reply that was generated from ids becomes the message that the server would have written."""

    format: ReplyFormat
    special_tokens: frozenset[int] = frozenset()  # those in its delimiters, and so in the text that stop strings end
    reasoning_field: str = REASONING_FIELDS[0]
    before_thought: str = ANY_SPACE  # patterns for the white space that is dropped after a delimiter, the prompt's too
    before_answer: str = ANY_SPACE
    trims_thought: bool = True  # at its end
    trims_before_calls: bool = False
    drops_leading_space: bool = False  # where no thought comes first
    shows_lone_delimiters: bool = False  # whether a whole reply that holds nothing else has them as its content
    server_reads_calls: bool = False
