"""Continuous batching. A step is one forward pass, then the head for scored tokens, then each generator's draw."""

import itertools
from collections.abc import Container, Hashable, Sequence
from functools import partial
from operator import attrgetter, itemgetter

import numpy as np
import torch
from torch import Tensor

from logparity_engine.batch_limits import BatchLimit, no_memory
from logparity_engine.path_choice import Fit
from logparity_engine.prefixes import Prefixes, Tree
from logparity_engine.runs import Row, Run
from logparity_engine.tasks import Runner, Task
from logparity_engine.values import Draws, measures
from logparity_kernels.uploading import upload

# Admission leaves each running generator this many slots, so that a newcomer is not turned out again at once.
_HEADROOM = 16

_BranchPoint = tuple[int, list[int]]  # a slot, and those of its children that are to be measured


class _Drawing:
    """The draws of some runs, with the slots that they draw from."""

    def __init__(self, runs: Sequence[Run], size: int) -> None:
        self.runs = runs
        self.draws = Draws([run.task for run in runs], size)
        self.arrays = [np.array([run.slots[-1] for run in runs], np.int64), *self.draws.tables]
        self.uploaded: Sequence[Tensor] = ()


class Batcher(Runner):
    def __init__(self, fit: Fit, *, context_length: int, step_tokens: int, max_running: int) -> None:
        self.network, self.variance = fit
        self.device = self.network.device
        self.vocabulary_size = self.network.head.matrix.outputs
        self.capacity = self.network.capacity
        self.context_length = min(context_length, self.capacity)
        self.prefixes = Prefixes(self.capacity)
        self._step_tokens = step_tokens
        self._max_running = max_running
        self._runs: list[Run] = []
        self._numbers = itertools.count()
        self._just_served: set[Hashable] = set()
        self._without_room: Task | None = None  # not tried again until something is released
        self._passes = BatchLimit("a forward pass", step_tokens + max_running)
        self._scorings = BatchLimit("scoring", self.network.kernels.head_rows(self.vocabulary_size))
        self._draws = BatchLimit("sampling", max_running)

    @property
    def running(self) -> list[Task]:
        return [run.task for run in self._runs]

    def admit(self, task: Task) -> bool:
        if len(self._runs) >= self._max_running or task is self._without_room:
            return False
        tree = Tree([*task.context, *(task.sampler.generated if task.sampler else ())], task.branches)
        spare = _HEADROOM * sum(run.task.sampler is not None for run in self._runs)
        slots = self.prefixes.hold(tree, task.origin.salt, spare)
        if slots is None:
            self._without_room = task
            return False
        self._runs.append(Run(task, tree, slots, self.prefixes, next(self._numbers)))
        return True

    def step(self) -> list[Task]:
        # Owners take turns at the front, so a long prompt delays a short one by a step and no more.
        self._runs.sort(key=lambda run: run.task.owner in self._just_served)
        self._just_served = set()
        claimed = self._claim_unread()
        foreseen = _Drawing(self._able_to_draw(after=claimed), self.vocabulary_size)
        # A token's ancestors are claimed before it, so the pass can be cut anywhere.
        if too_much := self._passes.run(list(claimed.values()), partial(self._compute, drawing=foreseen)):
            run, index = too_much
            self._fail_holders([run.slots[index]])
        self._measure()
        return self._draw(foreseen)

    def empty_cache(self) -> None:
        """Only while nothing runs."""
        self.prefixes = Prefixes(self.network.capacity)

    def retire(self) -> None:
        for run in [run for run in self._runs if run.task.over]:
            self._release(run)

    def _claim_unread(self) -> dict[int, Row]:
        claimed: dict[int, Row] = {}
        unread = [(run, run.count_unread()) for run in self._runs]
        # A generator's one token always gets in. Prompts share the budget.
        for run in (run for run, count in unread if count == 1):
            run.claim_unread(claimed, 1)
        limit = len(claimed) + self._step_tokens
        for run in (run for run, count in unread if count > 1):
            if run.claim_unread(claimed, limit - len(claimed)):
                self._just_served.add(run.task.owner)
        return claimed

    def _able_to_draw(self, after: Container[int] = ()) -> list[Run]:
        """Oldest first."""
        return sorted((run for run in self._runs if run.can_draw(after)), key=attrgetter("number"))

    def _compute(self, rows: Sequence[Row], drawing: _Drawing) -> None:
        by_run = itertools.groupby(rows, itemgetter(0))
        chains = [chain for run, own in by_run for chain in run.chains([index for _, index in own])]
        drawing.uploaded = ()  # a pass that fails has still overwritten them
        drawing.uploaded = self.network.compute(chains, drawing.arrays)
        for run, index in rows:
            self.prefixes.computed[run.slots[index]] = True

    def _measure(self) -> None:
        claimed: dict[int, int] = {}
        for run in self._runs:
            run.claim_unmeasured(claimed, self._step_tokens, self.vocabulary_size)
        branch_points: dict[int, list[int]] = {}
        for slot in claimed:
            branch_points.setdefault(self.prefixes.parents[slot], []).append(slot)
        measure = partial(self._measure_branch_points, k=max(claimed.values(), default=0))
        if too_much := self._scorings.run(list(branch_points.items()), measure):
            self._fail_holders(too_much[1])
        for run in self._runs:
            run.give_scores_if_complete(self.vocabulary_size)

    def _measure_branch_points(self, branch_points: Sequence[_BranchPoint], k: int) -> None:
        logits = self.network.logits(torch.tensor([parent for parent, _ in branch_points]))
        rows = torch.tensor([row for row, (_, children) in enumerate(branch_points) for _ in children])
        slots = [slot for _, children in branch_points for slot in children]
        targets = torch.tensor([self.prefixes.tokens[slot] for slot in slots])
        for slot, measure in zip(slots, measures(self.network.kernels.read(logits, rows, targets, k)), strict=True):
            self.prefixes.measures[slot] = measure

    def _draw(self, foreseen: _Drawing) -> list[Task]:
        drawn: list[Run] = []

        def draw(runs: Sequence[Run]) -> None:
            drawing = foreseen if runs == foreseen.runs else _Drawing(runs, self.vocabulary_size)
            slots, *tables = drawing.uploaded or upload(drawing.arrays, self.device)
            drawing.draws.give(self.network.logits(slots), tables, self.network.kernels)
            drawn.extend(runs)

        if too_much := self._draws.run(self._able_to_draw(), draw):
            too_much.task.fail(no_memory())
        self.retire()
        return self._hold_drawn(drawn)

    def _hold_drawn(self, drawn: list[Run]) -> list[Task]:
        turned_out = []
        for run in drawn:
            # When the cache is full the youngest task makes room, so the oldest always finishes.
            while run.slots and (sampler := run.task.sampler):
                if (slot := self.prefixes.extend(run.slots[-1], sampler.generated[-1])) is not None:
                    run.append(slot)
                    break
                youngest = max(self._runs, key=attrgetter("number"))
                self._release(youngest)
                turned_out.append(youngest.task)
        return turned_out

    def _fail_holders(self, slots: list[int]) -> None:
        for run in self._runs:
            if not set(slots).isdisjoint(run.slots):
                run.task.fail(no_memory())

    def _release(self, run: Run) -> None:
        self._runs.remove(run)
        self.prefixes.release(run.slots)
        run.slots.clear()
        self._without_room = None
