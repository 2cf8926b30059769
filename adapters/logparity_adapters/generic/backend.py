"""Finds out by experiment what an unknown server's routes do."""

import math
from collections.abc import Awaitable, Mapping
from contextlib import aclosing
from typing import Any, TypeVar

from logparity_adapters.client.reading import expected_shape, is_objection
from logparity_adapters.common import probes
from logparity_adapters.common.server import CHAT_PATH, COMPLETIONS_PATH, UNIMPLEMENTED_FIELDS, ServerBackend
from logparity_adapters.generic.model import GenericModel
from logparity_adapters.tokenizing.tokenizer import Tokenizer
from logparity_contract.backend import Caller, Detail, Job, Model, ModelInfo
from logparity_contract.entries import Entry, Json
from logparity_contract.errors import ApiError, SetupError, UpstreamFault
from logparity_contract.influences import NEUTRAL_SAMPLING, Influence, View
from logparity_contract.profile import MAX_ALTERNATIVES, ChatRoute, Profile, Scoring

T = TypeVar("T")

_UNSTATED_CONTEXT = 2**20  # the server then has the last word
_SAME = 0.7  # bfloat16 alone moves a value by tenths
_CHECKED = "not trusted: rebuilt and checked on every reply"
_REBUILT = ("V2", "V3", "V4", "V5", "T1", "T2", "C1", "C2", "C3", "C4", "C5", "L1", "L2", "L3", "L5", "B2", "B3", "F4")
_REMEDY = "Name the server with --backend if it has an adapter, or start the proxy with --scorer"
_SETTINGS: Mapping[Influence, Json] = {
    Influence.TEMPERATURE: {"temperature": 2.0},
    Influence.TRUNCATION: {"temperature": 1.0, "top_p": 1e-5},
}


class Generic(ServerBackend):
    async def probe(self, info: ModelInfo, caller: Caller) -> Model:
        tokenizer, files = await Tokenizer.load(self.tokenizer_sources(info.listing.get("root"), info.name))
        tokenizer.resize(files.model_config().get("vocab_size") or tokenizer.vocabulary.size)
        model = GenericModel(self.upstream, tokenizer)
        model.end_tokens = tokenizer.end_tokens(files)
        dialect = model.dialect

        async def count(prompt: Any, **fields: Any) -> int:
            return await self._count(COMPLETIONS_PATH, {"prompt": prompt, **fields}, caller)

        if sample := await self._try_encode(probes.PROBE_TEXT, caller):
            await tokenizer.match(self._encode, caller)
            completes = await count(probes.PROBE_TEXT) == len(sample)
        else:
            completes = await tokenizer.match_counts(count)
        chat_count = await self._count(CHAT_PATH, {"messages": probes.CONVERSATION}, caller)
        if tokenizer.template is not None:
            dialect.renders_like_us = chat_count == len(
                (await model.encode_chat({"messages": probes.CONVERSATION}, caller)).ids
            )
        if not (completes or dialect.renders_like_us):
            raise SetupError(
                f"The upstream's token counts do not fit the tokenizer of {tokenizer.source!r}. Pass --tokenizer."
            )
        ids = (await model.encode(probes.PROBE_TEXT, caller)).ids
        dialect.takes_ids = completes and await count(ids) == len(ids)
        extended = (
            {"messages": probes.CONVERSATION, **NEUTRAL_SAMPLING} if chat_count else {"prompt": "a", **NEUTRAL_SAMPLING}
        )
        dialect.takes_extensions = bool(
            await self._count(CHAT_PATH if chat_count else COMPLETIONS_PATH, extended, caller)
        )

        trial = _Trial(model, caller, by_chat=not completes)
        for dialect.listed_at_most in (MAX_ALTERNATIVES + 1, MAX_ALTERNATIVES, 10, 5, 0):
            if greedy := await trial.generate({}, dialect.listed_at_most):
                break
        view = await trial.view(greedy)
        scores = completes and await trial.echoes(greedy)
        applies_bias = await trial.applies_bias()
        chat_values = bool(chat_count) and await _Trial(model, caller, by_chat=True).positions_differ()
        model.profile = Profile(
            backend="openai",
            version=None,
            context_length=info.listing.get("max_model_len") or _UNSTATED_CONTEXT,
            views=() if view is None else (view,),
            scoring=Scoring(reuses_prefix=False) if scores else None,
            max_alternatives=min(dialect.listed_at_most, MAX_ALTERNATIVES),
            applies_bias=applies_bias,
            gives_ids=not tokenizer.vocabulary.dummy_space,  # byte fallbacks are spelled like ordinary tokens
            completes=completes,
            relays=False,
            streams_entries=False,
            chat_route=ChatRoute(streams_entries=False, gives_values=chat_values) if chat_count else None,
            ignored_fields=UNIMPLEMENTED_FIELDS,
            faults=dict.fromkeys(_REBUILT, _CHECKED)
            | ({} if view == View() else {"V1": "values may change with sampling settings"})
            | ({} if applies_bias else {"B1": "logit_bias is ignored; emulated at temperature 0"}),
            limits={"T1": "tokens that the server's spelling does not identify"},
            remedies=dict.fromkeys(("V1", "V2", "V3", "L3", "C5", "B1", "S1"), _REMEDY),
        )
        return model

    async def _try_encode(self, text: str, caller: Caller) -> list[int]:
        """Empty where the server lacks vLLM's `/tokenize`, which many have copied."""
        reply = await self.upstream.try_post("/tokenize", {"model": caller.model, "prompt": text}, caller)
        ids = reply.get("tokens") if isinstance(reply, dict) else None
        return ids if isinstance(ids, list) and all(type(token) is int for token in ids) else []

    async def _encode(self, text: str, caller: Caller) -> list[int]:
        if not (ids := await self._try_encode(text, caller)):
            raise UpstreamFault("The upstream's /tokenize gave no ids.")
        return ids

    async def _count(self, path: str, fields: Json, caller: Caller) -> int:
        """The prompt's length by the server's count, or 0 if it objects."""
        reply = await self.upstream.try_post(path, fields | {"model": caller.model, "max_tokens": 1}, caller)
        with expected_shape():
            return int((reply.get("usage") or {}).get("prompt_tokens", 0)) if reply else 0


class _Trial:
    """Experiments on one route. An objection, or a reply that fails its checks, counts as no result."""

    def __init__(self, model: GenericModel, caller: Caller, *, by_chat: bool) -> None:
        self._model = model
        self._caller = caller
        self._by_chat = by_chat

    async def generate(self, fields: Json, alternatives: int = 3, tokens: int = 2) -> list[Entry]:
        fields = {**NEUTRAL_SAMPLING, "temperature": 0, "seed": 1, "max_tokens": tokens, **fields}
        if self._by_chat:
            job = Job(
                fields=fields | {"messages": probes.CONVERSATION}, alternatives=alternatives, detail=Detail.TOKENS
            )
            source = self._model.chat(job, self._caller)
        else:
            job = Job(fields=fields, alternatives=alternatives, detail=Detail.TOKENS)
            source = self._model.generate(await self._model.encode(probes.PROBE_TEXT, self._caller), job, self._caller)

        async def collect() -> list[Entry]:
            async with aclosing(source):
                return [entry async for chunk in source for entry in chunk.entries]

        return await _unless_refused(collect()) or []

    async def view(self, greedy: list[Entry]) -> View | None:
        """None where greedy values are not a distribution. What no experiment can move is unsure."""
        values = [value for _, value in greedy[0].top] if greedy else []
        if len(values) < 2 or probes.are_logits([values], self._model.vocabulary.size):
            return None
        settings = {**_SETTINGS, Influence.BIAS: {"logit_bias": {str(greedy[0].top[1][0]): 5}}}
        unsure = Influence.GRAMMAR | Influence.OTHER
        for influence, fields in settings.items():
            if not _agree((await self.generate(fields, tokens=1))[:1], greedy[:1]):
                unsure |= influence
        penalised = await self.generate({"presence_penalty": 2, "frequency_penalty": 2})
        repeats = len(greedy) > 1 and greedy[0].id in dict(greedy[1].top[:3])
        if not (repeats and _agree(penalised, greedy)):
            unsure |= Influence.PENALTIES
        return View(unsure=unsure)

    async def echoes(self, greedy: list[Entry]) -> bool:
        """Whether echo gives, for generated tokens, the values that they were generated with."""
        prompt = (await self._model.encode(probes.PROBE_TEXT, self._caller)).ids
        tokens = [*prompt, *(entry.id for entry in greedy)]
        positions = range(len(prompt), len(tokens))
        scored = await _unless_refused(self._model.score(tokens, positions, 3, self._caller)) if greedy else None
        return scored is not None and _agree(scored, greedy)

    async def applies_bias(self) -> bool:
        forced = (await self._model.encode("walrus", self._caller, add_special_tokens=False)).ids[-1]
        return [entry.id for entry in await self.generate({"logit_bias": {str(forced): 100}}, tokens=1)] == [forced]

    async def positions_differ(self) -> bool:
        entries = await self.generate({}, tokens=4)
        return bool(entries) and all(entry.top and entry.top[0][0] == entry.id for entry in entries)


def _agree(entries: list[Entry], others: list[Entry]) -> bool:
    if len(entries) != len(others) or not all(len(entry.top) > 1 for entry in entries):
        return False
    pairs = (
        pair for entry, other in zip(entries, others, strict=True) for pair in zip(entry.top, other.top, strict=False)
    )
    return all(math.isclose(one[1], two[1], abs_tol=_SAME) for one, two in pairs)


async def _unless_refused(experiment: Awaitable[T]) -> T | None:
    try:
        return await experiment
    except ApiError as error:
        if is_objection(error):
            return None
        raise
