"""Continuous batching. A step is one forward pass, then the head for scored tokens, then each generator's draw."""

import itertools
from collections import defaultdict
from collections.abc import Hashable

import torch

from logparity_engine.packed import PackedNetwork
from logparity_engine.prefixes import Node, Prefixes, Tree
from logparity_engine.runs import Run
from logparity_engine.tasks import Runner, Task
from logparity_engine.values import draw_next, measures
from logparity_kernels.head import read_fork
from logparity_kernels.selection import Kernels

# Admission leaves each running generator this many slots, so that a newcomer is not turned out again at once.
_HEADROOM = 16
# From this many scored tokens after one parent, its logits are written out once instead of computed for each.
_WIDE_FORK = 32


class Batcher(Runner):
    def __init__(
        self, network: PackedNetwork, kernels: Kernels, *, context_length: int, step_tokens: int, max_running: int
    ) -> None:
        self.vocabulary_size = len(network.head.weight)
        self.capacity = network.capacity
        self.context_length = min(context_length, network.capacity)
        self.network = network
        self.prefixes = Prefixes(network.capacity)
        self._kernels = kernels
        self._step_tokens = step_tokens
        self._max_running = max_running
        self._runs: list[Run] = []
        self._numbers = itertools.count()
        self._just_served: set[Hashable] = set()

    @property
    def running(self) -> list[Task]:
        return [run.task for run in self._runs]

    def admit(self, task: Task) -> bool:
        if len(self._runs) >= self._max_running:
            return False
        tree = Tree([*task.context, *(task.sampler.generated if task.sampler else ())], task.branches)
        spare = _HEADROOM * sum(run.task.sampler is not None for run in self._runs)
        nodes = self.prefixes.hold(tree, task.origin.salt, spare)
        if nodes is not None:
            self._runs.append(Run(task, tree, nodes, next(self._numbers)))
        return nodes is not None

    def step(self) -> list[Task]:
        # Owners take turns at the front, so a long prompt delays a short one by a step and no more.
        self._runs.sort(key=lambda run: run.task.owner in self._just_served)
        self._just_served = set()
        self._compute()
        self._measure()
        return self._draw()

    def retire(self) -> None:
        for run in [run for run in self._runs if run.task.over]:
            self._release(run)

    def _compute(self) -> None:
        claimed: dict[Node, None] = {}
        # A generator's one token always gets in. Prompts share the budget.
        spans = [run.claim_unread(claimed, 1) for run in self._runs if run.unread == 1]
        limit = len(claimed) + self._step_tokens
        for run in self._runs:
            if run.unread and (span := run.claim_unread(claimed, limit - len(claimed))):
                spans.append(span)
                self._just_served.add(run.task.owner)
        if claimed:
            self.network.compute([node.token for node in claimed], [span for span in spans if span])
        for node in claimed:
            node.computed = True

    def _measure(self) -> None:
        claimed: dict[Node, int] = {}
        for run in self._runs:
            run.claim_unmeasured(claimed, self._step_tokens, self.vocabulary_size)
        if claimed:
            self._read_head(list(claimed), max(claimed.values()))
        for run in self._runs:
            run.give_scores_if_complete()

    def _read_head(self, nodes: list[Node], k: int) -> None:
        head, siblings = self.network.head, defaultdict(list)
        for node in nodes:
            siblings[node.parent_slot].append(node)
        forks = {slot: group for slot, group in siblings.items() if len(group) >= _WIDE_FORK}

        def ids(group: list[Node]) -> torch.Tensor:
            return torch.tensor([node.token for node in group], device=head.weight.device)

        readings = []
        if narrow := [node for node in nodes if node.parent_slot not in forks]:
            states = self.network.states([node.parent_slot for node in narrow])
            readings.append((narrow, self._kernels.read_head(head, states, ids(narrow), k)))
        if forks:
            rows = zip(forks.values(), head.logits(self.network.states(list(forks))), strict=True)
            readings += [(group, read_fork(logits, ids(group), k)) for group, logits in rows]
        for group, reading in readings:
            for node, measure in zip(group, measures(reading), strict=True):
                node.measure = measure

    def _draw(self) -> list[Task]:
        drawing = sorted((run for run in self._runs if run.can_draw), key=lambda run: run.number)
        if drawing:
            logits = self.network.head.logits(self.network.states([run.nodes[-1].slot for run in drawing]))
            draw_next([run.task for run in drawing], logits, self._kernels.sample)
        self.retire()
        turned_out = []
        for run in drawing:
            # When the cache is full the youngest task makes room, so the oldest always finishes.
            while run in self._runs and (sampler := run.task.sampler):
                if node := self.prefixes.extend(run.nodes[-1], sampler.generated[-1]):
                    run.append(node)
                    break
                youngest = max(self._runs, key=lambda run: run.number)
                self._release(youngest)
                turned_out.append(youngest.task)
        return turned_out

    def _release(self, run: Run) -> None:
        self._runs.remove(run)
        self.prefixes.release(run.nodes)
