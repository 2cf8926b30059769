from hypothesis import given
from hypothesis import strategies as st

from logparity_engine.prefixes import Prefixes, Tree

_ids = st.lists(st.integers(0, 2), max_size=4)
_trees = st.tuples(_ids.filter(bool), st.lists(_ids, max_size=4))


def spelling(node):
    return (*spelling(node.parent), node.token) if node else ()


@given(_trees)
def test_a_tree_has_each_prefix_once_and_ends_after_its_descendants(case):
    context, branches = case
    tree = Tree(context, branches)
    prefixes = [spelling(node) for node in Prefixes(99).hold(tree, None, 0)]
    wanted = {(*context, *branch)[: end + 1] for branch in [[], *branches] for end in range(len(context + branch))}
    assert sorted(prefixes) == sorted(wanted)
    assert tree.positions == [len(prefix) - 1 for prefix in prefixes]
    assert [[tree.tokens[index] for index in path] for path in tree.paths] == branches
    for index, (prefix, end) in enumerate(zip(prefixes, tree.ends(), strict=True)):
        assert prefixes[index:end] == [other for other in prefixes if other[: len(prefix)] == prefix]


@given(st.lists(st.tuples(_trees, st.booleans(), st.none() | st.integers(0, 9)), max_size=25))
def test_a_slot_always_holds_what_its_node_stands_for(steps):
    cache, holdings, memory = Prefixes(14), [], {}
    for case, computes, leaver in steps:
        tree = Tree(*case)
        nodes = cache.hold(tree, None, 0)
        assert nodes or holdings or len(tree.tokens) > 14
        if nodes:
            holdings.append(nodes)
        for node in nodes if nodes and computes else ():
            if not node.computed:
                memory[node.slot], node.computed = spelling(node), True
        if holdings and leaver is not None:
            cache.release(holdings.pop(leaver % len(holdings)))
        held = {node for nodes in holdings for node in nodes}
        assert cache.held == len({node.slot for node in held}) == len({spelling(node) for node in held})
        assert all(memory[node.slot] == spelling(node) for node in held if node.computed)
