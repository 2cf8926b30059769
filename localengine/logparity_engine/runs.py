"""An admitted task: the nodes that it holds, and how far it has come through them."""

import numpy as np

from logparity_contract.errors import ApiError
from logparity_engine.layout import Span
from logparity_engine.prefixes import Node, Tree
from logparity_engine.tasks import Task

_NO_END = np.iinfo(np.int64).max


class Run:
    def __init__(self, task: Task, tree: Tree, nodes: list[Node], number: int) -> None:
        self.task = task
        self.nodes = nodes
        self.number = number  # in order of admission
        self._paths = tree.paths
        self._scored = len(task.context) if task.branches else len(nodes)  # the nodes before this are measured
        self._read = 0  # the inner nodes before this are computed, or will be by the pass being planned

        # A branch's last token is scored from its parent's state, so the model never reads it.
        ends = np.array(tree.ends())
        inner = np.arange(len(nodes)) if task.sampler else np.flatnonzero(ends > np.arange(1, len(nodes) + 1))
        self._inner = [nodes[index] for index in inner]
        # Slots, positions and ends, with room for every token to come.
        self._table = np.empty((3, len(inner) + (task.sampler.sampling.max_tokens if task.sampler else 0)), np.int64)
        self._table[0, : len(inner)] = [node.slot for node in self._inner]
        self._table[1, : len(inner)] = np.array(tree.positions)[inner]
        self._table[2, : len(inner)] = _NO_END if task.sampler else np.searchsorted(inner, ends[inner])

    @property
    def unread(self) -> int:
        return len(self._inner) - self._read

    @property
    def can_draw(self) -> bool:
        return not (self.task.over or self.task.branches) and self.nodes[-1].computed

    def append(self, node: Node) -> None:
        self._table[:, len(self._inner)] = node.slot, len(self._inner), _NO_END
        self.nodes.append(node)
        self._inner.append(node)

    def claim_unread(self, claimed: dict[Node, None], most: int) -> Span | None:
        """Add up to `most` nodes that are neither computed nor claimed, and say what they attend to."""
        queries: list[int] = []
        while self._read < len(self._inner):
            node = self._inner[self._read]
            if not node.computed and node not in claimed:
                if len(queries) == most:
                    break
                claimed[node] = None
                queries.append(self._read)
            self._read += 1
        if not queries:
            return None
        slots, positions, ends = self._table[:, : queries[-1] + 1]
        return Span(slots, positions, ends, np.array(queries))

    def claim_unmeasured(self, claimed: dict[Node, int], most: int, size: int) -> None:
        """Add nodes that can be measured now, each with the alternatives it needs, until `most` are claimed."""
        wanted = min(self.task.alternatives, size)
        while self.task.branches and self._scored < len(self.nodes):
            node = self.nodes[self._scored]
            if node.measure is None or len(node.measure.top) < wanted:
                if not (node.parent and node.parent.computed) or (len(claimed) >= most and node not in claimed):
                    return
                claimed[node] = max(wanted, claimed.get(node, 0))
            self._scored += 1

    def give_scores_if_complete(self) -> None:
        task = self.task
        if task.over or not task.branches or self._scored < len(self.nodes):
            return
        paths = ([self.nodes[index] for index in path] for path in self._paths)
        try:
            scores = [[n.measure.entry(n.token, task.alternatives) for n in path if n.measure] for path in paths]
        except ApiError as error:
            task.fail(error)
        else:
            task.give_scores(scores)
