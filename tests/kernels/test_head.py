"""Both forms of the head against float64 logits that are written out in full."""

import math

import pytest
import torch

from logparity_kernels import head as twin
from logparity_kernels.head import Head, read_fork, read_logits
from logparity_kernels.topk import top_k


@pytest.fixture
def read_head(implementation, monkeypatch):
    """With small tiles and splits, so that small cases cross their borders."""
    monkeypatch.setattr(twin, "TILE_ROWS", 48)
    monkeypatch.setattr(twin, "TILE_COLUMNS", 512)
    monkeypatch.setattr(twin, "STRIP_VALUES", 5000)
    module = implementation("head")
    if module is not twin:
        monkeypatch.setattr(module, "SPLIT", 512)
        monkeypatch.setattr(module, "LAUNCH_ROWS", 100)
    return module.read_head


def random_case(device, rows, size, width, dtype=torch.float32, *, whole=False):
    """Small whole numbers multiply exactly in any order, and tie all the time."""
    random = torch.Generator().manual_seed(rows + size)
    hidden, weight = torch.randn(rows, width, generator=random), torch.randn(size, width, generator=random)
    hidden, weight = (hidden.round(), weight.round()) if whole else (hidden, weight * 3 / width**0.5)
    targets = torch.randint(size, (rows,), generator=random)
    return hidden.to(device, dtype), weight.to(device, dtype), targets.to(device)


def true_logits(head, hidden):
    logits = (hidden.double() @ head.weight.double().T + (0 if head.bias is None else head.bias.double())) * head.scale
    return logits if head.cap is None else head.cap * torch.tanh(logits / head.cap)


def check(reading, logits, targets, k):
    logprobs = logits.log_softmax(1)
    best, ids = logits.sort(descending=True, stable=True)
    total = logits.logsumexp(1)
    torch.testing.assert_close(reading.log_sum_exp.double(), total, atol=2e-5, rtol=2e-7)
    torch.testing.assert_close(reading.logprob.double(), logprobs.gather(1, targets[:, None])[:, 0], atol=2e-5, rtol=0)
    torch.testing.assert_close(reading.top_logprobs.double(), best[:, :k] - total[:, None], atol=2e-5, rtol=0)
    assert torch.equal(reading.top_ids, ids[:, :k])
    assert torch.equal(reading.rank, (logits > logits.gather(1, targets[:, None])).sum(1) + 1)


@pytest.mark.parametrize(
    ("rows", "size", "width", "k"),
    [
        (1, 1, 1, 1),
        (3, 7, 5, 20),
        (65, 513, 33, 5),
        (130, 600, 16, 0),
        (2, 1536, 70, 20),
        (5, 1029, 8, 1),
        (3, 700, 8, 100),
    ],
)
def test_ragged_sizes(read_head, device, rows, size, width, k):
    hidden, weight, targets = random_case(device, rows, size, width)
    check(read_head(Head(weight), hidden, targets, k), true_logits(Head(weight), hidden), targets, k)


@pytest.mark.parametrize(("scale", "cap"), [(1, None), (0.25, None), (1, 9.0), (2, 200.0)])
def test_bias_scale_and_cap(read_head, device, scale, cap):
    hidden, weight, targets = random_case(device, 4, 700, 24)
    head = Head(weight, torch.linspace(-2, 2, 700, device=device), scale, cap)
    check(read_head(head, hidden, targets, 3), true_logits(head, hidden), targets, 3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_inputs_are_accumulated_in_float32(implementation, device, dtype):
    module = implementation("head")
    if module is not twin and device.type == "cpu" and dtype == torch.bfloat16:
        pytest.skip("the interpreter cannot multiply bfloat16")
    hidden, weight, targets = random_case(device, 4, 300, 200, dtype)
    check(module.read_head(Head(weight), hidden, targets, 3), true_logits(Head(weight), hidden), targets, 3)


@pytest.mark.parametrize("offset", [0, -1000, 1000])
def test_ties_go_to_the_lower_id_at_any_height(read_head, device, offset):
    hidden, weight, targets = random_case(device, 9, 1300, 3, whole=True)
    hidden[0] = 0
    head = Head(weight, torch.full((1300,), float(offset), device=device))
    reading = read_head(head, hidden, targets, 20)
    check(reading, true_logits(head, hidden), targets, 20)
    assert reading.top_ids[0].tolist() == list(range(20))


def test_masked_tokens_have_no_mass(read_head, device):
    hidden, weight, _ = random_case(device, 3, 1300, 8)
    bias = torch.full((1300,), -math.inf, device=device)
    bias[[600, 601, 1299]] = 0
    targets = torch.tensor([600, 1299, 5], device=device)
    check(read_head(Head(weight, bias), hidden, targets, 5), true_logits(Head(weight, bias), hidden), targets, 5)


def test_a_target_among_the_top_is_the_same_float(read_head, device):
    hidden, weight, _ = random_case(device, 20, 900, 130)
    targets = true_logits(Head(weight), hidden).topk(2).indices[:, 1]
    reading = read_head(Head(weight), hidden, targets, 2)
    assert torch.equal(reading.logprob, reading.top_logprobs[:, 1])
    assert reading.rank.tolist() == [2] * 20


@pytest.mark.filterwarnings("ignore:All-NaN")  # from NumPy, in the interpreter
def test_a_nan_stays_in_its_row(read_head, device):
    hidden, weight, targets = random_case(device, 3, 900, 8)
    hidden[1, 0] = math.nan
    reading = read_head(Head(weight), hidden, targets, 4)
    assert reading.logprob[1].isnan()
    check(twin.Reading(*(field[::2] for field in reading)), true_logits(Head(weight), hidden[::2]), targets[::2], 4)


def test_triton_gives_a_row_the_same_bits_in_any_batch(in_triton, device, monkeypatch):
    # The interpreter's `tl.dot` is NumPy's, whose BLAS on some CPUs rounds a row by its place in the tile.
    monkeypatch.setattr("numpy.matmul", lambda left, right, dtype: (left[:, :, None] * right).sum(1, dtype))
    read_head = in_triton("head").read_head
    hidden, weight, targets = random_case(device, 70, 4200, 40)
    together = read_head(Head(weight), hidden, targets, 2)
    for rows in ([66], [5, 69, 0]):
        apart = read_head(Head(weight), hidden[rows], targets[rows], 2)
        assert all(torch.equal(some, whole[rows]) for some, whole in zip(apart, together, strict=True))


def test_offsets_past_32_bits(in_triton, device):
    """The weights are 4 GB of address space, of which a CPU touches only a few pages."""
    module, width = in_triton("head"), 64
    far = 2**31 // width + 1
    weight = torch.empty(far + 1, width, dtype=torch.float16, device=device)
    weight[0], weight[far] = 0, 0.5
    hidden, own = torch.ones(1, width).to(weight), torch.zeros(1, device=device)
    shape = {"WIDTH": width, "STEP": 64, "ROWS": module.ROWS, "COLUMNS": module.COLUMNS}
    module.target_logits[(1,)](hidden, weight, None, torch.tensor([far], device=device), own, 1, 1.0, None, **shape)
    assert own.item() == 32


def test_reading_logits_that_exist(device):
    hidden, weight, targets = random_case(device, 6, 1001, 4, whole=True)
    logits = true_logits(Head(weight), hidden)
    check(read_logits(logits.float(), targets, 20), logits, targets, 20)
    check(read_fork(logits[0].float(), targets, 20), logits[:1].expand(6, -1), targets, 20)


@pytest.mark.parametrize("levels", [2, 50, 5000, 10**6])
@pytest.mark.parametrize("width", [20, 335, 336, 1000, 4099])
def test_top_k_is_a_stable_sort(device, levels, width):
    values = torch.randint(levels, (40, width), generator=torch.Generator().manual_seed(width)).to(device).float()
    values[0, 1:] = -math.inf
    values[1, -1] = math.nan
    ids = values.cpu().sort(descending=True, stable=True).indices
    for k in (1, 7, 20):
        assert torch.equal(top_k(values, k)[1].cpu(), ids[:, :k])


@pytest.mark.parametrize(
    ("width", "target", "k", "message"),
    [(4, 0, 129, "from 0 to 128"), (5, 0, 1, "do not fit"), (4, 9, 1, "has 9 tokens"), (4, -1, 1, "has 9 tokens")],
)
def test_bad_arguments_are_named(read_head, device, width, target, k, message):
    head = Head(torch.zeros(9, 4, device=device))
    with pytest.raises(ValueError, match=message):
        read_head(head, torch.zeros(1, width, device=device), torch.tensor([target], device=device), k)
