"""One model behind a connection, in token ids."""

import asyncio
import math
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar
from urllib.parse import urlencode
from weakref import WeakKeyDictionary

from logparity._errors import LogparityError, at, misconfigured
from logparity._requests.asking import Asker
from logparity._requests.connection import Connection
from logparity_contract import paths
from logparity_contract.clauses import Clause
from logparity_contract.entries import Json
from logparity_contract.errors import ErrorCode
from logparity_contract.prompt import shared_length
from logparity_contract.vocabulary import Vocabulary

Result = TypeVar("Result")

_MODEL_CHANGED = "model_changed"


@dataclass(frozen=True, slots=True)
class Scored:
    """A token, with raw values for the place where it stands."""

    id: int
    logprob: float
    top: dict[int, float]  # the most likely tokens, best first

    @property
    def best(self) -> int:
        return next(iter(self.top))

    @property
    def known(self) -> dict[int, float]:
        return self.top | {self.id: self.logprob}

    @property
    def ceiling(self) -> float:
        """No token that is not listed has a higher value."""
        return next(reversed(self.top.values()))


@dataclass(frozen=True, slots=True)
class _Model:
    described: Json  # as /capabilities does
    vocabulary: Vocabulary
    special_names: re.Pattern[str]
    start: list[int]  # what the tokenizer puts before every text


@dataclass(slots=True)
class _Known:
    """A vocabulary takes long to fetch, so it is kept. Each text that is tokenized shows whether it still holds."""

    model: _Model | None = None
    fetching: asyncio.Lock = field(default_factory=asyncio.Lock)


_KNOWN: WeakKeyDictionary[Connection, _Known] = WeakKeyDictionary()


async def on_side(asker: Asker, work: Callable[["Side"], Awaitable[Result]]) -> Result:
    """Does it once more if another model has taken the place of the one that was known."""
    side = await Side.meet(asker)
    try:
        return await work(side)
    except LogparityError as error:
        if error.code not in (_MODEL_CHANGED, ErrorCode.MODEL_NOT_FOUND):
            raise
    return await work(await Side.meet(asker, afresh=True))


class Side:
    def __init__(self, asker: Asker, model: _Model) -> None:
        self.name = asker.connection.address.name
        self.vocabulary, self.special_names, self.start = model.vocabulary, model.special_names, model.start
        self.context_length: int = model.described["context_length"]
        self._asker, self._described = asker, model.described
        self._inexact: set[str] = set()

    @classmethod
    async def meet(cls, asker: Asker, *, afresh: bool = False) -> "Side":
        known = _KNOWN.setdefault(asker.connection, _Known())
        async with known.fetching:
            if afresh or known.model is None:
                known.model = await _fetch_model(replace(asker, is_check=False))
            return cls(asker, known.model)

    def describe(self) -> Json:
        address = self._asker.connection.address
        return {
            "source": self.name,
            "model": self._described["id"],
            "backend": self._described["backend"],
            "backend_version": self._described["backend_version"],
            "dtype": None if address.is_url else address.settings.get("dtype", "float32"),
            "inexact": sorted(self._inexact),
        }

    def text_of(self, ids: Sequence[int]) -> str:
        return b"".join(map(self.vocabulary.literal, ids)).decode(errors="replace")

    def start_of(self, ids: Sequence[int]) -> list[int]:
        """The start tokens that `ids` open with."""
        return self.start[: shared_length(self.start, ids)]

    async def tokenize(self, given: Json) -> list[int]:
        if "literal" in given and Clause.S8 not in self._described["clauses"]:
            raise misconfigured(f"{self.name} would read a row's text as control tokens. Upgrade that proxy.")
        reply = await self._post(paths.TOKENIZE, given | {"return_token_strs": True})
        spelled = zip(map(self.vocabulary.spell, reply["tokens"]), reply["token_strs"], strict=True)
        if reply["max_model_len"] != self.context_length or any(ours != theirs for ours, theirs in spelled):
            raise LogparityError(f"Another model has taken over at {self.name}.", status=409, code=_MODEL_CHANGED)
        return list(reply["tokens"])

    async def reply(self, ids: Sequence[int], max_tokens: int) -> list[int]:
        """Greedy, so that a run can be repeated."""
        asked = {"prompt": ids, "max_tokens": max_tokens, "temperature": 0, "return_token_ids": True}
        return list((await self._post(paths.COMPLETIONS, asked))["choices"][0]["token_ids"])

    async def score(self, ids: Sequence[int], first: int, alternatives: int) -> list[Scored]:
        """`ids[first:]`, in one request. `echo` spares the calls that `prompt_logprobs` would spend on ranks.

        Without alternatives, a value that an inexact reply lacks is NaN.
        """
        asked = {"echo": True, "max_tokens": 0, "logprobs": alternatives, "return_tokens_as_token_ids": True}
        listed = (await self._post(paths.COMPLETIONS, {"prompt": ids, **asked}))["choices"][0]["logprobs"]
        scored = []
        for token, value, others in zip(
            ids[first:], listed["token_logprobs"][first:], listed["top_logprobs"][first:], strict=True
        ):
            if value is None and alternatives:
                raise misconfigured(f"{self.name} gave no value for the token {self.vocabulary.spell(token)!r}.")
            # The map has the token itself too, after those that are more likely.
            best = sorted((others or {}).items(), key=lambda pair: -pair[1])[:alternatives]
            top = {int(name.removeprefix("token_id:")): other for name, other in best}
            if len(top) < min(alternatives, self.vocabulary.size) and self._inexact:
                raise misconfigured(f"{self.name} lists too few alternatives. Lower --alternatives.")
            scored.append(Scored(token, math.nan if value is None else value, top))
        return scored

    async def _post(self, path: str, body: Json) -> Json:
        try:
            reply = await self._asker.ask(path, {"model": self._described["id"], **body})
        except LogparityError as error:
            raise (error if error.status is None else at(self.name, error)) from None
        self._inexact.update(reply.get("logparity", {}).get("inexact", ()))
        return reply


async def _fetch_model(asker: Asker) -> _Model:
    if (name := asker.connection.address.model) is None:  # only a reply names the default model
        name = (await asker.ask(paths.COMPLETIONS, {"prompt": "a", "max_tokens": 0}))["model"]
    query = "?" + urlencode({"model": name})
    (described,) = (await asker.ask(paths.CAPABILITIES + query))["models"]
    listed = (await asker.ask(paths.VOCABULARY + query))["tokens"]
    bodies = ({"model": name, "prompt": "a", "add_special_tokens": adds} for adds in (True, False))
    whole, bare = [(await asker.ask(paths.TOKENIZE, body))["tokens"] for body in bodies]
    start = whole[: whole.index(bare[0])] if bare and bare[0] in whole else []
    vocabulary = _vocabulary_of(listed)
    names = (vocabulary.literal(token).decode(errors="ignore").strip() for token in vocabulary.special)
    return _Model(described, vocabulary, re.compile("|".join(map(re.escape, filter(None, names))) or "(?!)"), start)


def _vocabulary_of(listed: list[Json]) -> Vocabulary:
    def piece(token: Json) -> bytes | None:
        if token["bytes"] is not None:
            return bytes(token["bytes"])
        return None if token["token"] == f"token_id:{token['id']}" else token["token"].encode()

    return Vocabulary([piece(token) for token in listed], [token["id"] for token in listed if token["special"]])
