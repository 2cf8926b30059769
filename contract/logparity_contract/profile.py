"""What one model on one server does, as found by probing. Plans are made from this and the request alone.

A fact is True or False only where that was shown, by a probe or by the server's source. Otherwise it is None, and a
plan then pays for safety, or refuses.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from logparity_contract.clauses import Clause, Repair
from logparity_contract.formats import MessageStyle, ReplyFormat
from logparity_contract.sampling import View

USUAL_ALTERNATIVES = 20  # OpenAI's limit, and most servers' default
MAX_ALTERNATIVES = 1000
UNSTATED_CONTEXT = 2**20  # for a server that names none, which then has the last word

Fact = bool | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Logprobs:
    """The values that come with generated tokens."""

    views: tuple[View, ...]  # what they can mean; empty where they are not logprobs at all
    max_alternatives: int
    clamps_temperature: Fact = None
    depends_on_launch: Fact = None  # whether a flag can change their meaning

    @property
    def usual_alternatives(self) -> int:
        return min(self.max_alternatives, USUAL_ALTERNATIVES)


@dataclass(frozen=True, slots=True, kw_only=True)
class Scoring:
    """How given tokens are scored. Scores are always raw."""

    reuses_prefix: bool  # whether a call pays only for the tokens from the first scored one on
    batches_prefixes: bool = False  # whether calls in flight together compute a prefix that they share once
    while_generating: bool = False  # whether an unstreamed generation can score its own prompt
    longest: int | None = None  # the longest sequence, where that is less than the context
    longest_unasked: int | None = None  # a longer one could end the server, so no audit scores it
    steps: bool = False  # whether it takes up to one call for each token
    alone: bool = False  # whether scores are right only while the server has nothing else in flight
    gives_ranks: bool = False
    lists_all: bool = False  # whether `next_best` can list the whole vocabulary
    tempers: bool = False  # whether `next_best` takes a temperature
    limit: str | None = None  # which tokens it cannot score, if any
    delegate: Repair | None = None  # the other model that scores, as named in the repairs header
    exact: bool = True  # whether that model's values are the upstream's, within the upstream's own noise

    @property
    def finds_ranks(self) -> bool:
        """Whether those that it does not give can be read from long lists, without reading a prefix again."""
        return not self.gives_ranks and self.lists_all and self.reuses_prefix


@dataclass(frozen=True, slots=True, kw_only=True)
class Sampler:
    """How the server picks tokens."""

    applies_bias: Fact = None
    applies_penalties: Fact = None  # whether presence and frequency penalties mean what OpenAI's do
    applies_stop_ids: Fact = None
    combines_stops: Fact = None  # whether `stop` waits for `min_tokens`, and `stop_token_ids` outlast `ignore_eos`
    garbles_drafts: bool = False  # whether it may pick drafted tokens under other settings than the request's
    own_samplers: tuple[str, ...] = ()  # the launch's that no field of ours names, and that change what is drawn
    bans_ends: bool = False  # whether `ignore_eos` keeps end tokens from being drawn
    chat_defaults: Mapping[str, Any] = field(default_factory=dict)  # for sampling fields left out, where known
    completion_defaults: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True, kw_only=True)
class Tokens:
    """What we know of the ids that the model reads and writes."""

    gives_ids: Fact = None  # whether the sampled ids are known for certain
    knows_prompts: Fact = None  # whether we split text into the same ids as the server
    truncates_prompts: Fact = None  # whether it drops tokens to make a sequence fit, in place of refusing it
    caps_replies: Fact = None  # whether it takes a `max_tokens` past its context, and ends the reply there
    longest_prompt: int | None = None  # where that is less than the context allows


@dataclass(frozen=True, slots=True, kw_only=True)
class ChatRoute:
    """The server's own chat route, which tools, reasoning, images and unknown fields need."""

    gives_tokens: Fact = None
    gives_values: Fact = None  # otherwise its tokens must be rescored
    streams_entries: Fact = None
    keeps_stop_entries: Fact = None  # whether the tokens of a stop string are listed
    may_miss_stops: bool = False  # whether it means to stop at a string anywhere, but can overlook one
    stops_mislead_parser: bool = False  # in a stream, by the text that is held back for them
    parses_cuts: bool = False  # whether a cut reply's message depends on how it was asked for; a seed must repeat it
    scores_prompt: Fact = None
    takes_ids: bool = False  # whether it reads `input_ids` in place of the prompt that the messages make
    leaves_tools_free: Fact = None  # whether no grammar binds tools that are neither forced nor strict
    ignored_fields: frozenset[str] = frozenset()  # besides those that every route ignores


class Demand(Enum):
    """What a chat request may ask of the form of its reply."""

    FREE_CALLS = auto()  # the model decides whether to call
    FORCED_CALLS = auto()
    BOUND_FREE_CALLS = auto()  # strict, or at most one
    CALLS_OR_SCHEMA = auto()  # free calls beside `response_format`
    SCHEMA = auto()


@dataclass(frozen=True, slots=True)
class Obstacle:
    """Why a model cannot meet a demand, in the words of the refusal."""

    problem: str
    remedy: str
    param: str


@dataclass(frozen=True, slots=True, kw_only=True)
class PlainChat:
    """Chat on the token route, for messages that are only text."""

    fields: frozenset[str] | None  # the request fields that it carries; None for any but the `foreign_fields`
    foreign_fields: frozenset[str] = frozenset()
    simple_only: bool = False  # whether only messages that are a role and a string render as on the server
    continues_only: bool = False  # whether it is only for a continued message, which the chat route would misread
    has_chat_defaults: bool = False  # for sampling fields that a request leaves out
    style: MessageStyle | None = None  # where the server's parser would find reasoning or tool calls in the text
    drops_first_space: bool = False  # whether the server's chat route leaves out a SentencePiece dummy space
    # Whether the template writes the words before a call as a thought. It may then refuse both, or get only the words.
    words_are_thought: bool = False
    binds_replies: bool = False  # whether its grammars can demand a call, and leave room for reasoning
    obstacles: Mapping[Demand, Obstacle] = field(default_factory=dict)


@dataclass(frozen=True, slots=True, kw_only=True)
class Generate:
    """The server's token route is SGLang's `/generate`, so the fields of that API can go to it."""

    has_increments: bool  # whether a stream's events hold only what is new


@dataclass(frozen=True, slots=True, kw_only=True)
class Routes:
    """The ways to reach the model, and what a request may hold."""

    completes: Fact = None  # whether there is a token route, which continues plain text
    streams_entries: Fact = None  # on the token route
    chat: ChatRoute | None = None
    plain_chat: PlainChat | None = None
    # The same after any ids, for trajectories. The proxy reads the reply, whatever the server's parser would do.
    chat_after_ids: PlainChat | None = None
    generate: Generate | None = None
    takes_media: Fact = None  # where that is unknown, the server has the last word
    forces_calls: Fact = None  # likewise
    ignored_fields: frozenset[str] = frozenset()  # the server would drop these
    fatal_fields: frozenset[str] = frozenset()  # these would end it
    unfollowed_fields: frozenset[str] = frozenset()  # it acts on these in ways that would make entries wrong
    chat_only_fields: frozenset[str] = frozenset()  # would be dropped from a completion


@dataclass(frozen=True, slots=True, kw_only=True)
class Media:
    """What can be done with a prompt that has images or other media, besides handing it to the chat route."""

    has_ids: bool = False  # whether the prompt's ids are known, with those that stand for the media
    scores: bool = False  # whether `Driver.with_media` gives a driver that scores tokens after them
    on_token_route: bool = False  # whether that driver generates too


@dataclass(frozen=True, slots=True, kw_only=True)
class Blanks:
    """What the server's OpenAI routes write in every reply, for those that the proxy begins or ends itself."""

    reply: Mapping[str, Any] = field(default_factory=dict)  # and in every event
    message: Mapping[str, Any] = field(default_factory=dict)
    opening: Mapping[str, Any] = field(default_factory=dict)  # in a stream's first delta
    matched_field: str | None = None  # where a choice names the stop string or token that has ended it
    ids_field: str | None = None  # where a chat's choice has its ids, with the prompt's beside them
    counts_completions: bool = False  # whether a streamed one ends with its usage, asked for or not


@dataclass(frozen=True, slots=True, kw_only=True)
class Notes:
    """Words for people, by clause. No plan depends on them."""

    faults: Mapping[Clause, str] = field(default_factory=dict)  # what the server's own routes get wrong
    presumed: frozenset[Clause] = frozenset()  # the faults that nobody has seen on it, but that it may have
    limits: Mapping[Clause, str] = field(default_factory=dict)  # the cases that are still refused
    remedies: Mapping[Clause, str] = field(default_factory=dict)  # what would cure a refusal
    advice: tuple[str, ...] = ()  # launch flags that would make repairs cheaper, a sentence each
    longer_lists: str | None = None  # what would allow `{count}` alternatives
    more_media: str | None = None  # what would make it take images
    fallback: str | None = None  # why the server's own adapter is not in use
    invariant: Fact = None  # whether a token's values have the same bits in any batch, from any cache
    variance: str | None = None  # why not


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
    format: ReplyFormat = field(default_factory=ReplyFormat)
    blanks: Blanks = field(default_factory=Blanks)
    media: Media = field(default_factory=Media)
    notes: Notes = field(default_factory=Notes)

    @property
    def scores_after_media(self) -> bool:
        """Another model that scores in the server's place never sees them."""
        return self.media.scores and self.scoring is not None and self.scoring.delegate is None

    @property
    def can_temper(self) -> bool:
        """Whether values at a temperature can be worked out from raw ones."""
        return self.scoring is not None and self.scoring.exact and (self.scoring.tempers or self.scoring.lists_all)

    def remedy(self, clause: Clause) -> str:
        return self.notes.remedies.get(clause, "Use a backend that has it; GET /capabilities lists what this one does")
