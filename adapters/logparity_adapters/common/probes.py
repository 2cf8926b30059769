"""Tiny requests that show what a server's numbers mean. They work through a driver, so on any backend."""

import math
from collections.abc import Awaitable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from logparity_adapters.client.reading import is_objection
from logparity_contract.backend import Detail, Driver, Job
from logparity_contract.caller import Caller
from logparity_contract.entries import Entry, Json
from logparity_contract.errors import ApiError
from logparity_contract.profile import USUAL_ALTERNATIVES, Fact
from logparity_contract.prompt import Prompt
from logparity_contract.sampling import NEUTRAL_SAMPLING, PENALTY_FIELDS, SamplingSetting, View

T = TypeVar("T")

# It repeats itself, so that a server that speculates drafts a token.
PROBE_TEXT = "one one one one one one one one"
QUESTION = [{"role": "user", "content": "Hello"}]
CONVERSATION = [
    *QUESTION,
    {"role": "assistant", "content": "Hi."},
    {"role": "user", "content": "Name a colour."},
]
_FEWEST_ALTERNATIVES = 3
# Each of these leaves at most two tokens.
_TRUNCATIONS: Mapping[SamplingSetting, Mapping[str, Any]] = {
    SamplingSetting.TOP_P: {"top_p": 1e-5},
    SamplingSetting.TOP_K: {"top_k": 2},  # SGLang treats 1 as temperature 0
    SamplingSetting.MIN_P: {"min_p": 0.999999},
}
_COLD = 0.25
_FORCE, _RUNNER_UP = 100.0, 50.0
# An overlapping scheduler counts a token only from the second step after it.
_PENALISED_TOKENS = 4
_PENALTY_EFFECT = 2.0  # the least is 4, and 4-bit weights move a value by less than 1 between runs


async def generate_entries(
    driver: Driver, prompt: Prompt, fields: Mapping[str, Any], alternatives: int | None, caller: Caller
) -> list[Entry]:
    job = Job(
        fields={**NEUTRAL_SAMPLING, "temperature": 0.0, **fields}, alternatives=alternatives, detail=Detail.TOKENS
    )
    async with aclosing(driver.generate(prompt, job, caller)) as chunks:
        return [entry async for chunk in chunks for entry in chunk.entries]


async def unless_objected(experiment: Awaitable[T]) -> T | None:
    """A probe that the server turns down costs only the fact that it was to show."""
    try:
        return await experiment
    except ApiError as error:
        if is_objection(error):
            return None
        raise


async def attempt(driver: Driver, fields: Mapping[str, Any], caller: Caller) -> list[Entry] | ApiError:
    """One token generated with `fields`, or the server's objection to them."""
    prompt = await driver.encode(PROBE_TEXT, caller)
    try:
        return await generate_entries(driver, prompt, {**fields, "max_tokens": 1}, None, caller)
    except ApiError as error:
        if is_objection(error):
            return error
        raise


async def ordinary_tokens(driver: Driver, caller: Caller) -> tuple[int, int]:
    """Two tokens that any vocabulary has, and that are whole characters and end nothing."""
    first, second = await driver.split(["walrus", "7"], caller)
    return first[-1], second[-1]


async def applies_bias(driver: Driver, caller: Caller) -> bool:
    forced, _ = await ordinary_tokens(driver, caller)
    result = await attempt(driver, {"logit_bias": {str(forced): _FORCE}}, caller)
    return isinstance(result, list) and [entry.id for entry in result] == [forced]


async def probe_view(
    driver: Driver,
    caller: Caller,
    *,
    alternatives: int,
    with_bias: bool,
    harmful: SamplingSetting = SamplingSetting.NONE,
) -> View:
    """Generates under each influence. Each test is one that neither the model's answer nor its precision can sway.

    A grammar is not probed: compiling one is slow and ends some servers. It is reported as unsure.
    """
    if alternatives < _FEWEST_ALTERNATIVES:
        return View(unsure=SamplingSetting.ALL)
    trial = _Trial(driver, await driver.encode(PROBE_TEXT, caller), min(alternatives, USUAL_ALTERNATIVES), caller)
    tests = {influence: partial(trial.shows_truncation, fields) for influence, fields in _TRUNCATIONS.items()}
    tests[SamplingSetting.TEMPERATURE] = partial(trial.shows_temperature)
    if with_bias:
        tests |= {
            SamplingSetting.BIAS: partial(trial.shows_bias),
            SamplingSetting.PENALTIES: partial(trial.shows_penalties),
        }
    shows, unsure = SamplingSetting.NONE, SamplingSetting.ALL
    for influence, test in tests.items():
        verdicts = set(await unless_objected(test()) or ()) if influence not in harmful else set()
        if verdicts == {True}:
            shows |= influence
        if verdicts in ({True}, {False}):
            unsure &= ~influence
    return View(shows, unsure)


@dataclass(frozen=True, slots=True)
class _Trial:
    """A test says of each token whether its values show the setting. A server may treat the first differently."""

    driver: Driver
    prompt: Prompt
    alternatives: int
    caller: Caller

    async def shows_truncation(self, fields: Mapping[str, Any]) -> list[Fact]:
        entries = await self._generate({"temperature": 1.0, **fields})
        return [len(entry.top) < self.alternatives for entry in entries]

    async def shows_temperature(self) -> list[Fact]:
        entries = await self._generate({"temperature": _COLD})
        tokens = [*self.prompt.ids, *(entry.id for entry in entries)]
        raw = await self.driver.score(tokens, range(len(self.prompt.ids), len(tokens)), self.alternatives, self.caller)
        return [_is_stretched(entry, truth) for entry, truth in zip(entries, raw, strict=True)]

    async def shows_bias(self) -> list[Fact]:
        """No model is certain of two different tokens."""
        tokens = await ordinary_tokens(self.driver, self.caller)
        runs = [await self._generate({"logit_bias": {str(token): _FORCE}}) for token in tokens]
        return [all((entry.logprob or 0) > -0.1 for entry in pair) for pair in zip(*runs, strict=True)]

    async def shows_penalties(self) -> list[Fact]:
        """One token is forced again and again. If the bias shows too, the runner-up's value tells."""
        forced, other = await ordinary_tokens(self.driver, self.caller)
        fields = {"logit_bias": {str(forced): _FORCE, str(other): _RUNNER_UP}, "max_tokens": _PENALISED_TOKENS}
        plain = await self._generate(fields)
        penalised = await self._generate(fields | dict.fromkeys(PENALTY_FIELDS, 2.0))
        if {entry.id for entry in (*plain, *penalised)} != {forced}:
            return [None]
        before, after = (dict(run[-1].top) | {forced: run[-1].logprob or 0} for run in (plain, penalised))
        return [any(abs(before[token] - after[token]) > _PENALTY_EFFECT for token in before.keys() & after.keys())]

    async def _generate(self, fields: Mapping[str, Any]) -> list[Entry]:
        fields = {"max_tokens": 2, "ignore_eos": True, **fields}
        return await generate_entries(self.driver, self.prompt, fields, self.alternatives, self.caller)


def _is_stretched(entry: Entry, raw: Entry) -> Fact:
    """Whether the cold temperature has pulled the list apart, or pushed its end out of float32's range."""
    if len(entry.top) < len(raw.top):
        return True
    spread, raw_spread = (listed.top.logprobs[0] - listed.top.logprobs[-1] for listed in (entry, raw))
    return spread > raw_spread / math.sqrt(_COLD) if raw_spread > 0 else None


def are_logits(rows: Sequence[Sequence[float]], vocabulary_size: int) -> bool:
    """Whether rows of top values cannot be logprobs: too much mass, or a best token below uniform."""
    uniform = -math.log(vocabulary_size)
    return any(max(row) > 0.01 or sum(map(math.exp, row)) > 1.05 or max(row) < uniform - 0.5 for row in rows)


async def rendering(driver: Driver, fields: Json, caller: Caller) -> str | None:
    """The prompt that the server makes of a conversation, unless it objects."""
    prompt = await unless_objected(driver.encode_chat(fields, caller))
    return None if prompt is None else prompt.text
