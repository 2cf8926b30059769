"""Experiments that show what an unknown server's values mean."""

import math
from collections.abc import Mapping
from contextlib import aclosing

from logparity_adapters.common import probes
from logparity_adapters.common.driver import TokenizingDriver
from logparity_contract.backend import Detail, Job
from logparity_contract.caller import Caller
from logparity_contract.entries import Entry, Json
from logparity_contract.sampling import NEUTRAL_SAMPLING, SamplingSetting, View

_SAME = 0.7  # bfloat16 alone moves a value by tenths
_SETTINGS: Mapping[SamplingSetting, Json] = {
    SamplingSetting.TEMPERATURE: {"temperature": 0.25},  # a hot pick could be a piece of a character
    SamplingSetting.TRUNCATION: {"temperature": 1.0, "top_p": 1e-5},
}


class Experiments:
    """On one route. An objection, or a reply that fails its checks, counts as no result."""

    def __init__(
        self, driver: TokenizingDriver, caller: Caller, *, by_chat: bool, text: str = probes.PROBE_TEXT
    ) -> None:
        self._driver = driver
        self._caller = caller
        self._by_chat = by_chat
        self._text = text

    async def generate(self, fields: Json, alternatives: int = 3, tokens: int = 2) -> list[Entry]:
        fields = {**NEUTRAL_SAMPLING, "temperature": 0, "seed": 1, "max_tokens": tokens, **fields}
        if self._by_chat:
            job = Job(
                fields=fields | {"messages": probes.CONVERSATION}, alternatives=alternatives, detail=Detail.TOKENS
            )
            source = self._driver.chat(job, self._caller)
        else:
            job = Job(fields=fields, alternatives=alternatives, detail=Detail.TOKENS)
            source = self._driver.generate(await self._driver.encode(self._text, self._caller), job, self._caller)

        async def collect() -> list[Entry]:
            async with aclosing(source):
                return [entry async for chunk in source for entry in chunk.entries]

        return await probes.unless_objected(collect()) or []

    async def view(self, greedy: list[Entry]) -> View | None:
        """None where greedy values are not a distribution. What no experiment can move is unsure."""
        values = [value for _, value in greedy[0].top] if greedy else []
        if len(values) < 2 or probes.are_logits([values], self._driver.vocabulary.size):
            return None
        settings = {**_SETTINGS, SamplingSetting.BIAS: {"logit_bias": {str(greedy[0].top[1][0]): 5}}}
        unsure = SamplingSetting.GRAMMAR | SamplingSetting.OTHER
        for influence, fields in settings.items():
            if not _agree((await self.generate(fields, tokens=1))[:1], greedy[:1]):
                unsure |= influence
        forcing = {} if SamplingSetting.BIAS in unsure else {"logit_bias": {str(greedy[0].id): 100}}
        return View(unsure=unsure if await self._ignores_penalties(forcing) else unsure | SamplingSetting.PENALTIES)

    async def _ignores_penalties(self, forcing: Json) -> bool:
        """They can show only on a token that comes up again, and under an overlapping scheduler not straight away."""
        plain = await self.generate(forcing, tokens=4)
        if not any(plain[0].id in (later.id, *dict(later.top[:3])) for later in plain[2:]):
            return False
        penalised = await self.generate(forcing | {"presence_penalty": 2, "frequency_penalty": 2}, tokens=4)
        return _agree(penalised, plain) and all(map(_same_values, penalised, plain))

    async def echoes(self, greedy: list[Entry]) -> bool:
        """Whether echo gives, for generated tokens, the values that they were generated with."""
        prompt = (await self._driver.encode(self._text, self._caller)).ids
        tokens = [*prompt, *(entry.id for entry in greedy)]
        positions = range(len(prompt), len(tokens))
        scored = (
            await probes.unless_objected(self._driver.score(tokens, positions, 3, self._caller)) if greedy else None
        )
        return scored is not None and all(map(_same_values, scored, greedy))

    async def applies_bias(self) -> bool:
        forced = (await self._driver.encode("walrus", self._caller, add_special_tokens=False)).ids[-1]
        return [entry.id for entry in await self.generate({"logit_bias": {str(forced): 100}}, tokens=1)] == [forced]

    async def positions_differ(self) -> bool:
        entries = await self.generate({}, tokens=4)
        return bool(entries) and all(entry.top and entry.top[0][0] == entry.id for entry in entries)


def _agree(entries: list[Entry], others: list[Entry]) -> bool:
    """Only lists can show a setting, since a pick may be all but certain either way."""
    has_lists = len(entries) == len(others) and all(len(entry.top) > 1 for entry in entries)
    return has_lists and all(map(_same_lists, entries, others))


def _same_lists(entry: Entry, other: Entry) -> bool:
    """As far as both go: a list ends at a token that its spelling does not identify."""
    return all(math.isclose(one[1], two[1], abs_tol=_SAME) for one, two in zip(entry.top, other.top, strict=False))


def _same_values(entry: Entry, other: Entry) -> bool:
    if entry.logprob is None or other.logprob is None:
        return False
    return math.isclose(entry.logprob, other.logprob, abs_tol=_SAME) and _same_lists(entry, other)
