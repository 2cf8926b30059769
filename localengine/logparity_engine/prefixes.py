"""The cache's bookkeeping: a trie with one slot of memory for each token.

Tasks that begin alike hold the same slots, whether these have been computed yet or not. That one fact gives prefix
reuse, sharing within a batch and option tries. Slots that nobody holds stay until they are needed.

A slot is a number into flat tables. As objects, a full cache would stop the garbage collector for seconds.
"""

from array import array
from collections import OrderedDict
from collections.abc import Sequence

from logparity_engine.values import UNMEASURED

_NONE = -1
# A first token is known by its salt and id, and any other by its parent's slot and its id in one number.
_Key = int | tuple[str | None, int]


class Tree:
    """A context and its branches, with shared tokens once. Each token comes right before all that descend from it."""

    def __init__(self, context: Sequence[int], branches: Sequence[Sequence[int]]) -> None:
        self.tokens = list(context)
        self.parents = list(range(-1, len(context) - 1))
        self.paths: list[list[int]] = [[] for _ in branches]  # each branch's indices
        path: list[int] = []
        for number in sorted(range(len(branches)), key=lambda number: list(branches[number])):
            branch, shared = branches[number], 0
            while shared < min(len(path), len(branch)) and self.tokens[path[shared]] == branch[shared]:
                shared += 1
            path = self.paths[number] = path[:shared]
            for token in branch[shared:]:
                self.parents.append(path[-1] if path else len(context) - 1)
                path.append(len(self.tokens))
                self.tokens.append(token)


class Prefixes:
    def __init__(self, capacity: int) -> None:
        self.tokens, self.parents, self._holders, self._children = (array("i", [0]) * capacity for _ in range(4))
        self.computed = bytearray(capacity)  # whether a slot has its token's keys, values and last hidden state
        self.measures = [UNMEASURED] * capacity
        self._slots: dict[_Key, int] = {}
        self._salts: dict[int, str | None] = {}  # of first tokens
        self._free = array("i", range(capacity - 1, -1, -1))
        # Longest idle first. Whoever holds a slot holds its parent and lets go of that later, so the first is a leaf.
        self._idle: OrderedDict[int, None] = OrderedDict()

    @property
    def room(self) -> int:
        return len(self._free) + len(self._idle)

    @property
    def held(self) -> int:
        return len(self.tokens) - self.room

    def hold(self, tree: Tree, salt: str | None, spare: int) -> list[int] | None:
        """A slot for each token, or None if that would leave less than `spare` room."""
        find, holders = self._slots.get, self._holders
        slots = [find((salt, tree.tokens[0]), _NONE)]
        for token, parent in zip(tree.tokens[1:], tree.parents[1:], strict=True):
            slots.append(find(slots[parent] << 32 | token, _NONE))
        if sum(slot == _NONE or not holders[slot] for slot in slots) + spare > self.room:
            return None
        # What is there is held first, so that making room for the rest does not evict it.
        for slot in slots:
            if slot != _NONE:
                self._hold(slot)
        for index, slot in enumerate(slots):
            if slot == _NONE:
                slots[index] = self._add(slots[tree.parents[index]] if index else _NONE, tree.tokens[index], salt)
        return slots

    def extend(self, parent: int, token: int) -> int | None:
        """Hold one more token, if there is room."""
        if (slot := self._slots.get(parent << 32 | token)) is not None:
            self._hold(slot)
            return slot
        return self._add(parent, token, None) if self.room else None

    def release(self, slots: Sequence[int]) -> None:
        for slot in reversed(slots):
            self._holders[slot] -= 1
            if self._holders[slot]:
                continue
            if self.computed[slot] or self.measures[slot] or self._children[slot]:
                self._idle[slot] = None
            else:
                self._remove(slot)

    def _hold(self, slot: int) -> None:
        if not self._holders[slot]:
            del self._idle[slot]
        self._holders[slot] += 1

    def _add(self, parent: int, token: int, salt: str | None) -> int:
        if not self._free:
            self._remove(self._idle.popitem(last=False)[0])
        slot = self._free.pop()
        self.tokens[slot], self.parents[slot], self._holders[slot] = token, parent, 1
        if parent == _NONE:
            self._slots[salt, token], self._salts[slot] = slot, salt
        else:
            self._slots[parent << 32 | token] = slot
            self._children[parent] += 1
        return slot

    def _remove(self, slot: int) -> None:
        token, parent = self.tokens[slot], self.parents[slot]
        if parent == _NONE:
            del self._slots[self._salts.pop(slot), token]
        else:
            del self._slots[parent << 32 | token]
            self._children[parent] -= 1
        self.computed[slot], self.measures[slot] = False, UNMEASURED
        self._free.append(slot)
