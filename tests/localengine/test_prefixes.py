import gc

from hypothesis import given
from hypothesis import strategies as st

from logparity_engine.prefixes import Prefixes, Tree

_ids = st.lists(st.integers(0, 2), max_size=4)
_trees = st.tuples(_ids.filter(bool), st.lists(_ids, max_size=4))


def spelling(cache, slot):
    return (*spelling(cache, cache.parents[slot]), cache.tokens[slot]) if slot >= 0 else ()


@given(_trees)
def test_a_tree_has_each_prefix_once_and_right_before_its_descendants(case):
    context, branches = case
    tree, cache = Tree(context, branches), Prefixes(99)
    prefixes = [spelling(cache, slot) for slot in cache.hold(tree, None, 0)]
    wanted = {(*context, *branch)[: end + 1] for branch in [[], *branches] for end in range(len(context + branch))}
    assert prefixes == sorted(wanted)
    assert [[tree.tokens[index] for index in path] for path in tree.paths] == branches


@given(st.lists(st.tuples(_trees, st.booleans(), st.none() | st.integers(0, 9)), max_size=25))
def test_a_slot_always_holds_what_its_node_stands_for(steps):
    cache, holdings, memory = Prefixes(14), [], {}
    for case, computes, leaver in steps:
        tree = Tree(*case)
        slots = cache.hold(tree, None, 0)
        assert slots or holdings or len(tree.tokens) > 14
        if slots:
            holdings.append(slots)
            assert [cache.tokens[slot] for slot in slots] == tree.tokens
        for slot in slots if slots and computes else ():
            if not cache.computed[slot]:
                memory[slot], cache.computed[slot] = spelling(cache, slot), True
        if holdings and leaver is not None:
            cache.release(holdings.pop(leaver % len(holdings)))
        held = {slot for slots in holdings for slot in slots}
        assert cache.held == len(held) == len({spelling(cache, slot) for slot in held})
        assert all(memory[slot] == spelling(cache, slot) for slot in held if cache.computed[slot])


def test_a_full_cache_gives_the_garbage_collector_nothing_to_visit():
    before, cache = len(gc.get_objects()), Prefixes(5000)
    slots = cache.hold(Tree(range(5000), []), None, 0)
    for slot in slots:
        cache.computed[slot] = True
    cache.release(slots)
    assert len(gc.get_objects()) - before < 50
