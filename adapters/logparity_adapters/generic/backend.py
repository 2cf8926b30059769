"""Finds out by experiment what an unknown server's routes do."""

import asyncio
from dataclasses import replace
from itertools import product

from logparity_adapters.client.reading import expected_shape, is_objection
from logparity_adapters.client.upstream import Upstream
from logparity_adapters.common import probes
from logparity_adapters.common.server import UNIMPLEMENTED_FIELDS, ServerBackend
from logparity_adapters.common.signature import SAMPLE
from logparity_adapters.generic import llama_cpp_python, mlx_lm
from logparity_adapters.generic.dialect import DialectDriver
from logparity_adapters.generic.driver import GenericDriver
from logparity_adapters.generic.experiments import Experiments
from logparity_adapters.generic.lookalikes import Spellings
from logparity_adapters.generic.relay import GenericRelay
from logparity_adapters.options import ServerOptions
from logparity_adapters.tokenizing.endings import continuable
from logparity_adapters.tokenizing.tokenizer import Tokenizer
from logparity_contract import paths
from logparity_contract.backend import TOKENIZER, Model, ModelInfo
from logparity_contract.caller import Caller
from logparity_contract.clauses import Clause
from logparity_contract.entries import Json
from logparity_contract.errors import ApiError, NoTokenizer, UpstreamFault
from logparity_contract.profile import (
    UNSTATED_CONTEXT,
    USUAL_ALTERNATIVES,
    ChatRoute,
    Logprobs,
    Notes,
    Profile,
    Routes,
    Sampler,
    Scoring,
    Tokens,
)
from logparity_contract.sampling import NEUTRAL_SAMPLING, View

_PLACEHOLDER = "unknown"  # as sglang-router lists a vLLM
_LIST_LENGTHS = (USUAL_ALTERNATIVES + 1, USUAL_ALTERNATIVES, 10, 5, 0)
_TEXTS = (probes.PROBE_TEXT, "The capital of", "1, 2, 3,")  # a reply with a piece of a character shows nothing
# llama.cpp fails a reply that is a piece of a character, which says nothing of the request.
_DRAWS: tuple[Json, ...] = ({}, *({"temperature": 1, "seed": seed} for seed in range(3)))
_CHECKED = "not trusted: rebuilt and checked on every reply"
_REBUILT = (
    *(Clause.V2, Clause.V3, Clause.V4, Clause.V5, Clause.T1, Clause.T2),
    *(Clause.C1, Clause.C2, Clause.C3, Clause.C4, Clause.C5),
    *(Clause.L1, Clause.L2, Clause.L3, Clause.L5, Clause.B2, Clause.B3, Clause.F4),
)
_LIMITS = {
    **dict.fromkeys((Clause.T1, Clause.V2, Clause.S1), "tokens that the server's spelling does not identify"),
    **dict.fromkeys((Clause.C2, Clause.L2), "replies in which the server leaves out entries"),
    Clause.V3: "values that need rescoring, after a prompt that the server renders in its own way",
    Clause.C6: "a final assistant message that the server renders in its own way",
}
_REMEDY = "Start the proxy with --scorer"


class Generic(ServerBackend):
    may_store_responses = True

    def __init__(self, upstream: Upstream, options: ServerOptions, fallback: str | None = None) -> None:
        super().__init__(upstream, options)
        self.relay = self._relay = GenericRelay(upstream)
        self._fallback = fallback
        self._hidden_name: str | None = None

    async def list_models(self, caller: Caller) -> list[ModelInfo]:
        """A router may not know its model's name. vLLM takes an empty one, and gives the real one in its reply."""
        served = await super().list_models(caller)
        self._relay.is_llama_cpp_python = any(llama_cpp_python.is_listed_by_it(info.listing) for info in served)
        if self._relay.is_llama_cpp_python:
            self.upstream.takes_request_ids, self.upstream.cuts_streams = False, True
        self._relay.may_be_mlx_lm = any(mlx_lm.is_listed_like_it(info.listing) for info in served)
        if [info.name for info in served] != [_PLACEHOLDER]:
            return served
        if self._hidden_name is None:
            reply = await self.upstream.try_post(
                paths.COMPLETIONS, {"model": "", "prompt": "a", "max_tokens": 1}, caller
            )
            with expected_shape():
                self._hidden_name = str((reply or {}).get("model") or _PLACEHOLDER)
        return [ModelInfo(self._hidden_name, self._hidden_name, served[0].listing | {"id": self._hidden_name})]

    async def probe(self, info: ModelInfo, caller: Caller) -> Model:
        tokenizer, files = await Tokenizer.load(self.tokenizer_sources(info.listing.get("root"), info.name))
        tokenizer = tokenizer.resized(files.model_config().get("vocab_size") or tokenizer.vocabulary.size)
        completes = await self._completes(tokenizer, caller)
        chat_count = await self._count(paths.CHAT, {"messages": probes.CONVERSATION}, caller)
        renders_like_us = await _renders_like_us(tokenizer, chat_count, caller)
        if not (completes or renders_like_us):
            raise NoTokenizer(
                f"The upstream's token counts do not fit the tokenizer of {tokenizer.source!r}. Pass --tokenizer."
            )
        end_tokens = tokenizer.end_tokens(files)
        # A dialect counts each prompt, so the server may split a few texts in its own way.
        if dialect := await self._dialect(info, tokenizer, end_tokens, renders_like_us, caller):
            self.may_store_responses = False
            return dialect.as_model(await dialect.probe(UNSTATED_CONTEXT, caller))
        driver = GenericDriver(
            tokenizer=tokenizer,
            end_tokens=end_tokens,
            upstream=self.upstream,
            takes_ids=completes and await self._takes_ids(tokenizer, caller),
            takes_extensions=await self._takes_extensions(caller, by_chat=bool(chat_count)),
            renders_like_us=renders_like_us,
            continues=bool(chat_count) and await self._continues(caller),
        )
        for length, text in product(_LIST_LENGTHS, _TEXTS):
            driver = replace(driver, listed_at_most=length)
            experiments = Experiments(driver, caller, by_chat=not completes, text=text)
            if greedy := await experiments.generate({}, length):
                break
        view = await experiments.view(greedy)
        scores = completes and await experiments.echoes(greedy)
        applies_bias = await experiments.applies_bias()
        chat_route = None
        if chat_count:
            gives_values = await Experiments(driver, caller, by_chat=True).positions_differ()
            chat_route = ChatRoute(gives_tokens=True, streams_entries=False, gives_values=gives_values)

        profile = Profile(
            backend="openai",
            version=None,
            context_length=info.listing.get("max_model_len") or UNSTATED_CONTEXT,
            logprobs=Logprobs(views=() if view is None else (view,), max_alternatives=driver.max_alternatives),
            scoring=Scoring(reuses_prefix=False) if scores else None,
            # Penalties are OpenAI's own fields, and no experiment could tell another formula on every model.
            sampler=Sampler(applies_bias=applies_bias, applies_penalties=True),
            # Byte fallbacks are spelled like ordinary tokens.
            tokens=Tokens(gives_ids=not tokenizer.vocabulary.dummy_space, knows_prompts=True),
            routes=Routes(
                completes=completes,
                streams_entries=False,
                chat=chat_route,
                ignored_fields=UNIMPLEMENTED_FIELDS,
            ),
            format=(await driver.find_format()).with_guesses,
            notes=replace(_notes(view, applies_bias=applies_bias, takes_ids=driver.takes_ids), fallback=self._fallback),
        )

        async def signature(caller: Caller) -> Json:
            """Such a server shows only counts of tokens."""
            sample = completes and await self._count(paths.COMPLETIONS, {"prompt": SAMPLE}, caller)
            chat = chat_count and await self._count(paths.CHAT, {"messages": probes.CONVERSATION}, caller)
            return {TOKENIZER: sample, "chat template": chat}

        return driver.as_model(profile, signature=signature)

    async def _dialect(
        self, info: ModelInfo, tokenizer: Tokenizer, end_tokens: frozenset[int], renders_like_us: bool, caller: Caller
    ) -> DialectDriver | None:
        shared: Json = {"upstream": self.upstream, "tokenizer": tokenizer, "end_tokens": end_tokens}
        if llama_cpp_python.is_listed_by_it(info.listing):
            spellings = await asyncio.to_thread(Spellings, tokenizer.vocabulary)
            filler = (await tokenizer.encode("walrus", caller, add_special_tokens=False)).ids[-1]
            return llama_cpp_python.LlamaCppPythonDriver(
                **shared, renders_like_us=renders_like_us, spellings=spellings, filler=filler
            )
        if await mlx_lm.answers_like_it(self.upstream, info.listing, caller):
            return mlx_lm.MlxLmDriver(**shared, renders_like_us=renders_like_us)
        return None

    async def _completes(self, tokenizer: Tokenizer, caller: Caller) -> bool:
        """Matches the tokenizer to the server, and tells whether completions read a text as it does."""

        async def count(text: str) -> int:
            return await self._count(paths.COMPLETIONS, {"prompt": text}, caller)

        if sample := await self._try_encode(probes.PROBE_TEXT, caller):
            await tokenizer.match(self._encode, caller)
            return await count(probes.PROBE_TEXT) == len(sample)
        return await tokenizer.match_counts(count)

    async def _takes_ids(self, tokenizer: Tokenizer, caller: Caller) -> bool:
        ids = (await tokenizer.encode(probes.PROBE_TEXT, caller)).ids
        return await self._count(paths.COMPLETIONS, {"prompt": ids}, caller) == len(ids)

    async def _takes_extensions(self, caller: Caller, *, by_chat: bool) -> bool:
        """Sampling fields that OpenAI lacks, such as `top_k`."""
        if by_chat:
            return await self._count(paths.CHAT, {"messages": probes.CONVERSATION, **NEUTRAL_SAMPLING}, caller) > 0
        return await self._count(paths.COMPLETIONS, {"prompt": "a", **NEUTRAL_SAMPLING}, caller) > 0

    async def _continues(self, caller: Caller) -> bool:
        """A router may drop one of the two fields that it takes, and its server then rejects the other."""
        begun = {"messages": probes.CONVERSATION[:2], "continue_final_message": True}
        return await self._count(paths.CHAT, continuable(begun), caller) > 0

    async def _try_encode(self, text: str, caller: Caller) -> list[int]:
        """Empty where the server lacks vLLM's `/tokenize`, which many have copied."""
        reply = await self.optional(paths.TOKENIZE, {"model": caller.model, "prompt": text}, caller)
        ids = reply.get("tokens") if isinstance(reply, dict) else None
        return ids if isinstance(ids, list) and all(type(token) is int for token in ids) else []

    async def _encode(self, text: str, caller: Caller) -> list[int]:
        if not (ids := await self._try_encode(text, caller)):
            raise UpstreamFault("The upstream's /tokenize gave no ids.")
        return ids

    async def _count(self, path: str, fields: Json, caller: Caller) -> int:
        """The prompt's length by the server's count, or 0 if it objects."""
        for draw in _DRAWS:
            try:
                reply = await self.upstream.post(path, fields | draw | {"model": caller.model, "max_tokens": 1}, caller)
            except ApiError as error:
                if not is_objection(error):
                    raise
                if error.status < 500:
                    break
            else:
                with expected_shape():
                    return int((reply.get("usage") or {}).get("prompt_tokens", 0))
        return 0


async def _renders_like_us(tokenizer: Tokenizer, chat_count: int, caller: Caller) -> bool:
    if tokenizer.template is None:
        return False
    return len((await tokenizer.encode_chat({"messages": probes.CONVERSATION}, caller)).ids) == chat_count


def _notes(view: View | None, *, applies_bias: bool, takes_ids: bool) -> Notes:
    faults = dict.fromkeys(_REBUILT, _CHECKED)
    if view != View():
        faults[Clause.V1] = "values may change with sampling settings"
    if not applies_bias:
        faults[Clause.B1] = "logit_bias is ignored; emulated at temperature 0"
    return Notes(
        faults=faults,
        presumed=frozenset(_REBUILT),
        limits=_LIMITS
        if takes_ids
        else _LIMITS | {Clause.L4: "ids that no text gives, since the server takes only text"},
        remedies=dict.fromkeys((Clause.V1, Clause.V2, Clause.V3, Clause.L3, Clause.C5, Clause.B1, Clause.S1), _REMEDY),
    )
