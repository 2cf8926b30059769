"""Turns the kernels' tensors into entries."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, get_args

import torch
from torch import Tensor

from logparity_contract.entries import Alternative, Alternatives, Entry
from logparity_contract.errors import ApiError, InvalidRequest, UpstreamFault
from logparity_engine.sampling import Meaning, Sampler
from logparity_engine.tasks import Task
from logparity_kernels.head import Reading
from logparity_kernels.rules import Rule, Settings
from logparity_kernels.selection import Sample
from logparity_kernels.topk import top_k

_COLUMN = {meaning: column for column, meaning in enumerate(get_args(Meaning))}


class Measure(NamedTuple):
    """The raw values at one token."""

    logprob: float
    rank: int
    top: list[Alternative]

    def entry(self, token: int, alternatives: int) -> Entry:
        return _entry(token, self.logprob, self.top[:alternatives], self.rank)


def measures(reading: Reading) -> list[Measure]:
    fields = reading.logprob, reading.rank, reading.top_ids, reading.top_logprobs
    rows = zip(*(field.tolist() for field in fields), strict=True)
    return [Measure(logprob, rank, list(zip(ids, values, strict=True))) for logprob, rank, ids, values in rows]


def draw_next(tasks: Sequence[Task], logits: Tensor, sample: Sample) -> None:
    """Give each task its next token, from its row of `logits`. A task that cannot go on fails alone."""
    samplers = [task.sampler for task in tasks if task.sampler]
    rules = [_rule(task, sampler) for task, sampler in zip(tasks, samplers, strict=True)]
    draw = sample(logits, rules)
    cut = [row for row, sampler in enumerate(samplers) if sampler.meaning == "sampling" and sampler.alternatives]
    scores = logits
    if cut:
        scores = logits.clone()
        scores[cut] = draw.scores[cut]
    best, ids = top_k(scores, max(sampler.alternatives for sampler in samplers))
    fields = draw.token, draw.logprobs, draw.log_masses, ids, best - best[:, :1]
    rows = zip(tasks, samplers, rules, logits, *(field.tolist() for field in fields), strict=True)
    for task, sampler, rule, row, token, logprobs, log_masses, top_ids, gaps in rows:
        if task.over:
            continue
        column = _COLUMN[sampler.meaning]
        divisor = Settings.of(rule, len(row)).temperature if sampler.meaning == "temperature" else 1
        top = {other: gap / divisor - log_masses[column] for other, gap in zip(top_ids, gaps, strict=True)}
        try:
            if token < 0:
                raise _no_token(row)
            entry = _entry(token, top.get(token, logprobs[column]), list(top.items())[: sampler.alternatives], None)
            task.give_chunk(sampler.accept(entry))
        except ApiError as error:
            task.fail(error)


def _rule(task: Task, sampler: Sampler) -> Rule:
    try:
        return sampler.rule()
    except ApiError as error:
        task.fail(error)
        return Rule(key=0)


def _entry(token: int, logprob: float, top: Iterable[Alternative], rank: int | None) -> Entry:
    if not math.isfinite(logprob):
        raise _not_finite()
    possible = [(other, min(value, 0.0)) for other, value in top if value > -math.inf]
    # Among ties the picked token leads, so that a greedy pick reads as greedy.
    possible.sort(key=lambda pair: (-pair[1], pair[0] != token))
    return Entry(token, min(logprob, 0.0), Alternatives.of(possible), rank)


def _no_token(logits: Tensor) -> ApiError:
    if not torch.isfinite(logits.max()):
        return _not_finite()
    return InvalidRequest("min_tokens", "forbids every token that could come next; lower it")


def _not_finite() -> ApiError:
    return UpstreamFault("The model's logits are not finite. If it runs in half precision, try --dtype float32.")
