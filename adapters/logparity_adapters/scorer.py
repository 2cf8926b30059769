"""Hands scoring to another server or to the engine, once it has shown that it holds the upstream's model."""

import statistics
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from logparity_adapters.common import probes
from logparity_contract.backend import Backend, Chunks, Driver, Job, Model, ModelInfo
from logparity_contract.caller import Caller
from logparity_contract.clauses import Clause, Repair
from logparity_contract.entries import Alternatives, Entry, Json
from logparity_contract.errors import SetupError, Unsupported
from logparity_contract.profile import Profile, Scoring
from logparity_contract.prompt import Prompt

_TEXTS = ("The committee met on Tuesday to discuss", "def parse(line):\n    fields =", "In 1869, the chemist")
_TOKENS, _ALTERNATIVES = 6, 5
# Mean differences in nats. Between float32 runs it is below 0.001 and with a float16 cache 0.003; Q8_0 gives 0.08.
_ALWAYS_NOISE = 0.01
_NOISE_FACTOR = 2
_ANOTHER_MODEL = 1.5
_MENDED = {Clause.V1, Clause.V2, Clause.V3, Clause.L3, Clause.C5, Clause.B1, Clause.S1}


class Delegating(Backend):
    """The upstream, with the scorer behind its default model."""

    def __init__(
        self,
        backend: Backend,
        connect: Callable[[ModelInfo, Caller], Awaitable[Backend]],
        delegate: Repair,
        model: str | None,
    ) -> None:
        self._backend = backend
        self._connect = connect
        self._delegate = delegate
        self._model = model
        self._scorer: Backend | None = None
        self.relay = backend.relay
        self.may_store_responses = backend.may_store_responses

    @property
    def kind(self) -> str:
        return self._backend.kind

    @property
    def fault(self) -> str | None:
        return self._scorer.fault if self._scorer else None

    async def probe(self, info: ModelInfo, caller: Caller) -> Model:
        model, served = await self._backend.probe(info, caller), await self.list_models(caller)
        self.may_store_responses = self._backend.may_store_responses  # a probe may have shown that it does not
        default = self.resolve(self._model, served) if self._model else served[0]
        if default is None or default.base != info.base:
            return model
        self._scorer = scoring_backend = await self._connect(info, caller)
        offered = await scoring_backend.list_models(caller)
        chosen = scoring_backend.resolve(info.name, offered) or offered[0]
        scorer = await scoring_backend.probe(chosen, replace(caller, model=chosen.name))
        scoring = _check_fits(model, scorer)
        driver = _DelegatingDriver(upstream=model, scorer=scorer, served_name=info.name, scorer_name=chosen.name)
        is_exact = await _agrees(driver, caller)
        scores_everything = model.profile.scoring is not None and not model.profile.scoring.limit
        if scores_everything and not is_exact:
            return model
        scoring = replace(
            scoring,
            while_generating=False,
            longest=scoring.longest or scorer.profile.context_length,
            delegate=self._delegate,
            exact=is_exact,
        )
        return replace(model, driver=driver, profile=_with_scoring(model.profile, scoring, scorer.profile))

    async def list_models(self, caller: Caller) -> list[ModelInfo]:
        return await self._backend.list_models(caller)

    def resolve(self, name: str, served: Sequence[ModelInfo]) -> ModelInfo | None:
        return self._backend.resolve(name, served)

    async def discover(self, name: str, caller: Caller) -> None:
        await self._backend.discover(name, caller)

    async def check_key(self, caller: Caller) -> None:
        await self._backend.check_key(caller)

    async def forward(self, path: str, body: bytes, caller: Caller) -> bytes | bytearray:
        return await self._backend.forward(path, body, caller)

    def forward_stream(self, path: str, body: bytes, caller: Caller) -> AsyncGenerator[list[bytes], None]:
        return self._backend.forward_stream(path, body, caller)


@dataclass(frozen=True, kw_only=True)
class _DelegatingDriver(Driver):
    upstream: Model
    scorer: Model
    served_name: str
    scorer_name: str

    async def encode(self, text: str, caller: Caller, *, add_special_tokens: bool = True) -> Prompt:
        return await self.upstream.driver.encode(text, caller, add_special_tokens=add_special_tokens)

    async def encode_chat(self, fields: Mapping[str, Any], caller: Caller) -> Prompt:
        return await self.upstream.driver.encode_chat(fields, caller)

    def generate(self, prompt: Prompt, job: Job, caller: Caller) -> Chunks:
        return self.upstream.driver.generate(prompt, job, caller)

    def chat(self, job: Job, caller: Caller) -> Chunks:
        return self.upstream.driver.chat(job, caller)

    async def note_weights(self, caller: Caller) -> None:
        await self.upstream.driver.note_weights(caller)

    async def split(self, texts: Sequence[str], caller: Caller) -> list[list[int]]:
        return await self.upstream.driver.split(texts, caller)

    async def read_calls(
        self, fields: Mapping[str, Any], text: str, caller: Caller, *, is_whole: bool
    ) -> list[Json] | None:
        return await self.upstream.driver.read_calls(fields, text, caller, is_whole=is_whole)

    def cautious(self) -> Driver:
        return replace(self, upstream=replace(self.upstream, driver=self.upstream.driver.cautious()))

    async def score(
        self, tokens: Sequence[int], positions: Sequence[int], alternatives: int, caller: Caller
    ) -> list[Entry]:
        with self._visiting(caller, tokens) as visitor:
            return await self.scorer.driver.score(tokens, positions, self._capped(alternatives), visitor)

    async def rescore(
        self, tokens: Sequence[int], positions: Sequence[int], alternatives: int, caller: Caller
    ) -> list[Entry]:
        with self._visiting(caller, tokens) as visitor:
            return await self.scorer.driver.rescore(tokens, positions, self._capped(alternatives), visitor)

    async def score_with_ranks(
        self, tokens: Sequence[int], positions: Sequence[int], alternatives: int, caller: Caller
    ) -> list[Entry]:
        with self._visiting(caller, tokens) as visitor:
            return await self.scorer.driver.score_with_ranks(tokens, positions, self._capped(alternatives), visitor)

    async def next_best(
        self, prefix: Sequence[int], count: int, temperature: float | None, caller: Caller
    ) -> Alternatives:
        with self._visiting(caller, prefix) as visitor:
            return await self.scorer.driver.next_best(prefix, count, temperature, visitor)

    async def score_branches(
        self, context: Sequence[int], branches: Sequence[Sequence[int]], alternatives: int, caller: Caller
    ) -> list[list[Entry]]:
        with self._visiting(caller, [*context, *(token for branch in branches for token in branch)]) as visitor:
            return await self.scorer.driver.score_branches(context, branches, alternatives, visitor)

    def _capped(self, alternatives: int) -> int:
        return min(alternatives, self.scorer.profile.logprobs.max_alternatives)

    @contextmanager
    def _visiting(self, caller: Caller, tokens: Sequence[int]) -> Iterator[Caller]:
        """The caller as the scorer knows it. Its calls count against the same budget."""
        if caller.model != self.served_name or "lora_path" in caller.identity:
            raise Unsupported(Clause.F6, "The scorer holds only the default model", "Use that one", param="model")
        self.scorer.vocabulary.check(tokens, "prompt")
        # It has not generated the reply, so its cache would not make steps cheap.
        visitor = replace(caller, model=self.scorer_name, weights=None, reply_headers={}, spare_calls=0)
        before = caller.calls
        try:
            yield visitor
        finally:
            caller.calls += visitor.calls - before


def _check_fits(upstream: Model, scorer: Model) -> Scoring:
    """How the scorer scores, if it can stand in for the upstream at all."""
    backend, scoring = scorer.profile.backend, scorer.profile.scoring
    if scoring is None or scoring.limit:
        raise SetupError(f"The scorer is {backend}, which cannot score every token itself. Check --scorer.")
    if not upstream.profile.tokens.knows_prompts:
        raise SetupError("How the upstream splits text is unknown, so its tokens cannot be scored. Pass --tokenizer.")
    ours, theirs = upstream.vocabulary, scorer.vocabulary
    ordinary = (token for token in range(min(ours.size, theirs.size)) if not theirs.is_special(token))
    if any(ours.literal(token) != theirs.literal(token) for token in ordinary):
        raise SetupError("The scorer's vocabulary is not the upstream's. Check --scorer and --scorer-model.")
    return scoring


def _with_scoring(profile: Profile, scoring: Scoring, scorer: Profile) -> Profile:
    if not scoring.exact:
        return replace(profile, scoring=scoring)
    logprobs = profile.logprobs
    # A raw list that is too short is rescored. Nothing would fill up one of another meaning.
    if not any(view.shows for view in logprobs.views):
        longest = max(logprobs.max_alternatives, scorer.logprobs.usual_alternatives)
        logprobs = replace(logprobs, max_alternatives=longest)
    limits = {clause: text for clause, text in profile.notes.limits.items() if clause not in _MENDED}
    return replace(profile, scoring=scoring, logprobs=logprobs, notes=replace(profile.notes, limits=limits))


async def _agrees(driver: _DelegatingDriver, caller: Caller) -> bool:
    """Whether the scorer is about as near to the upstream as that is to itself, when it reads its text in one go."""
    gaps, noises = [], []
    for text in _TEXTS:
        prompt = await driver.encode(text, caller)
        entries = await _generate(driver.upstream, prompt, _TOKENS, caller)
        tokens = [*prompt.ids, *(entry.id for entry in entries)]
        scored = await driver.score(tokens, range(len(prompt.ids), len(tokens)), 4 * _ALTERNATIVES, caller)
        for entry, other in zip(entries, scored, strict=True):
            gaps += _differences(entry, other)
        for known in (len(entries) - 1, 1):
            unrelated = await driver.encode("Something else", caller)
            await _step(driver.upstream, unrelated.ids, caller)  # evicts the cache
            for again in await _step(driver.upstream, tokens[: len(prompt.ids) + known], caller):
                noises += _differences(again, entries[known])
    if not gaps:
        raise SetupError("The upstream gives no values to check the scorer against. Leave out --scorer.")
    gap, noise = statistics.fmean(gaps), statistics.fmean(noises or [0.0])
    if gap > _ANOTHER_MODEL:
        raise SetupError(f"The scorer holds another model: values differ by {gap:.2f} on average. Check --scorer.")
    return gap <= max(_ALWAYS_NOISE, _NOISE_FACTOR * noise)


async def _generate(model: Model, prompt: Prompt, tokens: int, caller: Caller) -> list[Entry]:
    count = min(_ALTERNATIVES, model.profile.logprobs.max_alternatives)
    return await probes.generate_entries(model.driver, prompt, {"max_tokens": tokens}, count, caller)


async def _step(model: Model, ids: Sequence[int], caller: Caller) -> list[Entry]:
    try:
        return await _generate(model, Prompt.from_ids(ids, model.vocabulary), 1, caller)
    except Unsupported:  # no text gives this prefix
        return []


def _differences(entry: Entry, other: Entry) -> list[float]:
    """For each of the entry's alternatives. One that the other lacks is at most as likely as the other's last."""
    values, floor = dict(other.top), min((value for _, value in other.top), default=None)
    if floor is None:
        return []
    return [abs(value - values[token]) if token in values else max(0.0, value - floor) for token, value in entry.top]
