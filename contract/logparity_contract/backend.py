"""The interface between the proxy and an adapter.

A `Backend` lists a server's models and probes them. A probe gives a `Model`: a `Profile` of what the server does, and
a `Driver` that generates and scores on it.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum, auto
from pathlib import Path
from typing import Any, Protocol

from logparity_contract.caller import Caller
from logparity_contract.clauses import Clause
from logparity_contract.entries import Alternatives, Chunk, Entry, Json
from logparity_contract.errors import (
    no_such_route,
)
from logparity_contract.formats import MessageStyle, Region
from logparity_contract.headers import ReplyHeaders
from logparity_contract.profile import Profile, Scoring
from logparity_contract.prompt import Prompt, shared_length
from logparity_contract.sampling import Mode, View
from logparity_contract.vocabulary import Vocabulary

Chunks = AsyncGenerator[Chunk, None]
TOKENIZER = "tokenizer"  # the part of a signature without which no reply under way can be right
_VOLATILE = ("created", "permission", "status")
Signature = Callable[[Caller], Awaitable[Json]]


class Forwarded(Protocol):
    """A server's reply to a request that was passed on unread. It must be closed."""

    status: int
    headers: ReplyHeaders

    async def next_part(self) -> bytes:
        """Empty at the body's proper end."""

    async def aclose(self) -> None: ...


# Takes a method, a path with its query, and a body.
Forward = Callable[[str, str, bytes, Caller], Awaitable[Forwarded]]


class Detail(IntEnum):
    """How much of a generation is needed. A server that makes tokens hard to get is asked for no more."""

    TEXT = auto()  # a chunk may have the server's message and usage in place of entries
    TOKENS = auto()  # the end token may be a stand-in
    EVERY_TOKEN = auto()


@dataclass(frozen=True, slots=True, kw_only=True)
class Job:
    """One sequence to generate."""

    fields: Mapping[str, Any]  # under OpenAI's names, without those that the proxy answers itself
    stream: bool = False
    detail: Detail = Detail.EVERY_TOKEN
    alternatives: int | None = None  # None asks for ids without values
    takes_short_lists: bool = False  # whether an entry that lacks some of its alternatives is scored again
    prompt_alternatives: int | None = None  # None leaves the prompt unscored
    view: View = field(default_factory=View)

    def ending_tokens(self, end_tokens: Collection[int]) -> set[int]:
        """Those that end the reply wherever they are picked."""
        return {*(() if self.fields.get("ignore_eos") else end_tokens), *self.fields.get("stop_token_ids", ())}

    def is_ended_by(self, last_token: int, end_tokens: Collection[int], *, at_limit: bool) -> bool:
        """On some servers a grammar ends the reply with an end token also under `ignore_eos`."""
        return last_token in self.ending_tokens(end_tokens) or (last_token in end_tokens and not at_limit)


@dataclass(frozen=True, slots=True)
class ModelInfo:
    """A served name. Aliases and adapters of one model have the same `base`, and share its profile."""

    name: str
    base: str
    listing: Json
    revision: object = None  # changes with the model, where the listing's `created` does more than tell the time

    @property
    def fingerprint(self) -> object:
        return self.revision, {name: said for name, said in self.listing.items() if name not in _VOLATILE}


class Driver(ABC):
    """Speaks to one model in its server's own terms.

    `generate` and `chat` give the tokens that the job's `detail` asks for, and yield their last chunk only after the
    upstream's reply has ended properly and its connection is free.
    """

    @abstractmethod
    async def encode(self, text: str, caller: Caller, *, add_special_tokens: bool = True) -> Prompt: ...

    @abstractmethod
    async def encode_chat(self, fields: Mapping[str, Any], caller: Caller) -> Prompt:
        """The prompt that the server makes of `messages` and the template fields beside them."""

    @abstractmethod
    async def split(self, texts: Sequence[str], caller: Caller) -> list[list[int]]:
        """Each text's own ids, without added special tokens."""

    async def with_other_end(self, prompt: Prompt, text: str, vocabulary: Vocabulary, caller: Caller) -> Prompt:
        """For a text that begins as the prompt's does. Its ids stay up to the last special token that both have."""
        shared, rest = shared_length(prompt.text, text), b""
        for at in reversed(range(len(prompt.ids))):
            rest = vocabulary.literal(prompt.ids[at]) + rest
            if vocabulary.is_special(prompt.ids[at]) or not at:
                if not prompt.text.endswith(tail := rest.decode(errors="replace")):
                    break
                if (start := len(prompt.text) - len(tail)) <= shared:
                    own = await self.encode(text[start:], caller, add_special_tokens=False)
                    return Prompt([*prompt.ids[:at], *own.ids], text, opening=prompt.opening)
        own = await self.encode(text, caller, add_special_tokens=False)
        return Prompt([*prompt.ids[: prompt.opening], *own.ids], text, opening=prompt.opening)

    @abstractmethod
    def generate(self, prompt: Prompt, job: Job, caller: Caller) -> Chunks: ...

    def chat(self, job: Job, caller: Caller) -> Chunks:
        """Generate on the server's chat route. Called only where the profile has one."""
        raise TypeError("this backend has no chat route")

    async def note_weights(self, caller: Caller) -> None:  # noqa: B027
        """Reads their version, where no stream names it. The proxy calls this for a stream that it has closed early."""

    @abstractmethod
    async def score(
        self, tokens: Sequence[int], positions: Sequence[int], alternatives: int, caller: Caller
    ) -> list[Entry]:
        """Raw entries for the tokens at `positions`, which ascend and are at least 1. What is unknown is left out."""

    async def rescore(
        self, tokens: Sequence[int], positions: Sequence[int], alternatives: int, caller: Caller
    ) -> list[Entry]:
        """As `score`, for a reply that is waiting. Calls that only save the server work come from the spare ones."""
        return await self.score(tokens, positions, alternatives, caller)

    def cost_of_rescoring_early(self, positions: Sequence[int], caller: Caller) -> int:
        """The tokens that the server would be spared if these positions waited for the reply's end.

        Asked only where scoring does not reuse a prefix.
        """
        return positions[-1] + 1

    async def score_with_ranks(
        self, tokens: Sequence[int], positions: Sequence[int], alternatives: int, caller: Caller
    ) -> list[Entry]:
        """As `score`, by a way that gives ranks if the server has one."""
        return await self.score(tokens, positions, alternatives, caller)

    @abstractmethod
    async def next_best(
        self, prefix: Sequence[int], count: int, temperature: float | None, caller: Caller
    ) -> Alternatives:
        """The best tokens after `prefix`, raw or at a temperature. Empty if the server does not show them."""

    def regions(self, style: MessageStyle, prompt: Prompt, fields: Mapping[str, Any]) -> Sequence[Region]:
        """What a chat reply on the token route may hold."""
        return style.format.regions_for(fields)

    async def read_calls(
        self, fields: Mapping[str, Any], text: str, caller: Caller, *, is_whole: bool
    ) -> list[Json] | None:
        """The tool calls that the server's parser finds in a text. None for a whole one that its grammar forbids.

        Called only where the style says that the server reads calls.
        """
        raise TypeError("this backend parses no text for us")

    async def with_media(self, fields: Mapping[str, Any], caller: Caller) -> "Driver":
        """One for this conversation alone, which sends its media along with any ids that it is given.

        Ids say nothing of a picture, so no other driver may be given them. Called only where the profile has
        `scores_after_media`.
        """
        raise TypeError("this backend cannot score after media")

    def cautious(self) -> "Driver":
        """One whose scores are right whatever the values of generated tokens mean."""
        return self

    @abstractmethod
    async def score_branches(
        self, context: Sequence[int], branches: Sequence[Sequence[int]], alternatives: int, caller: Caller
    ) -> list[list[Entry]]:
        """Raw entries for every token of every branch after `context`."""

    async def score_chosen(
        self, tokens: Sequence[int], positions: Sequence[int], chosen: Sequence[int], caller: Caller
    ) -> list[Alternatives]:
        """At each position the raw values of the `chosen` ids, in their order. What is unknown is left out."""
        rows = []
        for position in positions:
            branches = await self.score_branches(tokens[:position], [[token] for token in chosen], 0, caller)
            rows.append(Alternatives.of([(e.id, e.logprob) for (e,) in branches if e.logprob is not None]))
        return rows

    def scoring_cost(self, length: int, first: int, scoring: Scoring) -> int:
        """About how many tokens the server reads to score a sequence from `first` on, having seen what is before."""
        return length - first if scoring.reuses_prefix else length


@dataclass(frozen=True, slots=True, kw_only=True)
class Model:
    """One model, once its probe has finished."""

    driver: Driver
    profile: Profile
    vocabulary: Vocabulary
    tokenizer_info: Json
    end_tokens: frozenset[int]  # needed where the proxy picks tokens itself
    origin: str | None  # the model's own name, where the served one may be an alias
    # A few cheap answers of the server's, by what they show. While they stay the same, so does the profile.
    signature: Signature | None = None
    # Has the server split that many of the next texts too, each in its own request and with that caller's key.
    check_next_texts: Callable[[int], None] = lambda _count: None


class Relay(ABC):
    """A server's own routes, for requests that ask for no values. It needs neither a probe nor a tokenizer.

    `fields` are a body as the caller wrote it, which nothing has validated.
    """

    routes: frozenset[str]  # of the paths at which the proxy has an answer of its own, those that the server has too
    checked_ids: frozenset[str] = frozenset()  # the fields in which the server itself refuses an id that it lacks

    @abstractmethod
    def ignores(self, path: str, fields: Json) -> bool:
        """Whether the server would drop a field, be harmed by it, or refuse what the proxy can serve."""

    @abstractmethod
    def misses(self, path: str, fields: Json) -> Clause | None:
        """What the server's reply might miss. A probe may rule that out."""

    @abstractmethod
    def defuse(self, path: str, fields: Json) -> Json:
        """A body that means the same, where the server would reject this one. Raises if it would do harm."""

    def in_common_terms(self, path: str, fields: Json) -> Json:
        """For a request that is not relayed: the server's own names and forms, as OpenAI's."""
        return fields

    @abstractmethod
    async def whole(self, path: str, body: bytes, caller: Caller) -> bytes | bytearray:
        """The server's reply, if it is complete."""

    @abstractmethod
    def events(self, path: str, body: bytes, caller: Caller) -> AsyncGenerator[list[bytes], None]:
        """The data of the server's events, without the closing one. Errors and a missing end are raised."""

    def mode_on(self, path: str, fields: Json) -> Mode | None:
        """What values mean on one of the server's other routes. None unless `with_values` can vouch for them."""
        return None

    def with_values(self, path: str, fields: Json, model: Model, caller: Caller) -> AsyncGenerator[bytes, None]:
        """Such a route's reply, or the data of each of its events, with its entries checked."""
        raise TypeError("this backend has no other route with values")


class Backend(ABC):
    relay: Relay | None = None  # None where there is no server
    may_store_responses = False  # otherwise it would ignore or reject the id of an earlier one

    @property
    def kind(self) -> str:
        return type(self).__name__

    @property
    def fault(self) -> str | None:
        """What only a restart of this process would cure."""
        return None

    @abstractmethod
    async def list_models(self, caller: Caller) -> list[ModelInfo]: ...

    @abstractmethod
    async def probe(self, info: ModelInfo, caller: Caller) -> Model: ...

    def resolve(self, name: str, served: Sequence[ModelInfo]) -> ModelInfo | None:
        return next((info for info in served if info.name == name), None)

    async def discover(self, name: str, caller: Caller) -> None:  # noqa: B027
        """For a server that serves more than it lists. If it has this name, `list_models` has it from now on."""

    async def check_key(self, caller: Caller) -> None:  # noqa: B027
        """Raise if the caller may not generate. For servers whose model list is open to all."""

    async def load_weights(self, folder: Path, version: str) -> None:
        """Only the engine does. A server has routes of its own for that."""
        raise TypeError("this backend loads no weights for us")

    async def forward(self, path: str, body: bytes, caller: Caller) -> bytes | bytearray:
        """A route that has no logprobs, such as embeddings."""
        raise no_such_route(path)

    def forward_stream(self, path: str, body: bytes, caller: Caller) -> AsyncGenerator[list[bytes], None]:
        """The data of such a route's events."""
        raise no_such_route(path)
