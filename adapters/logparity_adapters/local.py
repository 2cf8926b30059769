"""The bundled engine as one more backend. Importing this module needs the `engine` extra."""

import asyncio
import time
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from logparity_adapters.server import UNIMPLEMENTED_FIELDS
from logparity_adapters.tokenizing.codecs import JsonCodec
from logparity_adapters.tokenizing.tokenizer import TokenizedModel, Tokenizer
from logparity_contract.backend import Backend, Caller, Card, Job, Model, Pieces
from logparity_contract.entries import Entry
from logparity_contract.errors import SetupError
from logparity_contract.influences import GRAMMAR_FIELDS, NEUTRAL_SAMPLING, TOOL_FIELDS, Influence, View
from logparity_contract.profile import PlainChat, Profile, Scoring
from logparity_contract.prompt import Prompt
from logparity_engine.engine import Engine, Meaning
from logparity_engine.loading import load
from logparity_engine.network import Network
from logparity_engine.sampling import Sampling

_MEANINGS: dict[View, Meaning] = {
    View(): "raw",
    View(Influence.TEMPERATURE): "temperature",
    View(Influence.ALL): "sampling",
}
# Other servers act on these, so a caller who sends one expects an effect.
_FOREIGN_FIELDS = {"reasoning_effort", "allowed_token_ids", "bad_words", "stop_regex", "lora_path", "chat_template"}


class Local(Backend):
    def __init__(self, name: str, tokenizer: str | None) -> None:
        self._name = name
        self._tokenizer = tokenizer
        self._created = int(time.time())

    async def cards(self, caller: Caller) -> list[Card]:
        listing = {"id": self._name, "object": "model", "created": self._created, "owned_by": "logparity"}
        return [Card(self._name, self._name, listing)]

    async def probe(self, card: Card, caller: Caller) -> Model:
        network, loaded = await asyncio.to_thread(load, self._name, self._tokenizer)
        return await LocalModel.wrap(network, loaded, self._tokenizer or self._name)


class LocalModel(TokenizedModel):
    def __init__(self, network: Network, tokenizer: Tokenizer, end_tokens: frozenset[int]) -> None:
        super().__init__(tokenizer)
        self._engine = Engine(network)
        self._end_tokens = end_tokens
        self.profile = Profile(
            backend="engine",
            version=version("logparity"),
            context_length=network.context_length,
            views=tuple(_MEANINGS),
            scoring=Scoring(reuses_prefix=False, while_generating=True),
            relays=False,
            clamps_temperature=False,
            plain_chat=PlainChat(fields=None) if tokenizer.template else None,
            chat_defaults=NEUTRAL_SAMPLING,
            completion_defaults=NEUTRAL_SAMPLING,
            ignored_fields=UNIMPLEMENTED_FIELDS | TOOL_FIELDS | GRAMMAR_FIELDS | _FOREIGN_FIELDS,
            takes_media=False,
        )

    @classmethod
    async def wrap(cls, network: Network, loaded: Any, source: str) -> "LocalModel":
        """`loaded` is the model's tokenizer from transformers."""
        if not hasattr(loaded, "backend_tokenizer"):
            raise SetupError(f"{source!r} has no tokenizer.json form; pass --tokenizer with one that has.")

        async def encode(text: str, _caller: Caller) -> list[int]:
            return list(await asyncio.to_thread(loaded.encode, text))

        config = {"tokenizer_class": type(loaded).__name__, "chat_template": loaded.chat_template}
        codec = await asyncio.to_thread(JsonCodec, loaded.backend_tokenizer.to_str())
        tokenizer = Tokenizer(codec, config | loaded.special_tokens_map, source)
        await tokenizer.match(encode, Caller())
        tokenizer.resize(network.vocabulary_size)
        ends = {*network.end_tokens, loaded.eos_token_id}
        return cls(network, tokenizer, frozenset(end for end in ends if end in range(network.vocabulary_size)))

    def generate(self, prompt: Prompt, job: Job, caller: Caller) -> Pieces:
        fields = job.fields
        own_ends = () if fields.get("ignore_eos") else self._end_tokens
        sampling = Sampling(
            max_tokens=fields.get("max_tokens", self.profile.context_length - len(prompt.ids)),
            end_tokens={*own_ends, *fields.get("stop_token_ids", ())},
            bias={int(token): value for token, value in fields.get("logit_bias", {}).items()},
            **{name: fields[name] for name in (*NEUTRAL_SAMPLING, "min_tokens", "seed") if name in fields},
        )
        return self._engine.generate(
            prompt.ids,
            sampling,
            alternatives=job.alternatives or 0,
            prompt_alternatives=job.prompt_alternatives,
            meaning=_MEANINGS[job.view],
        )

    async def score(
        self, tokens: Sequence[int], positions: Sequence[int], alternatives: int, caller: Caller
    ) -> list[Entry]:
        entries = await self._engine.score(tokens[: positions[-1] + 1], positions[0], alternatives)
        return [entries[position - positions[0]] for position in positions]
