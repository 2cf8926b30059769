"""What one model on one server does, as found by probing. Plans are made from this and the request alone."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from logparity_contract.influences import View

MAX_ALTERNATIVES = 20


@dataclass(frozen=True, slots=True, kw_only=True)
class Scoring:
    """How given tokens are scored. Scores are always raw."""

    reuses_prefix: bool  # whether a call pays only for the tokens from the first scored one on
    while_generating: bool = False  # whether an unstreamed generation can score its own prompt
    longest: int | None = None  # the longest sequence, where that is less than the context


@dataclass(frozen=True, slots=True, kw_only=True)
class ChatRoute:
    """The server's own chat route, which tools, reasoning, images and unknown fields need."""

    streams_entries: bool
    gives_values: bool = True  # otherwise it gives only tokens, which must be rescored
    scores_prompt: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class PlainChat:
    """Chat on the token route, for messages that are only text."""

    fields: frozenset[str] | None  # the request fields that it carries; None for any
    simple_only: bool = False  # whether only string contents that end with a user turn render as on the server


@dataclass(frozen=True, slots=True, kw_only=True)
class Profile:
    backend: str
    version: str | None
    context_length: int
    views: tuple[View, ...]  # what generated values can mean; empty where they are not logprobs at all
    scoring: Scoring | None
    max_alternatives: int = MAX_ALTERNATIVES
    applies_bias: bool = True
    relays: bool = True  # whether the server's OpenAI routes are right when no logprobs are asked for
    repeats_greedy: bool = True  # whether those routes take `n` above 1 at temperature 0
    truncates_prompts: bool = False
    clamps_temperature: bool = True
    chat_route: ChatRoute | None = None
    plain_chat: PlainChat | None = None
    chat_defaults: Mapping[str, float] = field(default_factory=dict)  # for sampling fields left out, where known
    completion_defaults: Mapping[str, float] = field(default_factory=dict)
    ignored_fields: frozenset[str] = frozenset()  # would be dropped, or would harm the server
    takes_media: bool = True
    faults: Mapping[str, str] = field(default_factory=dict)  # by clause: what the server's own routes get wrong
    remedies: Mapping[str, str] = field(default_factory=dict)  # by clause: what would mend a refusal

    def remedy(self, clause: str) -> str:
        return self.remedies.get(clause, "Use a backend that has it; GET /capabilities lists what this one does")
