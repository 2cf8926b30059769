"""Loads the engine's model, and says what it can do."""

import asyncio
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

from logparity_adapters.common.server import UNIMPLEMENTED_FIELDS, VENDOR_STEERING_FIELDS
from logparity_adapters.local import chat
from logparity_adapters.local.chat import Format
from logparity_adapters.local.driver import MEANINGS, LocalDriver
from logparity_adapters.options import EngineOptions
from logparity_adapters.tokenizing.codecs import JsonCodec
from logparity_adapters.tokenizing.tokenizer import Tokenizer
from logparity_contract.backend import Backend, Model, ModelInfo
from logparity_contract.caller import Caller
from logparity_contract.errors import InvalidRequest, SetupError
from logparity_contract.formats import ReplyFormat
from logparity_contract.profile import Logprobs, Media, Notes, PlainChat, Profile, Routes, Sampler, Scoring, Tokens
from logparity_contract.sampling import GRAMMAR_FIELDS, NEUTRAL_SAMPLING, TOOL_FIELDS
from logparity_engine.engine import Engine
from logparity_engine.grammar import Grammars
from logparity_engine.loading import (
    Limits,
    end_tokens,
    find_device,
    load,
    load_model,
    load_tokenizer,
    prepare,
    successor,
)
from logparity_engine.processing import load_processor
from logparity_engine.tasks import Runner
from logparity_kernels.head import MAX_TOP

_IGNORED_FIELDS = UNIMPLEMENTED_FIELDS | VENDOR_STEERING_FIELDS | (GRAMMAR_FIELDS - {"response_format"})
_IGNORED_FIELDS |= {"mm_processor_kwargs", "media_io_kwargs"}
_MORE_MEDIA = "serve a vision model with --images"


class Local(Backend):
    def __init__(self, name: str, tokenizer: str | None, options: EngineOptions) -> None:
        self._name = name
        self._tokenizer = tokenizer
        self._options = options
        self._created = int(time.time())
        self._model: Model | None = None
        self._engine: Engine | None = None
        self._loaded_tokenizer: Any = None

    @property
    def fault(self) -> str | None:
        return self._engine.fault if self._engine else None

    async def list_models(self, caller: Caller) -> list[ModelInfo]:
        listing = {"id": self._name, "object": "model", "created": self._created, "owned_by": "logparity"}
        return [ModelInfo(self._name, self._name, listing)]

    async def probe(self, info: ModelInfo, caller: Caller) -> Model:
        """As a scorer it is asked again whenever the upstream is probed again, and loads nothing twice."""
        self._model = self._model or await self._load()
        return self._model

    async def load_weights(self, folder: Path, version: str) -> None:
        assert self._engine is not None
        engine, options = self._engine, self._options

        def with_new_weights(old: Runner) -> Runner:
            if version == engine.weights:
                raise InvalidRequest("weight_version", "is that of the weights that are served now")
            self._check_tokenizer(folder)
            model = load_model(str(folder), options.dtype, sees=old.sees)
            return successor(old, model, Limits(cache_tokens=options.cache_tokens))

        try:
            await engine.update(with_new_weights, version)
        except SetupError as error:
            raise InvalidRequest("model_path", f"was not loaded, and the old weights stay. {error.message}") from None

    def _check_tokenizer(self, folder: Path) -> None:
        """A checkpoint need not have one."""
        if self._tokenizer is not None or not (folder / "tokenizer.json").exists():
            return
        given, served = load_tokenizer(str(folder)), self._loaded_tokenizer
        if given.get_vocab() != served.get_vocab() or given.chat_template not in (None, served.chat_template):
            raise SetupError("It has another tokenizer or chat template, which takes a restart.")

    async def _load(self) -> Model:
        options = self._options
        device = find_device(options.device)
        processor = await asyncio.to_thread(load_processor, self._name, is_wanted=options.images)
        sees = processor is not None
        model, loaded = await asyncio.to_thread(load, self._name, self._tokenizer, options.dtype, sees=sees)
        if processor is not None and self._tokenizer is None:
            loaded.chat_template = processor.chat_template or loaded.chat_template
        source = self._tokenizer or self._name
        tokenizer = await _read_tokenizer(loaded, source)
        runner = await asyncio.to_thread(prepare, model, Limits(cache_tokens=options.cache_tokens), device, sees=sees)
        size = runner.vocabulary_size
        ends = frozenset(end for end in (*end_tokens(model), loaded.eos_token_id) if end in range(size))
        tokenizer = tokenizer.resized(size)
        found = await asyncio.to_thread(chat.read_format, loaded, tokenizer, ends)
        plain_chat = chat.describe(found, self._name, tokenizer.vocabulary) if found else None
        shown = plain_chat.style.special_tokens if plain_chat and plain_chat.style else ()
        self._engine, self._loaded_tokenizer = Engine(runner), loaded
        driver = LocalDriver(
            tokenizer=tokenizer,
            end_tokens=ends,
            engine=self._engine,
            grammars=Grammars(tokenizer.vocabulary, ends, shown),
            format=found,
            processor=processor,
            context_length=runner.context_length,
        )
        return driver.as_model(_profile(runner, found, plain_chat))


async def _read_tokenizer(loaded: Any, source: str) -> Tokenizer:
    """Ours for one from transformers."""
    if not hasattr(loaded, "backend_tokenizer"):
        raise SetupError(f"{source!r} has no tokenizer.json form; pass --tokenizer with one that has.")

    async def encode(text: str, _caller: Caller) -> list[int]:
        return list(await asyncio.to_thread(loaded.encode, text))

    config = {"tokenizer_class": type(loaded).__name__, "chat_template": loaded.chat_template}
    definition = loaded.backend_tokenizer.to_str()
    tokenizer = Tokenizer(await asyncio.to_thread(JsonCodec, definition), config | loaded.special_tokens_map, source)
    await tokenizer.match(encode, Caller())
    return tokenizer


def _profile(runner: Runner, found: Format | None, plain_chat: PlainChat | None) -> Profile:
    batched = runner.capacity is not None
    return Profile(
        backend="engine",
        version=version("logparity"),
        context_length=runner.context_length,
        logprobs=Logprobs(
            views=tuple(MEANINGS),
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
            completes=True,
            streams_entries=True,
            plain_chat=plain_chat,
            chat_after_ids=plain_chat,
            takes_media=runner.sees,
            ignored_fields=_IGNORED_FIELDS if found and found.reads_effort else _IGNORED_FIELDS | {"reasoning_effort"},
            chat_only_fields=TOOL_FIELDS | {"messages", "reasoning_effort"},
        ),
        format=found.findings.format if found else ReplyFormat(),
        media=Media(has_ids=runner.sees, scores=runner.sees, on_token_route=runner.sees),
        notes=Notes(invariant=runner.variance is None, variance=runner.variance, more_media=_MORE_MEDIA),
    )
