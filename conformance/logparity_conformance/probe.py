"""One server under test. Cases share its replies, so a request that several of them need is sent once."""

import json
from typing import Any

from logparity_conformance.prompts import Prompt, Prompts
from logparity_conformance.replies import Reply, read_document, read_reply, reading
from logparity_conformance.verdicts import CannotRun, Finding, Inconclusive, Malformed, Refused, quoted
from logparity_conformance.wire import CHAT, COMPLETIONS, Exchange, Json, Wire

ALTERNATIVES = 5  # the lowest default limit among common servers
LENGTH = 10


class Probe:
    def __init__(self, wire: Wire, model: str, seed: int) -> None:
        self.model = model
        self.seed = seed
        self.prompts = Prompts(seed)
        self.without_thought: Json = {}  # fields that have a thinking model answer at once
        self._wire = wire
        self._exchanges: dict[str, Exchange] = {}
        self._chats: bool | None = None

    async def send(self, path: str, body: Json | None = None, *, fresh: bool = False) -> Exchange:
        """A field set to None is left out."""
        if body is not None:
            body = {"model": self.model} | {name: value for name, value in body.items() if value is not None}
        key = json.dumps([path, body], sort_keys=True)
        if fresh or key not in self._exchanges:
            exchange = await self._wire.send(path, body)
            self._exchanges.setdefault(key, exchange)
            return exchange
        return self._exchanges[key]

    async def again(self, reply: Reply) -> Reply:
        return read_reply(await self.send(reply.exchange.path, reply.exchange.body, fresh=True))

    async def chat(
        self, prompt: Prompt | None = None, k: int | None = ALTERNATIVES, *, may_think: bool = False, **fields: Any
    ) -> Reply:
        """Greedy, ten tokens, five alternatives and no thought, unless told otherwise. With `k` None, no logprobs."""
        messages = (prompt or self.prompts.story).messages
        asked = {"messages": messages, "logprobs": None if k is None else True, "top_logprobs": k}
        return await self._generate(CHAT, asked | ({} if may_think else self.without_thought) | fields)

    async def complete(
        self, prompt: Prompt | str | list[Any] | None = None, k: int | None = ALTERNATIVES, **fields: Any
    ) -> Reply:
        prompt = prompt or self.prompts.story
        asked = {"prompt": prompt.text if isinstance(prompt, Prompt) else prompt, "logprobs": k}
        return await self._generate(COMPLETIONS, asked | fields)

    async def ask(
        self, prompt: Prompt | None = None, k: int | None = ALTERNATIVES, *, may_think: bool = False, **fields: Any
    ) -> Reply:
        """On the chat route, or on completions where only that gives logprobs."""
        if await self.chats():
            return await self.chat(prompt, k, may_think=may_think, **fields)
        return await self.complete(prompt, k, **fields)

    async def chats(self) -> bool:
        """Settled once, so that all compared replies come from one route."""
        if self._chats is None:
            try:
                _ = (await self.chat()).entries
                self._chats = True
            except Finding as chat_failure:
                try:
                    _ = (await self.complete()).entries
                except Finding:
                    raise chat_failure from None
                self._chats = False
        return self._chats

    async def story(self) -> Reply:
        """The plain reply that most cases vary or compare with."""
        return long_enough(await self.ask(), 1)

    async def _generate(self, path: str, fields: Json) -> Reply:
        body: Json = {"max_tokens": LENGTH, "temperature": 0} | fields
        if body["temperature"]:
            body.setdefault("seed", self.seed)
        return read_reply(await self.send(path, body))


def long_enough(reply: Reply, count: int) -> Reply:
    if len(reply.entries) < count:
        raise Inconclusive(f"The model wrote {len(reply.entries)} tokens, and the case needs {count}.", reply)
    return reply


async def find_model(wire: Wire) -> str:
    """The model that was named, or the only one. Picking among several could make a server load one."""
    if wire.target.model:
        return wire.target.model
    exchange = await wire.send("/v1/models")
    try:
        with reading(exchange):
            served = [str(listing["id"]) for listing in read_document(exchange)["data"]]
    except (Refused, Malformed) as failure:
        raise CannotRun(f"There is no list of models; check the URL, or name the model. {failure.detail}") from None
    if len(served) != 1:
        raise CannotRun(f"The server lists {len(served)} models, so one must be named: {quoted(served, 400)}")
    return served[0]
