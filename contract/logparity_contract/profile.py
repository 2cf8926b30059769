"""What one model on one server does, as found by probing. Plans are made from this and the request alone."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from logparity_contract.influences import View

MAX_ALTERNATIVES = 20


@dataclass(frozen=True, slots=True, kw_only=True)
class Scoring:
    """How given tokens are scored. Scores are always raw."""

    reuses_prefix: bool  # whether a call pays only for the tokens from the first scored one on
    batches_prefixes: bool = False  # whether calls in flight together compute a prefix that they share once
    while_generating: bool = False  # whether an unstreamed generation can score its own prompt
    longest: int | None = None  # the longest sequence, where that is less than the context
    steps: bool = False  # whether it takes up to one call for each token
    at_once: int = 32  # calls in flight; one where only a call that follows another finds its prefix cached
    alone: bool = False  # whether scores are right only while the server has nothing else in flight
    limit: str | None = None  # which tokens it cannot score, if any
    delegate: str | None = None  # the other model that scores, as named in the repairs header
    exact: bool = True  # whether that model's values are the upstream's, within the upstream's own noise


@dataclass(frozen=True, slots=True, kw_only=True)
class ChatRoute:
    """The server's own chat route, which tools, reasoning, images and unknown fields need."""

    streams_entries: bool
    gives_values: bool = True  # otherwise it gives only tokens, which must be rescored
    scores_prompt: bool = False
    gives_tokens: bool = True
    ignored_fields: frozenset[str] = frozenset()  # besides the profile's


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
    applies_penalties: bool = True  # whether presence and frequency penalties mean what OpenAI's do
    gives_ids: bool = True  # whether the sampled ids are known for certain
    knows_prompts: bool = True  # whether we split text into the same ids as the server
    completes: bool = True  # whether it continues plain text
    relays: bool = True  # whether the server's OpenAI routes are right when no logprobs are asked for
    streams_entries: bool = True  # on the token route
    repeats_greedy: bool = True  # whether those routes take `n` above 1 at temperature 0
    truncates_prompts: bool = False
    clamps_temperature: bool = True
    chat_route: ChatRoute | None = None
    plain_chat: PlainChat | None = None
    chat_defaults: Mapping[str, Any] = field(default_factory=dict)  # for sampling fields left out, where known
    completion_defaults: Mapping[str, float] = field(default_factory=dict)
    ignored_fields: frozenset[str] = frozenset()  # would be dropped, or would harm the server
    takes_media: bool = True
    faults: Mapping[str, str] = field(default_factory=dict)  # by clause: what the server's own routes get wrong
    limits: Mapping[str, str] = field(default_factory=dict)  # by clause: the cases that are still refused
    remedies: Mapping[str, str] = field(default_factory=dict)  # by clause: what would mend a refusal

    def remedy(self, clause: str) -> str:
        return self.remedies.get(clause, "Use a backend that has it; GET /capabilities lists what this one does")
