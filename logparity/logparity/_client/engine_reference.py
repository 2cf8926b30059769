"""The bundled engine as the checker's reference. It is called directly, so no part of the proxy stands between."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from logparity_adapters import registry
from logparity_adapters.options import EngineOptions
from logparity_conformance.entries import Entry, Token
from logparity_conformance.reference import DEPTH
from logparity_conformance.verdicts import CannotRun, UsageError
from logparity_conformance.wire import Json
from logparity_contract.backend import Model
from logparity_contract.caller import Caller
from logparity_contract.errors import ApiError, SetupError

# A GPU on this machine may belong to the server under test, which must not lose memory to its check.
_OPTIONS = EngineOptions(device="cpu", dtype="float32", cache_tokens=2048)


class EngineReference:
    def __init__(self, name: str, model: Model) -> None:
        self.name = name
        self._model = model

    @classmethod
    async def load(cls, name: str) -> "EngineReference":
        try:
            registry.require_engine()
        except SetupError:
            raise UsageError(
                '--reference MODEL needs the `engine` extra: run pip install ".[engine]" in a logparity checkout. '
                "Or give the URL of a server that you trust."
            ) from None
        try:
            backend = await asyncio.to_thread(registry.load_engine, name, None, _OPTIONS)
            (info,) = await backend.list_models(Caller())
            return cls(name, await backend.probe(info, Caller()))
        except SetupError as error:
            raise UsageError(
                f"{error.problem} Check --reference." if error.param == "model" else error.message
            ) from None

    async def chat_ids(self, messages: list[Json]) -> list[int]:
        with _as_finding():
            return list((await self._model.driver.encode_chat({"messages": messages}, Caller())).ids)

    async def text_ids(self, text: str, *, special_tokens: bool) -> list[int]:
        with _as_finding():
            return list((await self._model.driver.encode(text, Caller(), add_special_tokens=special_tokens)).ids)

    async def score(self, ids: list[int], first: int) -> list[Entry]:
        if len(ids) > self._model.profile.context_length:
            raise CannotRun(f"The reference cannot read {len(ids)} tokens.")
        with _as_finding():
            scored = await self._model.driver.score(ids, range(first, len(ids)), DEPTH, Caller())
        return [
            Entry(self._token(entry.id, entry.logprob), tuple(self._token(*pair) for pair in entry.top))
            for entry in scored
        ]

    def _token(self, token: int, logprob: float | None) -> Token:
        vocabulary = self._model.vocabulary
        return Token(vocabulary.spell(token), float("nan") if logprob is None else logprob, vocabulary.own_bytes(token))


@contextmanager
def _as_finding() -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        raise CannotRun(f"The reference failed: {error.message}") from None
