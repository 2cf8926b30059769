"""Turns the kernels' tensors into entries. Scored and generated tokens take the same way, and so get the same bits."""

import math
import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from logparity_contract.entries import Alternatives, Entry
from logparity_contract.errors import ApiError, InvalidRequest, UpstreamFault
from logparity_engine.sampling import Meaning, Sampler
from logparity_engine.tasks import Task
from logparity_kernels.head import Logits, Reading
from logparity_kernels.rules import Draw, Rule, Settings
from logparity_kernels.selection import Kernels

# The values at one token, four bytes each: its logprob, its rank, the alternatives' logprobs and their ids.
Measure = bytes
UNMEASURED: Measure = b""


def measures(reading: Reading) -> list[Measure]:
    fields = reading.logprob[:, None], reading.rank[:, None], reading.top_logprobs, reading.top_ids
    table = torch.cat([field.view(torch.int32) for field in fields], 1).cpu().numpy()
    return [row.tobytes() for row in table]


def alternatives_in(measure: Measure) -> int:
    """-1 where nothing was measured."""
    return len(measure) // 8 - 1


def entry_from(measure: Measure, token: int, alternatives: int) -> Entry:
    kept = alternatives_in(measure)
    logprob, rank, *top = struct.unpack(f"fi{kept}f{kept}i", measure)
    if not math.isfinite(logprob):
        raise _not_finite()
    count = min(alternatives, kept)
    while count and top[count - 1] == -math.inf:
        count -= 1
    logprobs, ids = top[:count], top[kept : kept + count]
    if token in ids:  # among ties the picked token leads, so that a greedy pick reads as greedy
        ids.remove(token)
        ids.insert(logprobs.index(logprob), token)
    return Entry(token, logprob, Alternatives(ids, logprobs), rank)


def draw_next(tasks: Sequence[Task], logits: Logits, kernels: Kernels) -> None:
    """Give each task its next token, from its row of `logits`. A task that cannot go on fails alone."""
    samplers = [task.sampler for task in tasks if task.sampler]
    rules = [_rule(task, sampler) for task, sampler in zip(tasks, samplers, strict=True)]
    draw = kernels.sample(logits.values, rules)
    tokens = draw.token.cpu()
    found = _measure_draws(samplers, rules, logits, draw._replace(token=tokens.clamp(min=0)), kernels)
    for row, (task, sampler, token) in enumerate(zip(tasks, samplers, tokens.tolist(), strict=True)):
        if task.over:
            continue
        try:
            if token < 0:
                raise _no_token(logits.values[row])
            task.give_chunk(sampler.accept(entry_from(found[row], token, sampler.alternatives)))
        except ApiError as error:
            task.fail(error)


def _measure_draws(
    samplers: Sequence[Sampler], rules: Sequence[Rule], logits: Logits, draw: Draw, kernels: Kernels
) -> dict[int, Measure]:
    size = logits.values.shape[1]
    found: dict[int, Measure] = {}
    by_meaning: dict[Meaning, list[int]] = {}
    for row, (sampler, rule) in enumerate(zip(samplers, rules, strict=True)):
        by_meaning.setdefault(_plainest(sampler.meaning, rule, size), []).append(row)
    for meaning, rows in by_meaning.items():
        if meaning == "raw":
            source, places = logits, torch.tensor(rows)
        elif meaning == "sampling":
            source, places = kernels.summarize(draw.scores[rows]), torch.arange(len(rows))
        else:
            divisors = logits.values.new_tensor([[Settings.of(rules[row], size).temperature] for row in rows])
            tempered = logits.values[rows].sub_(logits.peaks[rows].amax(1, keepdim=True)).div_(divisors)
            source, places = kernels.summarize(tempered), torch.arange(len(rows))
        reading = kernels.read(source, places, draw.token[rows], max(samplers[row].alternatives for row in rows))
        found.update(zip(rows, measures(reading), strict=True))
    return found


def _plainest(meaning: Meaning, rule: Rule, size: int) -> Meaning:
    """Where two meanings are one distribution they are read as one, so they have the same bits."""
    if meaning == "raw":
        return meaning
    settings = Settings.of(rule, size)
    if meaning == "sampling" and (rule.adjusts or settings.cuts):
        return meaning
    return "raw" if settings.temperature == 1 else "temperature"


def _rule(task: Task, sampler: Sampler) -> Rule:
    try:
        return sampler.rule()
    except ApiError as error:
        task.fail(error)
        return Rule(key=0)


def _no_token(logits: Tensor) -> ApiError:
    if not torch.isfinite(logits.max()):
        return _not_finite()
    return InvalidRequest("min_tokens", "forbids every token that could come next; lower it")


def _not_finite() -> ApiError:
    return UpstreamFault("The model's logits are not finite. If it runs in half precision, try --dtype float32.")
