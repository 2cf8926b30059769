"""The bundled engine as one more backend. Importing this module needs the `engine` extra."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from logparity_adapters.common.driver import TokenizingDriver
from logparity_adapters.common.server import UNIMPLEMENTED_FIELDS
from logparity_adapters.options import EngineOptions
from logparity_adapters.tokenizing.codecs import JsonCodec
from logparity_adapters.tokenizing.tokenizer import Tokenizer
from logparity_contract.backend import Backend, Caller, Chunks, Job, Model, ModelInfo
from logparity_contract.entries import Entry
from logparity_contract.errors import InvalidRequest, SetupError
from logparity_contract.influences import GRAMMAR_FIELDS, NEUTRAL_SAMPLING, TOOL_FIELDS, Influence, View
from logparity_contract.profile import Logprobs, PlainChat, Profile, Routes, Sampler, Scoring, Tokens
from logparity_contract.prompt import Prompt
from logparity_engine.engine import Engine
from logparity_engine.grammar import Grammars
from logparity_engine.loading import Limits, end_tokens, find_device, load, prepare
from logparity_engine.sampling import Meaning, Sampling
from logparity_engine.tasks import Origin, Runner
from logparity_kernels.head import MAX_TOP

_MEANINGS: dict[View, Meaning] = {
    View(): "raw",
    View(Influence.TEMPERATURE): "temperature",
    View(Influence.ALL): "sampling",
}
# Other servers act on these, so a caller who sends one expects an effect.
_FOREIGN_FIELDS = {"reasoning_effort", "allowed_token_ids", "bad_words", "stop_regex", "lora_path", "chat_template"}
_IGNORED_FIELDS = UNIMPLEMENTED_FIELDS | TOOL_FIELDS | (GRAMMAR_FIELDS - {"response_format"}) | _FOREIGN_FIELDS


class Local(Backend):
    def __init__(self, name: str, tokenizer: str | None, options: EngineOptions) -> None:
        self._name = name
        self._tokenizer = tokenizer
        self._options = options
        self._created = int(time.time())
        self._model: Model | None = None

    async def list_models(self, caller: Caller) -> list[ModelInfo]:
        listing = {"id": self._name, "object": "model", "created": self._created, "owned_by": "logparity"}
        return [ModelInfo(self._name, self._name, listing)]

    async def probe(self, info: ModelInfo, caller: Caller) -> Model:
        """As a scorer it is asked again whenever the upstream is probed again, and loads nothing twice."""
        self._model = self._model or await self._load()
        return self._model

    async def _load(self) -> Model:
        options = self._options
        device = find_device(options.device)
        model, loaded = await asyncio.to_thread(load, self._name, self._tokenizer, options.dtype)
        source = self._tokenizer or self._name
        tokenizer, definition = await _read_tokenizer(loaded, source)
        runner = await asyncio.to_thread(prepare, model, Limits(cache_tokens=options.cache_tokens), device)
        size = runner.vocabulary_size
        ends = frozenset(end for end in (*end_tokens(model), loaded.eos_token_id) if end in range(size))
        driver = LocalDriver(
            tokenizer=tokenizer.resized(size),
            end_tokens=ends,
            engine=Engine(runner),
            grammars=Grammars(definition, size, ends),
            context_length=runner.context_length,
        )
        return driver.as_model(_profile(runner, tokenizer))


async def _read_tokenizer(loaded: Any, source: str) -> tuple[Tokenizer, str]:
    """Ours for one from transformers, and its tokenizer.json."""
    if not hasattr(loaded, "backend_tokenizer"):
        raise SetupError(f"{source!r} has no tokenizer.json form; pass --tokenizer with one that has.")

    async def encode(text: str, _caller: Caller) -> list[int]:
        return list(await asyncio.to_thread(loaded.encode, text))

    config = {"tokenizer_class": type(loaded).__name__, "chat_template": loaded.chat_template}
    definition = loaded.backend_tokenizer.to_str()
    tokenizer = Tokenizer(await asyncio.to_thread(JsonCodec, definition), config | loaded.special_tokens_map, source)
    await tokenizer.match(encode, Caller())
    return tokenizer, definition


def _profile(runner: Runner, tokenizer: Tokenizer) -> Profile:
    batched = runner.capacity is not None
    return Profile(
        backend="engine",
        version=version("logparity"),
        context_length=runner.context_length,
        logprobs=Logprobs(
            views=tuple(_MEANINGS),
            max_alternatives=min(MAX_TOP, runner.vocabulary_size),
            clamps_temperature=False,
            depends_on_launch=False,
        ),
        scoring=Scoring(
            reuses_prefix=batched, batches_prefixes=batched, while_generating=True, gives_ranks=True, tempers=True
        ),
        sampler=Sampler(
            applies_bias=True,
            applies_penalties=True,
            applies_stop_ids=True,
            combines_stops=True,
            chat_defaults=NEUTRAL_SAMPLING,
            completion_defaults=NEUTRAL_SAMPLING,
        ),
        tokens=Tokens(gives_ids=True, knows_prompts=True, truncates_prompts=False),
        routes=Routes(
            relays=False,
            completes=True,
            streams_entries=True,
            plain_chat=PlainChat(fields=None) if tokenizer.template else None,
            takes_media=False,
            ignored_fields=_IGNORED_FIELDS,
        ),
    )


@dataclass(frozen=True, kw_only=True)
class LocalDriver(TokenizingDriver):
    engine: Engine
    grammars: Grammars
    context_length: int

    async def generate(self, prompt: Prompt, job: Job, caller: Caller) -> Chunks:
        fields, grammar = job.fields, None
        if "response_format" in fields:
            if fields.get("ignore_eos"):
                raise InvalidRequest("ignore_eos", "cannot go with response_format, which ends with the end token")
            grammar = await asyncio.to_thread(self.grammars.compile, fields["response_format"])
        own_ends = () if fields.get("ignore_eos") else self.end_tokens
        sampling = Sampling(
            max_tokens=fields.get("max_tokens", self.context_length - len(prompt.ids)),
            end_tokens={*own_ends, *fields.get("stop_token_ids", ())},
            bias={int(token): value for token, value in fields.get("logit_bias", {}).items()},
            grammar=grammar,
            **{name: fields[name] for name in (*NEUTRAL_SAMPLING, "min_tokens", "seed") if name in fields},
        )
        chunks = self.engine.generate(
            prompt.ids,
            sampling,
            alternatives=job.alternatives or 0,
            prompt_alternatives=job.prompt_alternatives,
            meaning=_MEANINGS[job.view],
            origin=_origin(caller),
        )
        async with aclosing(chunks):
            async for chunk in chunks:
                yield chunk

    async def score(
        self, tokens: Sequence[int], positions: Sequence[int], alternatives: int, caller: Caller
    ) -> list[Entry]:
        entries = await self.engine.score(tokens[: positions[-1] + 1], positions[0], alternatives, _origin(caller))
        return [entries[position - positions[0]] for position in positions]

    async def score_branches(
        self, context: Sequence[int], branches: Sequence[Sequence[int]], alternatives: int, caller: Caller
    ) -> list[list[Entry]]:
        return await self.engine.score_branches(context, branches, alternatives, _origin(caller))


def _origin(caller: Caller) -> Origin:
    """One caller object stands for one reply, however many sequences it has."""
    return Origin(id(caller), caller.identity.get("cache_salt"))
