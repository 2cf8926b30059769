"""The cache's bookkeeping: a trie with one node, and one slot of memory, for each token.

Tasks that begin alike hold the same nodes, whether these have been computed yet or not. That one fact gives prefix
reuse, sharing within a batch and option tries. Nodes that nobody holds stay until their slots are needed.
"""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from logparity_engine.values import Measure


@dataclass(eq=False, slots=True)
class Node:
    token: int
    slot: int
    parent: "Node | None" = field(repr=False)
    key: Hashable  # among its siblings
    children: dict[Hashable, "Node"] = field(default_factory=dict, repr=False)
    holders: int = 0
    computed: bool = False  # whether the slot has this token's keys, values and last hidden state
    measure: Measure | None = None

    @property
    def parent_slot(self) -> int:
        assert self.parent is not None, "a first token is never scored"
        return self.parent.slot


class Tree:
    """A context and its branches, with shared tokens once. Each token comes right before all that descend from it."""

    def __init__(self, context: Sequence[int], branches: Sequence[Sequence[int]]) -> None:
        self.tokens = list(context)
        self.parents = list(range(-1, len(context) - 1))
        self.positions = list(range(len(context)))
        self.paths: list[list[int]] = [[] for _ in branches]  # each branch's indices
        path: list[int] = []
        for number in sorted(range(len(branches)), key=lambda number: list(branches[number])):
            branch, shared = branches[number], 0
            while shared < min(len(path), len(branch)) and self.tokens[path[shared]] == branch[shared]:
                shared += 1
            path = self.paths[number] = path[:shared]
            for token in branch[shared:]:
                self.parents.append(path[-1] if path else len(context) - 1)
                self.positions.append(len(context) + len(path))
                path.append(len(self.tokens))
                self.tokens.append(token)

    def ends(self) -> list[int]:
        """For each token, the index after its last descendant."""
        ends = list(range(1, len(self.tokens) + 1))
        for index in range(len(ends) - 1, 0, -1):
            ends[self.parents[index]] = max(ends[self.parents[index]], ends[index])
        return ends


class Prefixes:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._roots: dict[Hashable, Node] = {}
        self._free = list(range(capacity - 1, -1, -1))
        # Longest idle first. Whoever holds a node holds its parent and lets go of that later, so the first is a leaf.
        self._idle: OrderedDict[Node, None] = OrderedDict()

    @property
    def room(self) -> int:
        return len(self._free) + len(self._idle)

    @property
    def held(self) -> int:
        return self._capacity - self.room

    def hold(self, tree: Tree, salt: str | None, spare: int) -> list[Node] | None:
        """A node for each token, or None if that would leave less than `spare` room."""
        keys: list[Hashable] = [(salt, tree.tokens[0]), *tree.tokens[1:]]
        found = [self._roots.get(keys[0])]
        for key, parent in zip(keys[1:], tree.parents[1:], strict=True):
            above = found[parent]
            found.append(above and above.children.get(key))
        if sum(node is None or not node.holders for node in found) + spare > self.room:
            return None
        nodes: list[Node] = []
        for token, key, parent in zip(tree.tokens, keys, tree.parents, strict=True):
            nodes.append(self._hold(nodes[parent] if nodes else None, key, token))
        return nodes

    def extend(self, parent: Node, token: int) -> Node | None:
        """Hold one more token, if there is room."""
        return self._hold(parent, token, token) if self.room or token in parent.children else None

    def release(self, nodes: Sequence[Node]) -> None:
        for node in reversed(nodes):
            node.holders -= 1
            if node.holders:
                continue
            if node.computed or node.measure or node.children:
                self._idle[node] = None
            else:
                self._remove(node)

    def _hold(self, parent: Node | None, key: Hashable, token: int) -> Node:
        siblings = parent.children if parent else self._roots
        if (node := siblings.get(key)) is None:
            if not self._free:
                self._remove(self._idle.popitem(last=False)[0])
            node = siblings[key] = Node(token, self._free.pop(), parent, key)
        self._idle.pop(node, None)
        node.holders += 1
        return node

    def _remove(self, node: Node) -> None:
        del (node.parent.children if node.parent else self._roots)[node.key]
        self._free.append(node.slot)
