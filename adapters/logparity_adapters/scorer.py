"""Hands scoring to another server or to the engine, once it has shown that it holds the upstream's model."""

import statistics
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from logparity_adapters.common import probes
from logparity_contract.backend import Backend, Caller, Chunks, Job, Model, ModelInfo
from logparity_contract.entries import Entry
from logparity_contract.errors import SetupError, Unsupported
from logparity_contract.prompt import Prompt

_TEXTS = ("The committee met on Tuesday to discuss", "def parse(line):\n    fields =", "In 1869, the chemist")
_TOKENS, _ALTERNATIVES = 6, 5
# Mean differences in nats. Between float32 runs it is below 0.001 and with a float16 cache 0.003; Q8_0 gives 0.08.
_ALWAYS_NOISE = 0.01
_NOISE_FACTOR = 2
_ANOTHER_MODEL = 1.5


class Delegating(Backend):
    """The upstream, with the scorer behind its default model."""

    def __init__(
        self,
        backend: Backend,
        connect: Callable[[ModelInfo, Caller], Awaitable[Backend]],
        label: str,
        model: str | None,
    ) -> None:
        self._backend = backend
        self._connect = connect
        self._label = label
        self._model = model

    async def probe(self, info: ModelInfo, caller: Caller) -> Model:
        model, served = await self._backend.probe(info, caller), await self.list_models(caller)
        default = self.resolve(self._model, served) if self._model else served[0]
        if default is None or default.base != info.base:
            return model
        scoring_backend = await self._connect(info, caller)
        offered = await scoring_backend.list_models(caller)
        chosen = scoring_backend.resolve(info.name, offered) or offered[0]
        scorer = await scoring_backend.probe(chosen, replace(caller, model=chosen.name))
        delegated = _Delegated(model, scorer, info.name, chosen.name)
        await delegated.verify(self._label, caller)
        return (
            delegated if model.profile.scoring is None or model.profile.scoring.limit or delegated.is_exact else model
        )

    async def list_models(self, caller: Caller) -> list[ModelInfo]:
        return await self._backend.list_models(caller)

    def resolve(self, name: str, served: Sequence[ModelInfo]) -> ModelInfo | None:
        return self._backend.resolve(name, served)

    async def check_key(self, caller: Caller) -> None:
        await self._backend.check_key(caller)

    async def forward(self, path: str, body: bytes, caller: Caller) -> bytes:
        return await self._backend.forward(path, body, caller)

    def forward_stream(self, path: str, body: bytes, caller: Caller) -> AsyncGenerator[list[bytes], None]:
        return self._backend.forward_stream(path, body, caller)

    async def relay(self, path: str, body: bytes, caller: Caller) -> bytes:
        return await self._backend.relay(path, body, caller)

    def relay_stream(self, path: str, body: bytes, caller: Caller) -> AsyncGenerator[list[bytes], None]:
        return self._backend.relay_stream(path, body, caller)


class _Delegated(Model):
    def __init__(self, upstream: Model, scorer: Model, served_name: str, scorer_name: str) -> None:
        self.vocabulary = upstream.vocabulary
        self.tokenizer_info = upstream.tokenizer_info
        self.end_tokens = upstream.end_tokens
        self.origin = upstream.origin
        self.is_exact = False
        self._upstream = upstream
        self._scorer = scorer
        self._served_name = served_name
        self._scorer_name = scorer_name

    async def verify(self, label: str, caller: Caller) -> None:
        own, other = self._upstream.profile, self._scorer.profile
        if other.scoring is None or other.scoring.limit:
            raise SetupError(f"The scorer is {other.backend}, which cannot score every token itself. Check --scorer.")
        if not own.knows_prompts:
            raise SetupError(
                "How the upstream splits text is unknown, so its tokens cannot be scored. Pass --tokenizer."
            )
        theirs = self._scorer.vocabulary
        shared = range(min(self.vocabulary.size, theirs.size))
        if any(self.vocabulary.literal(t) != theirs.literal(t) for t in shared if not theirs.is_special(t)):
            raise SetupError("The scorer's vocabulary is not the upstream's. Check --scorer and --scorer-model.")
        gap, noise = await self._compare(caller)
        if gap > _ANOTHER_MODEL:
            raise SetupError(f"The scorer holds another model: values differ by {gap:.2f} on average. Check --scorer.")
        self.is_exact = gap <= max(_ALWAYS_NOISE, _NOISE_FACTOR * noise)
        scoring = replace(
            other.scoring,
            while_generating=False,
            longest=other.scoring.longest or other.context_length,
            delegate=label,
            exact=self.is_exact,
        )
        mended = {"V1", "V2", "V3", "L3", "C5", "B1", "S1"} if self.is_exact else set()
        limits = {clause: text for clause, text in own.limits.items() if clause not in mended}
        self.profile = replace(own, scoring=scoring, limits=limits)

    async def _compare(self, caller: Caller) -> tuple[float, float]:
        """How far the scorer is from the upstream, and the upstream from itself when it reads its text in one go."""
        gaps, noises = [], []
        count = min(_ALTERNATIVES, self._upstream.profile.max_alternatives)
        for text in _TEXTS:
            prompt = await self.encode(text, caller)
            entries = await probes.generate_entries(self._upstream, prompt, {"max_tokens": _TOKENS}, count, caller)
            tokens = [*prompt.ids, *(entry.id for entry in entries)]
            positions = range(len(prompt.ids), len(tokens))
            scored = await self.score(tokens, positions, 4 * _ALTERNATIVES, caller)
            gaps += [gap for pair in zip(entries, scored, strict=True) for gap in _differences(*pair)]
            for known in (len(entries) - 1, 1):
                await self._step((await self.encode("Something else", caller)).ids, count, caller)  # evicts the cache
                again = await self._step(tokens[: len(prompt.ids) + known], count, caller)
                noises += [noise for entry in again for noise in _differences(entry, entries[known])]
        if not gaps:
            raise SetupError("The upstream gives no values to check the scorer against. Leave out --scorer.")
        return statistics.fmean(gaps), statistics.fmean(noises or [0.0])

    async def _step(self, ids: Sequence[int], count: int, caller: Caller) -> list[Entry]:
        try:
            prompt = Prompt.from_ids(ids, self.vocabulary)
            return await probes.generate_entries(self._upstream, prompt, {"max_tokens": 1}, count, caller)
        except Unsupported:  # no text gives this prefix
            return []

    async def encode(self, text: str, caller: Caller, *, add_special_tokens: bool = True) -> Prompt:
        return await self._upstream.encode(text, caller, add_special_tokens=add_special_tokens)

    async def encode_chat(self, fields: Mapping[str, Any], caller: Caller) -> Prompt:
        return await self._upstream.encode_chat(fields, caller)

    def generate(self, prompt: Prompt, job: Job, caller: Caller) -> Chunks:
        return self._upstream.generate(prompt, job, caller)

    def chat(self, job: Job, caller: Caller) -> Chunks:
        return self._upstream.chat(job, caller)

    async def split(self, texts: Sequence[str], caller: Caller) -> list[list[int]]:
        return await self._upstream.split(texts, caller)

    def scoring_cost(self, length: int, first: int) -> int:
        return self._scorer.scoring_cost(length, first)

    async def score(
        self, tokens: Sequence[int], positions: Sequence[int], alternatives: int, caller: Caller
    ) -> list[Entry]:
        with self._visiting(caller, tokens) as visitor:
            count = min(alternatives, self._scorer.profile.max_alternatives)
            return await self._scorer.score(tokens, positions, count, visitor)

    async def score_branches(
        self, context: Sequence[int], branches: Sequence[Sequence[int]], alternatives: int, caller: Caller
    ) -> list[list[Entry]]:
        with self._visiting(caller, [*context, *(token for branch in branches for token in branch)]) as visitor:
            return await self._scorer.score_branches(context, branches, alternatives, visitor)

    @contextmanager
    def _visiting(self, caller: Caller, tokens: Sequence[int]) -> Iterator[Caller]:
        """The caller as the scorer knows it. Its calls count against the same budget."""
        if caller.model != self._served_name or "lora_path" in caller.identity:
            raise Unsupported("F6", "The scorer holds only the default model", "Use that one", param="model")
        self._scorer.vocabulary.check(tokens, "prompt")
        visitor, before = replace(caller, model=self._scorer_name, _weights=None), caller.calls
        try:
            yield visitor
        finally:
            caller.calls += visitor.calls - before


def _differences(entry: Entry, other: Entry) -> list[float]:
    """For each of the entry's alternatives. One that the other lacks is at most as likely as the other's last."""
    values, floor = dict(other.top), min((value for _, value in other.top), default=None)
    if floor is None:
        return []
    return [abs(value - values[token]) if token in values else max(0.0, value - floor) for token, value in entry.top]
