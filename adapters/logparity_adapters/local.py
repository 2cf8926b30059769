"""The bundled engine as one more backend. Importing this module needs the `engine` extra."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import aclosing
from importlib.metadata import version
from typing import Any

from logparity_adapters.common.server import UNIMPLEMENTED_FIELDS
from logparity_adapters.registry import EngineOptions
from logparity_adapters.tokenizing.codecs import JsonCodec
from logparity_adapters.tokenizing.tokenizer import TokenizedModel, Tokenizer
from logparity_contract.backend import Backend, Caller, Chunks, Job, Model, ModelInfo
from logparity_contract.entries import Entry
from logparity_contract.errors import InvalidRequest, SetupError
from logparity_contract.influences import GRAMMAR_FIELDS, NEUTRAL_SAMPLING, TOOL_FIELDS, Influence, View
from logparity_contract.profile import PlainChat, Profile, Scoring
from logparity_contract.prompt import Prompt
from logparity_engine.engine import Engine
from logparity_engine.grammar import Grammars
from logparity_engine.loading import Limits, end_tokens, load, prepare
from logparity_engine.sampling import Meaning, Sampling
from logparity_engine.tasks import Origin, Runner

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
        model, loaded = await asyncio.to_thread(load, self._name, self._tokenizer, options.device, options.dtype)
        return await LocalModel.wrap(
            model, loaded, self._tokenizer or self._name, Limits(cache_tokens=options.cache_tokens)
        )


class LocalModel(TokenizedModel):
    def __init__(self, runner: Runner, tokenizer: Tokenizer, ends: frozenset[int], grammars: Grammars) -> None:
        super().__init__(tokenizer)
        self._engine = Engine(runner)
        self.end_tokens = ends
        self._grammars = grammars
        batched = runner.capacity is not None
        self.profile = Profile(
            backend="engine",
            version=version("logparity"),
            context_length=runner.context_length,
            views=tuple(_MEANINGS),
            scoring=Scoring(reuses_prefix=batched, batches_prefixes=batched, while_generating=True),
            relays=False,
            clamps_temperature=False,
            plain_chat=PlainChat(fields=None) if tokenizer.template else None,
            chat_defaults=NEUTRAL_SAMPLING,
            completion_defaults=NEUTRAL_SAMPLING,
            ignored_fields=_IGNORED_FIELDS,
            takes_media=False,
        )

    @classmethod
    async def wrap(cls, model: Any, loaded: Any, source: str, limits: Limits) -> "LocalModel":
        """`model` and its tokenizer `loaded` come from transformers."""
        if not hasattr(loaded, "backend_tokenizer"):
            raise SetupError(f"{source!r} has no tokenizer.json form; pass --tokenizer with one that has.")

        async def encode(text: str, _caller: Caller) -> list[int]:
            return list(await asyncio.to_thread(loaded.encode, text))

        config = {"tokenizer_class": type(loaded).__name__, "chat_template": loaded.chat_template}
        described = loaded.backend_tokenizer.to_str()
        codec = await asyncio.to_thread(JsonCodec, described)
        tokenizer = Tokenizer(codec, config | loaded.special_tokens_map, source)
        await tokenizer.match(encode, Caller())
        runner = await asyncio.to_thread(prepare, model, limits)
        size = runner.vocabulary_size
        tokenizer.resize(size)
        ends = frozenset(end for end in (*end_tokens(model), loaded.eos_token_id) if end in range(size))
        return cls(runner, tokenizer, ends, Grammars(described, size, ends))

    async def generate(self, prompt: Prompt, job: Job, caller: Caller) -> Chunks:
        fields, grammar = job.fields, None
        if "response_format" in fields:
            if fields.get("ignore_eos"):
                raise InvalidRequest("ignore_eos", "cannot go with response_format, which ends with the end token")
            grammar = await asyncio.to_thread(self._grammars.compile, fields["response_format"])
        own_ends = () if fields.get("ignore_eos") else self.end_tokens
        sampling = Sampling(
            max_tokens=fields.get("max_tokens", self.profile.context_length - len(prompt.ids)),
            end_tokens={*own_ends, *fields.get("stop_token_ids", ())},
            bias={int(token): value for token, value in fields.get("logit_bias", {}).items()},
            grammar=grammar,
            **{name: fields[name] for name in (*NEUTRAL_SAMPLING, "min_tokens", "seed") if name in fields},
        )
        chunks = self._engine.generate(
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
        entries = await self._engine.score(tokens[: positions[-1] + 1], positions[0], alternatives, _origin(caller))
        return [entries[position - positions[0]] for position in positions]

    async def score_branches(
        self, context: Sequence[int], branches: Sequence[Sequence[int]], alternatives: int, caller: Caller
    ) -> list[list[Entry]]:
        return await self._engine.score_branches(context, branches, alternatives, _origin(caller))


def _origin(caller: Caller) -> Origin:
    """One caller object stands for one reply, however many sequences it has."""
    return Origin(id(caller), caller.identity.get("cache_salt"))
