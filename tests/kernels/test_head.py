"""Both forms of the head against float64 logits."""

import math

import pytest
import torch

from logparity_kernels.head import Head, Reading


@pytest.fixture
def case(randn):
    def make(rows, size, width, dtype=torch.float32, *, whole=False):
        """Small whole numbers multiply exactly in any order, and tie all the time."""
        hidden, weight = randn(rows, width), randn(size, width)
        hidden, weight = (hidden.round(), weight.round()) if whole else (hidden, weight * 3 / width**0.5)
        targets = torch.randint(size, (rows,), generator=torch.Generator().manual_seed(size))
        return hidden.to(dtype), weight.to(dtype), targets

    return make


@pytest.fixture
def read_head(kernels):
    def read(hidden, weight, targets, k, bias=None, scale=1, cap=None):
        logits = kernels.project(hidden, Head(kernels.pack(weight, bias), scale, cap))
        return Reading(*(field.cpu() for field in kernels.read(logits, torch.arange(len(hidden)), targets, k)))

    return read


def true_logits(hidden, weight, bias=None, scale=1, cap=None):
    logits = (hidden.double() @ weight.double().T + (0 if bias is None else bias.double())).cpu() * scale
    return logits if cap is None else cap * torch.tanh(logits / cap)


def check(reading, logits, targets, k):
    logprob, rank, top_logprobs, top_ids = (field.cpu() for field in reading)
    logprobs = logits.log_softmax(1)
    ids = logits.sort(descending=True, stable=True).indices[:, :k]
    torch.testing.assert_close(logprob.double(), logprobs.gather(1, targets[:, None])[:, 0], atol=2e-5, rtol=0)
    torch.testing.assert_close(top_logprobs.double(), logprobs.gather(1, ids), atol=2e-5, rtol=0)
    possible = top_logprobs > -math.inf
    assert top_ids[possible].tolist() == ids[possible].tolist()
    assert rank.tolist() == ((logits > logits.gather(1, targets[:, None])).sum(1) + 1).tolist()


@pytest.mark.parametrize(
    ("rows", "size", "width", "k"),
    [
        (1, 1, 1, 1),
        (3, 7, 5, 20),
        (65, 513, 33, 5),
        (130, 600, 16, 0),
        (2, 1536, 70, 20),
        (5, 4229, 8, 1),
        (3, 700, 8, 100),
    ],
)
def test_ragged_sizes(read_head, case, rows, size, width, k):
    hidden, weight, targets = case(rows, size, width)
    check(read_head(hidden, weight, targets, k), true_logits(hidden, weight), targets, k)


@pytest.mark.parametrize(("scale", "cap"), [(1, None), (0.25, None), (1, 9.0), (2, 200.0)])
def test_bias_scale_and_cap(read_head, case, device, scale, cap):
    hidden, weight, targets = case(4, 700, 24)
    shaping = torch.linspace(-2, 2, 700, device=device), scale, cap
    check(read_head(hidden, weight, targets, 3, *shaping), true_logits(hidden, weight, *shaping), targets, 3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_inputs_are_accumulated_in_float32(read_head, case, dtype):
    hidden, weight, targets = case(4, 300, 200, dtype)
    check(read_head(hidden, weight, targets, 3), true_logits(hidden, weight), targets, 3)


@pytest.mark.parametrize("offset", [0, -1000, 1000])
def test_ties_go_to_the_lower_id_at_any_height(read_head, case, device, offset):
    hidden, weight, targets = case(9, 3300, 3, whole=True)
    hidden[0] = 0
    bias = torch.full((3300,), float(offset), device=device)
    reading = read_head(hidden, weight, targets, 20, bias)
    check(reading, true_logits(hidden, weight, bias), targets, 20)
    assert reading.top_ids[0].tolist() == list(range(20))


def test_masked_tokens_have_no_mass(read_head, case, device):
    hidden, weight, _ = case(3, 1300, 8)
    bias = torch.full((1300,), -math.inf, device=device)
    bias[[600, 601, 1299]] = 0
    targets = torch.tensor([600, 1299, 5])
    check(read_head(hidden, weight, targets, 5, bias), true_logits(hidden, weight, bias), targets, 5)


def test_a_target_among_the_top_is_the_same_float(read_head, case):
    hidden, weight, _ = case(20, 900, 130)
    reading = read_head(hidden, weight, true_logits(hidden, weight).topk(2).indices[:, 1], 2)
    assert torch.equal(reading.logprob, reading.top_logprobs[:, 1])
    assert reading.rank.tolist() == [2] * 20


@pytest.mark.parametrize("cap", [None, 9.0])
def test_a_nan_stays_in_its_row(read_head, case, cap):
    hidden, weight, targets = case(3, 900, 8)
    hidden[1, 0] = math.nan
    reading = read_head(hidden, weight, targets, 4, cap=cap)
    assert reading.logprob[1].isnan()
    check([field[::2] for field in reading], true_logits(hidden[::2], weight, cap=cap), targets[::2], 4)


def test_a_row_has_the_same_bits_in_any_batch(read_head, case):
    hidden, weight, targets = case(70, 600, 16)
    together = read_head(hidden, weight, targets, 2)
    for rows in ([66], [5, 69, 0]):
        apart = read_head(hidden[rows], weight, targets[rows], 2)
        assert all(torch.equal(some, whole[rows]) for some, whole in zip(apart, together, strict=True))


@pytest.mark.parametrize("levels", [2, 50, 10**6])
@pytest.mark.parametrize("size", [20, 4099])
def test_logits_that_exist_are_read_for_several_targets(kernels, device, levels, size):
    random = torch.Generator().manual_seed(size)
    logits = torch.randint(levels, (3, size), generator=random) * (16 / levels)
    logits[0, 1:] = -math.inf
    rows, targets = torch.tensor([2, 2, 0, 1, 2]), torch.randint(size, (5,), generator=random)
    check(kernels.read(kernels.summarize(logits.to(device)), rows, targets, 20), logits[rows].double(), targets, 20)


@pytest.mark.parametrize(
    ("row", "target", "k", "message"),
    [(0, 0, 129, "from 0 to 128"), (1, 0, 1, "below 1"), (0, 20, 1, "has 20 tokens"), (0, -1, 1, "has 20 tokens")],
)
def test_bad_arguments_are_named(kernels, randn, row, target, k, message):
    with pytest.raises(ValueError, match=message):
        kernels.read(kernels.summarize(randn(1, 20)), torch.tensor([row]), torch.tensor([target]), k)
