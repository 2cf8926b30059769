"""The measurements of an audit: generated values against scored ones, for the same tokens."""

import statistics
from collections.abc import Iterable, Sequence
from contextlib import aclosing
from dataclasses import replace

from logparity_contract.backend import Detail, Job, Model
from logparity_contract.caller import Caller
from logparity_contract.entries import Entry
from logparity_contract.prompt import Prompt
from logparity_contract.sampling import NEUTRAL_SAMPLING
from logparity_proxy.models.watch import Watch

LAST_TOKENS = 8  # they rest on everything before them
ALTERNATIVES = 5
_CONFIRMATIONS = 2


async def against_sent(
    watch: Watch, tokens: Sequence[int], last: Iterable[Entry], was_scored: bool, caller: Caller
) -> list[float]:
    """The differences from the values that were sent for the `last` tokens."""
    model = watch.model if watch.is_trusted() else watch.cautious
    if not (sent := [entry for entry in last if entry.logprob is not None]):  # a prompt's first has none
        return []
    if was_scored or model.profile.scoring is None:
        again = await _generated(model, tokens[:-1], 1, caller)
        return _gaps(sent[-1], again[0]) if again else []
    return await _against_scores(model, tokens, sent[-1:] if model.profile.scoring.steps else sent, caller)


async def sound_length(watch: Watch, tokens: Sequence[int], level: float, caller: Caller) -> int | None:
    """Up to what length the two paths agree, if they keep differing by over `level` near the end of these tokens."""
    model = watch.model if watch.is_trusted() else watch.cautious

    async def differ_after(length: int) -> bool:
        entries = await _generated(model, tokens[:length], LAST_TOKENS, caller)
        gaps = await _against_scores(model, [*tokens[:length], *(entry.id for entry in entries)], entries, caller)
        return bool(gaps) and statistics.fmean(gaps) > level

    length = max(_CONFIRMATIONS, len(tokens) - LAST_TOKENS)
    for shorter in range(_CONFIRMATIONS):
        if not await differ_after(length - shorter):
            return None
    while (length := length // 2) and await differ_after(length):
        pass
    return length


async def _generated(model: Model, prefix: Sequence[int], count: int, caller: Caller) -> list[Entry]:
    """Greedy values are raw on every server that has any."""
    logprobs = model.profile.logprobs
    if not (logprobs.views and model.profile.routes.completes):
        return []
    room = model.profile.context_length - len(prefix)
    fields = {**NEUTRAL_SAMPLING, **caller.identity, "temperature": 0, "max_tokens": min(count, room)}
    job = Job(fields=fields, alternatives=logprobs.usual_alternatives, detail=Detail.EVERY_TOKEN)
    async with aclosing(model.driver.generate(Prompt.from_ids(prefix, model.vocabulary), job, caller)) as chunks:
        return [entry async for chunk in chunks for entry in chunk.entries]


async def _against_scores(model: Model, tokens: Sequence[int], last: Sequence[Entry], caller: Caller) -> list[float]:
    scoring = model.profile.scoring
    if not last or scoring is None or not scoring.exact:
        return []
    if len(tokens) > min(filter(None, (scoring.longest, scoring.longest_unasked, model.profile.context_length))):
        return []
    count = min(ALTERNATIVES, model.profile.logprobs.max_alternatives)
    scored = await model.driver.rescore(tokens, range(len(tokens) - len(last), len(tokens)), count, caller)
    return [gap for entry, again in zip(last, scored, strict=True) for gap in _gaps(entry, again)]


def _gaps(sent: Entry, again: Entry) -> list[float]:
    known, compared = again.values, replace(sent, top=sent.top[:ALTERNATIVES]).values
    return [abs(value - known[token]) for token, value in compared.items() if token in known]
