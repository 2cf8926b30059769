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
from logparity_kernels.rules import Draw, Rule, Settings, rule_tables
from logparity_kernels.selection import Kernels

# The values at one token, four bytes each: its logprob, its rank, the alternatives' logprobs and their ids.
Measure = bytes
UNMEASURED: Measure = b""
_TEMPERATURE = Settings._fields.index("temperature")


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


class Draws:
    """The next token of each of some tasks. Their rules do not rest on the logits, so they can travel with a pass."""

    def __init__(self, tasks: Sequence[Task], size: int) -> None:
        self.tasks = tasks
        self._samplers = [task.sampler for task in tasks if task.sampler]
        self._rules = [_rule(task, sampler) for task, sampler in zip(tasks, self._samplers, strict=True)]
        self.tables = rule_tables(self._rules, size)

    def give(self, logits: Logits, tables: Sequence[Tensor], kernels: Kernels) -> None:
        """Each task has a row of `logits`, and the `tables` are beside them. A task that cannot go on fails alone."""
        draw = kernels.sample(logits.values, self._rules, tables)
        found = self._measure(logits, draw, tables[0], kernels)
        tokens = draw.token.cpu().tolist()
        for row, (task, sampler, token) in enumerate(zip(self.tasks, self._samplers, tokens, strict=True)):
            if task.over:
                continue
            try:
                if token < 0:
                    raise _no_token(logits.values[row])
                task.give_chunk(sampler.accept(entry_from(found[row], token, sampler.alternatives)))
            except ApiError as error:
                task.fail(error)

    def _measure(self, logits: Logits, draw: Draw, settings: Tensor, kernels: Kernels) -> dict[int, Measure]:
        """Every row is read in each meaning that any has, since picking rows would take another upload."""
        size = logits.values.shape[1]
        found: dict[int, Measure] = {}
        by_meaning: dict[Meaning, list[int]] = {}
        for row, (sampler, rule) in enumerate(zip(self._samplers, self._rules, strict=True)):
            by_meaning.setdefault(_plainest(sampler.meaning, rule, size), []).append(row)
        for meaning, rows in by_meaning.items():
            source = logits
            if meaning == "sampling":
                source = kernels.summarize(draw.scores)
            elif meaning == "temperature":
                distances = logits.values - logits.peaks.amax(1, keepdim=True)
                source = kernels.summarize(distances.div_(settings[:, _TEMPERATURE, None]))
            listed = max(self._samplers[row].alternatives for row in rows)
            every = measures(kernels.read_drawn(source, draw.token, listed))
            found |= {row: every[row] for row in rows}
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
