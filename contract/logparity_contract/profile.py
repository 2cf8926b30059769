"""What one model on one server does, as found by probing. Plans are made from this and the request alone."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from logparity_contract.clauses import Clause, Repair
from logparity_contract.influences import View

MAX_ALTERNATIVES = 20


@dataclass(frozen=True, slots=True, kw_only=True)
class Logprobs:
    """The values that come with generated tokens."""

    views: tuple[View, ...]  # what they can mean; empty where they are not logprobs at all
    max_alternatives: int = MAX_ALTERNATIVES
    clamps_temperature: bool = True


@dataclass(frozen=True, slots=True, kw_only=True)
class Scoring:
    """How given tokens are scored. Scores are always raw."""

    reuses_prefix: bool  # whether a call pays only for the tokens from the first scored one on
    batches_prefixes: bool = False  # whether calls in flight together compute a prefix that they share once
    while_generating: bool = False  # whether an unstreamed generation can score its own prompt
    longest: int | None = None  # the longest sequence, where that is less than the context
    steps: bool = False  # whether it takes up to one call for each token
    alone: bool = False  # whether scores are right only while the server has nothing else in flight
    limit: str | None = None  # which tokens it cannot score, if any
    delegate: Repair | None = None  # the other model that scores, as named in the repairs header
    exact: bool = True  # whether that model's values are the upstream's, within the upstream's own noise


@dataclass(frozen=True, slots=True, kw_only=True)
class Sampler:
    """How the server picks tokens."""

    applies_bias: bool = True
    applies_penalties: bool = True  # whether presence and frequency penalties mean what OpenAI's do
    chat_defaults: Mapping[str, Any] = field(default_factory=dict)  # for sampling fields left out, where known
    completion_defaults: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True, slots=True, kw_only=True)
class Tokens:
    """What we know of the ids that the model reads and writes."""

    gives_ids: bool = True  # whether the sampled ids are known for certain
    knows_prompts: bool = True  # whether we split text into the same ids as the server
    truncates_prompts: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class ChatRoute:
    """The server's own chat route, which tools, reasoning, images and unknown fields need."""

    streams_entries: bool
    gives_values: bool = True  # otherwise it gives only tokens, which must be rescored
    scores_prompt: bool = False
    gives_tokens: bool = True
    ignored_fields: frozenset[str] = frozenset()  # besides those that every route ignores


@dataclass(frozen=True, slots=True, kw_only=True)
class PlainChat:
    """Chat on the token route, for messages that are only text."""

    fields: frozenset[str] | None  # the request fields that it carries; None for any
    simple_only: bool = False  # whether only string contents that end with a user turn render as on the server


@dataclass(frozen=True, slots=True, kw_only=True)
class Routes:
    """The ways to reach the model, and what a request may hold."""

    relays: bool = True  # whether the server's OpenAI routes are right when no logprobs are asked for
    repeats_greedy: bool = True  # whether those routes take `n` above 1 at temperature 0
    completes: bool = True  # whether there is a token route, which continues plain text
    streams_entries: bool = True  # on the token route
    chat: ChatRoute | None = None
    plain_chat: PlainChat | None = None
    takes_media: bool = True
    ignored_fields: frozenset[str] = frozenset()  # would be dropped, or would harm the server


@dataclass(frozen=True, slots=True, kw_only=True)
class Notes:
    """Words for people, by clause. No plan depends on them."""

    faults: Mapping[Clause, str] = field(default_factory=dict)  # what the server's own routes get wrong
    limits: Mapping[Clause, str] = field(default_factory=dict)  # the cases that are still refused
    remedies: Mapping[Clause, str] = field(default_factory=dict)  # what would mend a refusal


@dataclass(frozen=True, slots=True, kw_only=True)
class Profile:
    backend: str
    version: str | None
    context_length: int
    logprobs: Logprobs
    scoring: Scoring | None
    sampler: Sampler = field(default_factory=Sampler)
    tokens: Tokens = field(default_factory=Tokens)
    routes: Routes = field(default_factory=Routes)
    notes: Notes = field(default_factory=Notes)

    def remedy(self, clause: Clause) -> str:
        return self.notes.remedies.get(clause, "Use a backend that has it; GET /capabilities lists what this one does")
