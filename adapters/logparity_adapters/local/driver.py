"""Generating and scoring on the engine."""

from collections.abc import Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any

from logparity_adapters.common.driver import TokenizingDriver
from logparity_adapters.local.chat import Format
from logparity_adapters.local.outline import Outline, outline_of
from logparity_adapters.local.rules import source_for
from logparity_adapters.local.tools import read_tool_use
from logparity_contract.backend import Chunks, Job
from logparity_contract.caller import Caller
from logparity_contract.entries import Entry
from logparity_contract.formats import MessageStyle, Region
from logparity_contract.prompt import Prompt
from logparity_contract.requests import has_media, media_in
from logparity_contract.sampling import NEUTRAL_SAMPLING, SamplingSetting, View
from logparity_engine.engine import Engine
from logparity_engine.grammar import Grammar, Grammars
from logparity_engine.pictures import Pictures
from logparity_engine.processing import Processor
from logparity_engine.sampling import Meaning, Sampling
from logparity_engine.tasks import Origin

MEANINGS: dict[View, Meaning] = {
    View(): "raw",
    View(SamplingSetting.TEMPERATURE): "temperature",
    View(SamplingSetting.ALL): "sampling",
}


@dataclass(frozen=True, kw_only=True)
class LocalDriver(TokenizingDriver):
    engine: Engine
    grammars: Grammars
    format: Format | None  # None without a chat template
    context_length: int
    processor: Processor | None = None  # a vision model's
    pictures: Pictures | None = None  # with which all ids are read, in a driver for one conversation

    async def with_media(self, fields: Mapping[str, Any], caller: Caller) -> "LocalDriver":
        _, pictures = await self._with_images(fields, caller)
        return replace(self, pictures=pictures)

    async def encode_chat(self, fields: Mapping[str, Any], caller: Caller) -> Prompt:
        if not has_media(fields["messages"]):
            return await self._render(fields, caller)
        ids, _ = await self._with_images(fields, caller)
        return Prompt.from_ids(ids, self.vocabulary)

    async def _with_images(self, fields: Mapping[str, Any], caller: Caller) -> tuple[list[int], Pictures]:
        assert self.processor is not None
        rendered = await self._render(fields, caller)
        return await self.processor.read(rendered.text, list(media_in(fields["messages"])))

    async def _render(self, fields: Mapping[str, Any], caller: Caller) -> Prompt:
        read_tool_use(fields)  # a template takes malformed tools without a word
        return await self.tokenizer.encode_chat(fields, caller, self.format.renderer.render if self.format else None)

    def regions(self, style: MessageStyle, prompt: Prompt, fields: Mapping[str, Any]) -> Sequence[Region]:
        calls = outline_of(fields, prompt.text, self.format).calls
        return (*style.format.regions, calls.region) if calls else style.format.regions

    async def generate(self, prompt: Prompt, job: Job, caller: Caller) -> Chunks:
        fields = job.fields
        grammar = await self._grammar(outline_of(fields, prompt.text, self.format))
        sampling = Sampling(
            max_tokens=fields.get("max_tokens", self.context_length - len(prompt.ids)),
            end_tokens=job.ending_tokens(self.end_tokens),
            bias={int(token): value for token, value in fields.get("logit_bias", {}).items()},
            grammar=grammar,
            **{name: fields[name] for name in (*NEUTRAL_SAMPLING, "min_tokens", "seed") if name in fields},
        )
        chunks = self.engine.generate(
            prompt.ids,
            sampling,
            alternatives=job.alternatives or 0,
            prompt_alternatives=job.prompt_alternatives,
            meaning=MEANINGS[job.view],
            origin=self._origin(caller),
        )
        async with aclosing(chunks):
            async for chunk in chunks:
                yield chunk

    async def _grammar(self, outline: Outline) -> Grammar | None:
        if outline.calls and outline.schema is not None:  # alone first, so that its faults are not laid on the tools
            await self._grammar(replace(outline, calls=None))
        source = source_for(outline)
        return await self.grammars.compile(source) if source else None

    async def score(
        self, tokens: Sequence[int], positions: Sequence[int], alternatives: int, caller: Caller
    ) -> list[Entry]:
        entries = await self.engine.score(tokens[: positions[-1] + 1], positions[0], alternatives, self._origin(caller))
        return [entries[position - positions[0]] for position in positions]

    async def score_branches(
        self, context: Sequence[int], branches: Sequence[Sequence[int]], alternatives: int, caller: Caller
    ) -> list[list[Entry]]:
        return await self.engine.score_branches(context, branches, alternatives, self._origin(caller))

    def _origin(self, caller: Caller) -> Origin:
        """One caller object stands for one reply, however many sequences it has."""
        return Origin(id(caller), caller.identity.get("cache_salt"), self.pictures, caller.saw_weights)
