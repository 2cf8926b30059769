"""Tiny requests that show what a server's numbers mean. They work through a driver, so on any backend."""

import math
from collections.abc import Mapping, Sequence
from contextlib import aclosing
from typing import Any

from logparity_adapters.client.reading import is_objection
from logparity_contract.backend import Caller, Detail, Driver, Job
from logparity_contract.entries import Entry
from logparity_contract.errors import ApiError
from logparity_contract.influences import NEUTRAL_SAMPLING, Influence, View
from logparity_contract.prompt import Prompt

# A model goes on repeating this, so a penalty falls on a likely token.
PROBE_TEXT = "one one one one one one one one"
CONVERSATION = [
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "Hi."},
    {"role": "user", "content": "Name a colour."},
]
_ALTERNATIVES = 3
# Each setting below moves some value by nats; bfloat16 alone moves one by tenths.
_EFFECT = 0.7
_SETTINGS: Mapping[Influence, Mapping[str, Any]] = {
    Influence.TEMPERATURE: {"temperature": 2.0},
    Influence.TOP_P: {"temperature": 1.0, "top_p": 1e-5},
    Influence.TOP_K: {"temperature": 1.0, "top_k": 2},  # SGLang treats 1 as temperature 0
    Influence.MIN_P: {"temperature": 1.0, "min_p": 0.999},
    Influence.PENALTIES: {"presence_penalty": 2.0, "frequency_penalty": 2.0},
}


async def generate_entries(
    driver: Driver, prompt: Prompt, fields: Mapping[str, Any], alternatives: int | None, caller: Caller
) -> list[Entry]:
    job = Job(
        fields={**NEUTRAL_SAMPLING, "temperature": 0.0, **fields}, alternatives=alternatives, detail=Detail.TOKENS
    )
    async with aclosing(driver.generate(prompt, job, caller)) as chunks:
        return [entry async for chunk in chunks for entry in chunk.entries]


async def attempt(driver: Driver, fields: Mapping[str, Any], caller: Caller) -> list[Entry] | ApiError:
    """One token generated with `fields`, or the server's objection to them."""
    prompt = await driver.encode(PROBE_TEXT, caller)
    try:
        return await generate_entries(driver, prompt, {**fields, "max_tokens": 1}, None, caller)
    except ApiError as error:
        if is_objection(error):
            return error
        raise


async def applies_bias(driver: Driver, caller: Caller) -> bool:
    forced = (await driver.encode("walrus", caller, add_special_tokens=False)).ids[-1]
    result = await attempt(driver, {"logit_bias": {str(forced): 100.0}}, caller)
    return isinstance(result, list) and [entry.id for entry in result] == [forced]


async def probe_view(driver: Driver, caller: Caller, *, alternatives: int, with_bias: bool) -> View:
    """Generate under each influence, and compare the values with the raw scores of the same tokens.

    A grammar is not probed: compiling one is slow and ends some servers. It is reported as unsure.
    """
    if alternatives < _ALTERNATIVES:
        return View(unsure=Influence.ALL)
    prompt = await driver.encode(PROBE_TEXT, caller)
    settings = dict(_SETTINGS)
    if with_bias:
        settings[Influence.BIAS] = {"logit_bias": {str(prompt.ids[-1]): -20.0}}
    shows, unsure = Influence.NONE, Influence.GRAMMAR | Influence.OTHER
    for influence, fields in settings.items():
        # Two tokens, because a server may treat the first, from the prefill, differently from the rest.
        two_tokens = {**fields, "max_tokens": 2, "ignore_eos": True}
        entries = await generate_entries(driver, prompt, two_tokens, _ALTERNATIVES, caller)
        tokens = [*prompt.ids, *(entry.id for entry in entries)]
        raw = await driver.score(tokens, range(len(prompt.ids), len(tokens)), _ALTERNATIVES, caller)
        moved = [_distance(entry, truth) > _EFFECT for entry, truth in zip(entries, raw, strict=True)]
        if influence is Influence.PENALTIES:
            moved = moved[1:]  # they act on what has been generated
        elif influence is Influence.BIAS:
            moved = [any(moved)]  # the banned token need not be likely twice
        if moved and all(moved):
            shows |= influence
        elif any(moved) or not _was_testable(influence, entries, raw, prompt):
            unsure |= influence
    return View(shows, unsure)


def _was_testable(influence: Influence, entries: Sequence[Entry], raw: Sequence[Entry], prompt: Prompt) -> bool:
    """Whether the setting would have moved a listed value. Only then does "nothing moved" prove anything."""
    if influence is Influence.PENALTIES:
        return len(raw) > 1 and entries[0].id in dict(raw[1].top)
    if influence is Influence.BIAS:
        return prompt.ids[-1] in dict(raw[0].top)
    if influence is Influence.TEMPERATURE:
        return all(entry.top[0][1] > -5 for entry in raw)  # a flat distribution stays flat
    return True


def _distance(entry: Entry, raw: Entry) -> float:
    if entry.logprob is None or raw.logprob is None or len(entry.top) != len(raw.top):
        return math.inf
    pairs = [(entry.logprob, raw.logprob), *((a[1], b[1]) for a, b in zip(entry.top, raw.top, strict=True))]
    return max(abs(given - true) for given, true in pairs)


def are_logits(rows: Sequence[Sequence[float]], vocabulary_size: int) -> bool:
    """Whether rows of top values cannot be logprobs: too much mass, or a best token below uniform."""
    uniform = -math.log(vocabulary_size)
    return any(max(row) > 0.01 or sum(map(math.exp, row)) > 1.05 or max(row) < uniform - 0.5 for row in rows)
