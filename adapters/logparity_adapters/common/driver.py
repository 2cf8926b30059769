"""The bases of drivers. A driver never changes: a probe that learns something makes a new one with `replace`."""

from abc import abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from logparity_adapters.common.probes import applies_bias
from logparity_adapters.common.trie import Walker
from logparity_adapters.common.witness import TextWitness
from logparity_adapters.formats.finding import Evidence, Findings, probe_format
from logparity_adapters.tokenizing.files import public_name
from logparity_adapters.tokenizing.tokenizer import Tokenizer
from logparity_contract.backend import Detail, Driver, Job, Model, Signature
from logparity_contract.caller import Caller
from logparity_contract.entries import NO_ALTERNATIVES, Alternatives, Entry, Json, measured
from logparity_contract.errors import Drift
from logparity_contract.profile import Profile
from logparity_contract.prompt import Prompt
from logparity_contract.sampling import NEUTRAL_SAMPLING, SamplingSetting, View
from logparity_contract.vocabulary import Vocabulary


class ServerDriver(Driver):
    """Scores options by walking their trie, a call for each branch point and each chain."""

    calls_at_once: ClassVar[int] = 32  # one where only a call that follows another finds its prefix cached

    @abstractmethod
    async def score_next(
        self, prefix: Sequence[int], tokens: Sequence[int], alternatives: int, caller: Caller
    ) -> list[Entry]:
        """A raw entry for each of `tokens` as the one after `prefix`."""

    async def score_branches(
        self, context: Sequence[int], branches: Sequence[Sequence[int]], alternatives: int, caller: Caller
    ) -> list[list[Entry]]:
        walker = Walker(
            siblings=lambda prefix, tokens: self.score_next(prefix, tokens, alternatives, caller),
            chain=lambda tokens, positions: self.score(tokens, positions, alternatives, caller),
            at_once=self.calls_at_once,
        )
        return await walker.score(context, branches)

    async def score_each_next(
        self, prefix: Sequence[int], tokens: Sequence[int], alternatives: int, caller: Caller, *, listed: int
    ) -> list[Entry]:
        """`score_next` by way of `score`. Tokens among the `listed` best cost no call of their own."""
        (first,) = await self.score([*prefix, tokens[0]], [len(prefix)], listed, caller)
        values = dict(first.top) | {first.id: first.logprob}
        for token in tokens:
            if token not in values:
                (entry,) = await self.score([*prefix, token], [len(prefix)], 0, caller)
                values[token] = entry.logprob
        return [measured(token, values[token], first.top, alternatives) for token in tokens]


@dataclass(frozen=True, kw_only=True)
class TokenizingDriver(Driver):
    """Splits text with a tokenizer of its own."""

    tokenizer: Tokenizer
    end_tokens: frozenset[int] = frozenset()
    has_true_text: bool = False  # whether the server's text for its ids can check them

    @property
    def vocabulary(self) -> Vocabulary:
        return self.tokenizer.vocabulary

    def witness_after(self, prompt: Sequence[int]) -> TextWitness:
        return TextWitness(self.vocabulary, prompt, is_telling=self.has_true_text)

    async def with_witness(self, caller: Caller) -> Self:
        """Just after the tokenizer has been matched, other text shows only that something in between rewrites it."""
        checking = replace(self, has_true_text=True)
        try:
            await applies_bias(checking, caller)  # which asks for an ordinary token
        except Drift:
            return self
        return checking

    def as_model(
        self,
        profile: Profile,
        *,
        origin: str | None = None,
        signature: Signature | None = None,
        tokenizes: bool = False,
    ) -> Model:
        """Unless the server says otherwise, the model is the one whose tokenizer this is.

        `tokenizes` says that it has a route for that. By any other, a check would put a caller's text in its cache.
        """
        model = Model(
            driver=self,
            profile=profile,
            vocabulary=self.vocabulary,
            tokenizer_info=self.tokenizer.info,
            end_tokens=self.end_tokens,
            origin=origin or public_name(self.tokenizer.source),
            signature=signature,
        )
        return replace(model, check_next_texts=self.tokenizer.check_next_texts) if tokenizes else model

    async def find_format(self, on_server: Callable[[Json], Awaitable[str | None]] | None = None) -> Findings:
        evidence = Evidence(
            source=self.tokenizer.info["chat_template"] or "",
            vocabulary=self.vocabulary,
            end_tokens=self.end_tokens,
            declared=self.tokenizer.declared_format,
        )
        return await probe_format(self.tokenizer.template, evidence, on_server)

    async def encode(self, text: str, caller: Caller, *, add_special_tokens: bool = True) -> Prompt:
        return await self.tokenizer.encode(text, caller, add_special_tokens=add_special_tokens)

    async def encode_chat(self, fields: Mapping[str, Any], caller: Caller) -> Prompt:
        return await self.tokenizer.encode_chat(fields, caller)

    async def prompt_text(self, fields: Json, caller: Caller) -> str:
        return (await self.encode_chat(fields, caller)).text

    async def split(self, texts: Sequence[str], caller: Caller) -> list[list[int]]:
        return await self.tokenizer.split_all(texts, caller)

    async def next_best(
        self, prefix: Sequence[int], count: int, temperature: float | None, caller: Caller
    ) -> Alternatives:
        """From one generated token. Values are raw at temperature 0, whatever else they would show."""
        fields = {**NEUTRAL_SAMPLING, **caller.identity, "temperature": temperature or 0, "max_tokens": 1}
        view = View(SamplingSetting.TEMPERATURE) if temperature else View()
        job = Job(fields=fields, alternatives=count, detail=Detail.TOKENS, view=view)
        async with aclosing(self.generate(Prompt.from_ids(prefix, self.vocabulary), job, caller)) as chunks:
            entries = [entry async for chunk in chunks for entry in chunk.entries]
        return entries[0].top if entries else NO_ALTERNATIVES
