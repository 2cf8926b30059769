"""One model behind a proxy, in token ids."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import httpx
import orjson

from logparity._client.clients import read_reply
from logparity._results import LogparityError, may_pass
from logparity_contract import paths
from logparity_contract.entries import Json
from logparity_contract.prompt import shared_length
from logparity_contract.vocabulary import Vocabulary

_PAUSES = (0.5, 2, 8)  # seconds before each retry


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


class Side:
    def __init__(self, name: str, http: httpx.AsyncClient, described: Json, vocabulary: Vocabulary) -> None:
        self.name = name
        self.vocabulary = vocabulary
        self.context_length: int = described["context_length"]
        self.start: list[int] = []  # what the tokenizer puts before every text
        self.dtype: str | None = None  # known where the model runs here
        self._http = http
        self._described = described
        self._inexact: set[str] = set()

    @classmethod
    async def meet(cls, name: str, http: httpx.AsyncClient, model: str | None) -> "Side":
        if model is None:  # only a reply names the default model
            model = (await _ask(http, "POST", paths.COMPLETIONS, json={"prompt": "a", "max_tokens": 0}))["model"]
        (described,) = (await _ask(http, "GET", paths.CAPABILITIES, params={"model": model}))["models"]
        listed = (await _ask(http, "GET", paths.VOCABULARY, params={"model": model}))["tokens"]
        side = cls(name, http, described, _vocabulary_of(listed))
        whole, bare = [await side.tokenize({"prompt": "a", "add_special_tokens": adds}) for adds in (True, False)]
        if bare and bare[0] in whole:
            side.start = whole[: whole.index(bare[0])]
        return side

    def describe(self) -> Json:
        return {
            "source": self.name,
            "model": self._described["id"],
            "backend": self._described["backend"],
            "backend_version": self._described["backend_version"],
            "dtype": self.dtype,
            "inexact": sorted(self._inexact),
        }

    def text_of(self, ids: Sequence[int]) -> str:
        return b"".join(map(self.vocabulary.literal, ids)).decode(errors="replace")

    def start_of(self, ids: Sequence[int]) -> list[int]:
        """The start tokens that `ids` open with."""
        return self.start[: shared_length(self.start, ids)]

    async def tokenize(self, given: Json) -> list[int]:
        return list((await self._post(paths.TOKENIZE, given))["tokens"])

    async def reply(self, ids: Sequence[int], max_tokens: int) -> list[int]:
        """Greedy, so that a run can be repeated."""
        asked = {"prompt": ids, "max_tokens": max_tokens, "temperature": 0, "return_token_ids": True}
        return list((await self._post(paths.COMPLETIONS, asked))["choices"][0]["token_ids"])

    async def score(self, ids: Sequence[int], first: int, alternatives: int) -> list[Scored]:
        """`ids[first:]`, in one request. `echo` spares the calls that `prompt_logprobs` would spend on ranks."""
        asked = {"echo": True, "max_tokens": 0, "logprobs": alternatives, "return_tokens_as_token_ids": True}
        listed = (await self._post(paths.COMPLETIONS, {"prompt": ids, **asked}))["choices"][0]["logprobs"]
        scored = []
        for token, value, others in zip(
            ids[first:], listed["token_logprobs"][first:], listed["top_logprobs"][first:], strict=True
        ):
            if value is None:
                raise LogparityError(f"{self.name} gave no value for the token {self.vocabulary.spell(token)!r}.")
            # The map has the token itself too, after those that are more likely.
            best = sorted(others.items(), key=lambda pair: -pair[1])[:alternatives]
            top = {int(name.removeprefix("token_id:")): other for name, other in best}
            if len(top) < min(alternatives, self.vocabulary.size) and self._inexact:
                raise LogparityError(f"{self.name} lists too few alternatives. Lower --alternatives.")
            scored.append(Scored(token, value, top))
        return scored

    async def _post(self, path: str, body: Json) -> Json:
        content = orjson.dumps({"model": self._described["id"], **body})
        try:
            reply = await _ask(self._http, "POST", path, content=content, headers={"content-type": "application/json"})
        except LogparityError as error:
            raise LogparityError(f"{self.name}: {error.message}", status=error.status, code=error.code) from None
        self._inexact.update(reply.get("logparity", {}).get("inexact", ()))
        return reply


async def _ask(http: httpx.AsyncClient, method: str, path: str, **details: Any) -> Json:
    pauses = iter(_PAUSES)
    while True:
        try:
            return read_reply(await http.request(method, path, **details))
        except httpx.HTTPError as error:
            failure = LogparityError(f"It did not answer ({type(error).__name__}).")
        except LogparityError as error:
            failure = error
        if not may_pass(failure) or (pause := next(pauses, None)) is None:
            raise failure
        await asyncio.sleep(pause)


def _vocabulary_of(listed: list[Json]) -> Vocabulary:
    def piece(token: Json) -> bytes | None:
        if token["bytes"] is not None:
            return bytes(token["bytes"])
        return None if token["token"] == f"token_id:{token['id']}" else token["token"].encode()

    return Vocabulary([piece(token) for token in listed], [token["id"] for token in listed if token["special"]])
