"""Both forms of attention against float64, from a cache whose slots are shuffled and otherwise full of NaN."""

import numpy as np
import pytest
import torch

from logparity_kernels.selection import TWINS
from logparity_kernels.tiles import BLOCK, Chain, Scoring, by_kinship, plan_tiles

CAPACITY = 700
# Where each chain leaves the trunk, how many cached tokens it has after that, and how many to compute.
BRANCHES = [(200, 0, 1), (200, 3, 2), (135, 1, 1), (128, 0, 3), (0, 70, 1), (0, 0, 5), (100, 0, 45)]


def forest():
    slots = np.random.default_rng(0).permutation(CAPACITY).astype(np.int32)
    trunk, used, chains = slots[:200], 200, []
    for fork, cached, new in BRANCHES:
        chains.append(Chain(np.concatenate([trunk[:fork], slots[used : used + cached + new]]), [0] * new))
        used += cached + new
    return by_kinship(chains), slots[used:].tolist()


def paths_of(chains):
    return [chain.path[: end + 1] for chain in chains for end in range(chain.first, len(chain.path))]


def true_attention(query, keys, values, path, scoring):
    seen = path[-(scoring.window or len(path)) :].tolist()
    key, value = (store[seen].double().repeat_interleave(len(query) // store.shape[1], 1) for store in (keys, values))
    scores = torch.einsum("hw,khw->hk", query.double(), key) * scoring.scale
    scores = scores if scoring.cap is None else scoring.cap * torch.tanh(scores / scoring.cap)
    return torch.einsum("hk,khw->hw", scores.softmax(1), value)


@pytest.mark.parametrize(
    ("dtype", "group", "widths", "scoring"),
    [
        (torch.float32, 3, (40, 40), Scoring(0.3)),
        (torch.float32, 1, (24, 7), Scoring(0.5, cap=4.0, window=70)),
        (torch.float32, 5, (48, 32), Scoring(0.3, cap=4.0, window=70)),
        (torch.float32, 12, (80, 80), Scoring(0.1)),
        (torch.bfloat16, 4, (16, 16), Scoring(0.25, window=3)),
        (torch.float16, 7, (16, 16), Scoring(0.25)),
    ],
)
def test_values_are_right_and_have_the_same_bits_alone(kernels, randn, device, dtype, group, widths, scoring):
    chains, unused = forest()
    paths = paths_of(chains)
    queries = randn(len(paths), 2 * group, widths[0]).to(dtype)
    keys, values = (randn(CAPACITY, 2, width).to(dtype) for width in widths)
    keys[unused], values[unused] = torch.nan, torch.nan

    def attend(rows, chains):
        return kernels.attend(rows, keys, values, plan_tiles(chains, group, scoring.window, device), scoring)

    result = attend(queries, chains)
    truth = [true_attention(query, keys, values, path, scoring) for query, path in zip(queries, paths, strict=True)]
    torch.testing.assert_close(result.double(), torch.stack(truth), atol=max(3e-6, 2 * torch.finfo(dtype).eps), rtol=0)
    for row in {*range(0, len(paths), 9), *np.cumsum([len(chain.tokens) for chain in chains]) - 1}:
        assert torch.equal(attend(queries[row : row + 1], [Chain(paths[row], [0])])[0], result[row])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scoring", [Scoring(0.2), Scoring(0.2, cap=4.0, window=70)])
def test_a_token_has_the_same_bits_among_few_queries_as_among_many(dtype, scoring):
    """The CPU has a form for each."""
    path = np.random.default_rng(0).permutation(150).astype(np.int32)
    random = torch.Generator().manual_seed(0)
    queries, keys, values = (
        torch.randn(150, *shape, generator=random).to(dtype) for shape in ((6, 80), (2, 80), (2, 48))
    )

    def attend(first, end):
        tiles = plan_tiles([Chain(path[:end], [0] * (end - first))], 3, scoring.window, "cpu")
        return TWINS.attend(queries[first:end], keys, values, tiles, scoring)

    whole = attend(0, 150)
    for count in (1, 2, 3, 4, 5):
        for first in range(151 - count):
            assert torch.equal(attend(first, first + count), whole[first : first + count])


def test_more_heads_in_a_group_than_queries_in_a_tile(kernels, randn, device):
    chains, scoring = [Chain(np.arange(9, dtype=np.int32), [0, 0])], Scoring(0.3)
    queries, keys, values = randn(2, 71, 8), randn(9, 1, 8), randn(9, 1, 8)
    result = kernels.attend(queries, keys, values, plan_tiles(chains, 71, None, device), scoring)
    truth = true_attention(queries[1], keys, values, chains[0].path, scoring)
    torch.testing.assert_close(result[1].double(), truth, atol=3e-6, rtol=0)


def keys_read(chains, window=None):
    segments = plan_tiles(chains, 4, window, "cpu").segments
    assert not (segments[:, 2] % BLOCK).any()
    return int((segments[:, 3] - segments[:, 2]).sum())


def test_a_shared_prefix_is_read_once_for_each_tile_and_a_window_bounds_what_is_read():
    def sequences(prefix):
        own = np.arange(32, dtype=np.int32)
        return [Chain(np.concatenate([prefix(number), 10**6 + 32 * number + own]), [0]) for number in range(64)]

    prefix = np.arange(1024, dtype=np.int32)
    assert keys_read(sequences(lambda number: prefix + 1024 * number)) == 64 * (1024 + 32)
    assert keys_read(by_kinship(sequences(lambda number: prefix + 1024 * (number % 2)))) == 4 * 1024 + 64 * 32
    assert keys_read(sequences(lambda _: prefix), window=10) == 64 * 32


def test_slots_past_32_bits(kernels, randn, device):
    """The store is 4 GB of address space, of which a CPU touches only a few pages."""
    far = 2**31 // 16 + 1
    store = torch.empty(far + 1, 1, 16, dtype=torch.float16, device=device)
    store[far] = 0.5
    tiles = plan_tiles([Chain(np.array([far], np.int32), [0])], 1, None, device)
    assert (kernels.attend(randn(1, 1, 16).half(), store, store, tiles, Scoring(1)) == 0.5).all()
