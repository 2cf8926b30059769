"""A model that is trusted to score given tokens, and the form of it that is another server."""

from typing import Protocol

from logparity_conformance.entries import Entry
from logparity_conformance.probe import Probe
from logparity_conformance.replies import read_document, reading
from logparity_conformance.verdicts import CannotRun, Refused
from logparity_conformance.wire import Json

DEPTH = 20  # alternatives, enough to find the server's five among them


class Reference(Protocol):
    name: str

    async def chat_ids(self, messages: list[Json]) -> list[int]:
        """The prompt that the model's chat template makes."""

    async def text_ids(self, text: str, *, special_tokens: bool) -> list[int]: ...

    async def score(self, ids: list[int], first: int) -> list[Entry]:
        """Raw entries for `ids[first:]`, each with `DEPTH` alternatives."""


class ServerReference:
    """Needs /tokenize and echo of ids, as vLLM has them and the proxy gives them to other servers."""

    def __init__(self, probe: Probe, name: str) -> None:
        self.name = name
        self._probe = probe

    async def chat_ids(self, messages: list[Json]) -> list[int]:
        return await self._tokenize({"messages": messages})

    async def text_ids(self, text: str, *, special_tokens: bool) -> list[int]:
        return await self._tokenize({"prompt": text, "add_special_tokens": special_tokens})

    async def score(self, ids: list[int], first: int) -> list[Entry]:
        try:
            reply = await self._probe.complete(ids, DEPTH, echo=True, max_tokens=1)
        except Refused as refusal:
            raise _unfit(f"It refuses to score tokens. {refusal.detail}") from None
        if len(reply.choice.entries) not in (len(ids), len(ids) + 1):
            raise _unfit(f"Its echo has {len(reply.choice.entries)} entries for {len(ids)} tokens.")
        return reply.choice.entries[first : len(ids)]

    async def _tokenize(self, body: Json) -> list[int]:
        exchange = await self._probe.send("/tokenize", body)
        try:
            with reading(exchange):
                ids = [int(token) for token in read_document(exchange)["tokens"]]
        except (Refused, CannotRun) as failure:
            raise _unfit(f"It does not tokenize. {failure.detail}") from None
        if not ids:
            raise _unfit("Its /tokenize gives no tokens.")
        return ids


def _unfit(problem: str) -> CannotRun:
    return CannotRun(f"The reference cannot be used; `logparity serve` in front of it may repair that. {problem}")
