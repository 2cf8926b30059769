"""An admitted task: the slots that it holds, and how far it has come through them.

Progress is read from the cache and never noted in advance, so work that was planned and not done is planned again.
"""

from collections.abc import Container, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from logparity_contract.errors import ApiError
from logparity_engine.prefixes import Prefixes, Tree
from logparity_engine.tasks import Task
from logparity_engine.values import alternatives_in, entry_from
from logparity_kernels.tiles import Chain

Row = tuple["Run", int]  # a token to compute, by its index in the run


class Run:
    def __init__(self, task: Task, tree: Tree, slots: list[int], cache: Prefixes, number: int) -> None:
        self.task = task
        self.slots = slots
        self.number = number  # in order of admission
        self._cache = cache
        self._parents, self._paths = tree.parents, tree.paths
        # A branch's last token is scored from its parent's state, so the model never reads it.
        self._inner = list(range(len(slots))) if task.sampler else sorted(set(tree.parents[1:]))
        self._read = 0  # the inner tokens before this are computed
        self._scored = len(task.context) if task.branches else len(slots)  # the tokens before this are measured

        # The slots up to the first token that does not follow from the one before it, with room for all to come.
        self._trunk_length = next((i for i, parent in enumerate(tree.parents) if parent != i - 1), len(slots))
        self._trunk = np.empty(self._trunk_length + (task.sampler.sampling.max_tokens if task.sampler else 0), np.int32)
        self._trunk[: self._trunk_length] = slots[: self._trunk_length]

    def can_draw(self, after: Container[int] = ()) -> bool:
        """Once the slots in `after` have been computed too."""
        last = self.slots[-1]
        return not (self.task.over or self.task.branches) and (bool(self._cache.computed[last]) or last in after)

    def append(self, slot: int) -> None:
        index = len(self.slots)
        self._trunk[index], self._trunk_length = slot, index + 1
        self.slots.append(slot)
        self._parents.append(index - 1)
        self._inner.append(index)

    def count_unread(self) -> int:
        while self._read < len(self._inner) and self._cache.computed[self.slots[self._inner[self._read]]]:
            self._read += 1
        return len(self._inner) - self._read

    def claim_unread(self, claimed: dict[int, Row], most: int) -> int:
        """Add up to `most` slots that are neither computed nor claimed, and say how many."""
        count = 0
        for place in range(self._read, len(self._inner)):
            if count == most:
                break
            index = self._inner[place]
            if not self._cache.computed[slot := self.slots[index]] and slot not in claimed:
                claimed[slot] = self, index
                count += 1
        return count

    def chains(self, indices: Sequence[int]) -> Iterator[Chain]:
        tokens = []
        for index, following in zip(indices, [*indices[1:], None], strict=True):
            tokens.append(self._cache.tokens[self.slots[index]])
            if following is None or self._parents[following] != index:
                yield Chain(self._path_to(index), tokens)
                tokens = []

    def _path_to(self, index: int) -> NDArray[np.int32]:
        branch = []
        while index >= self._trunk_length:
            branch.append(self.slots[index])
            index = self._parents[index]
        trunk = self._trunk[: index + 1]
        return np.concatenate([trunk, branch[::-1]], dtype=np.int32) if branch else trunk

    def claim_unmeasured(self, claimed: dict[int, int], most: int, size: int) -> None:
        """Add slots that can be measured now, each with the alternatives it needs, until `most` are claimed."""
        wanted = min(self.task.alternatives, size)
        for index in range(self._scored, len(self.slots)) if self.task.branches else ():
            if not self._is_measured(slot := self.slots[index], wanted):
                if not self._cache.computed[self._cache.parents[slot]] or (
                    len(claimed) >= most and slot not in claimed
                ):
                    return
                claimed[slot] = max(wanted, claimed.get(slot, 0))

    def give_scores_if_complete(self, size: int) -> None:
        task, cache = self.task, self._cache
        if task.over or not task.branches:
            return
        while self._scored < len(self.slots):
            if not self._is_measured(self.slots[self._scored], min(task.alternatives, size)):
                return
            self._scored += 1
        paths = ([self.slots[index] for index in path] for path in self._paths)
        try:
            task.give_scores(
                [[entry_from(cache.measures[s], cache.tokens[s], task.alternatives) for s in path] for path in paths]
            )
        except ApiError as error:
            task.fail(error)

    def _is_measured(self, slot: int, alternatives: int) -> bool:
        return alternatives_in(self._cache.measures[slot]) >= alternatives
