"""Both samplers against a float64 one that sorts."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from logparity_kernels.rules import Rule, Sparse
from logparity_kernels.selection import TWINS


@pytest.fixture
def sample(kernels, monkeypatch):
    if kernels is not TWINS:  # so that small cases take several turns of each loop
        monkeypatch.setattr("logparity_kernels.gpu.sampler.LANES", 512)
    return kernels.sample


def sparse(values):
    return Sparse(torch.tensor(list(values)), torch.tensor(list(values.values()), dtype=torch.float32))


def mask(tokens, size):
    bits = np.zeros(math.ceil(size / 32) * 32, bool)
    bits[list(tokens)] = True
    return torch.from_numpy(np.packbits(bits, bitorder="little").view(np.int32))


def true_logprobs(logits, rule):
    x, temperature = logits.double().cpu(), rule.temperature or 1
    if rule.allowed is not None:
        words = rule.allowed.tolist()
        x[[token for token in range(len(x)) if not words[token // 32] >> token % 32 & 1]] = -math.inf
    if rule.bias:
        x[rule.bias.ids] += rule.bias.values
    for token, count in zip(*(part.tolist() for part in rule.seen), strict=True) if rule.seen else ():
        x[token] *= 1 / rule.repetition_penalty if x[token] > 0 else rule.repetition_penalty
        x[token] -= rule.presence_penalty * (count > 0) + rule.frequency_penalty * count
    x /= temperature
    if rule.temperature:
        if 0 < rule.top_k < len(x):
            x[x < x.sort(descending=True).values[rule.top_k - 1]] = -math.inf
        if rule.top_p < 1:
            ordered = x.sort(descending=True).values
            x[x < ordered[(ordered.softmax(0).cumsum(0) < rule.top_p).sum()]] = -math.inf
        x[x.softmax(0) < rule.min_p * x.softmax(0).max()] = -math.inf
    return x.log_softmax(0)


def rules_for(size):
    bias = sparse({token: token % 11 - 5.0 for token in range(0, size, 2)} | {size - 1: -math.inf})
    seen = sparse({token: token % 4 for token in range(1, size, 2)})
    penalties = {"seen": seen, "repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": -0.25}
    allowed = mask(range(1, size, 3), size)
    options = [
        {},
        {"temperature": 0},
        {"temperature": 0, "top_k": 1, "top_p": 0.1, "min_p": 1, "bias": bias},
        {"temperature": 0.05},
        {"temperature": 2, "top_p": 0.95},
        {"top_k": 1},
        {"top_k": 7},
        {"top_k": size - 1},
        {"top_k": size + 5, "top_p": 0.6},
        {"top_p": 1e-9},
        {"top_k": 30, "top_p": 0.7, "temperature": 1.5},
        {"min_p": 0.1},
        {"min_p": 1},
        {"bias": bias},
        penalties,
        {"allowed": allowed},
        {"allowed": mask([size - 1, 0], size), "top_k": 3, "top_p": 0.99},
        {"allowed": allowed, "bias": bias, "temperature": 0.7, "top_k": 50, "top_p": 0.9, "min_p": 0.01, **penalties},
    ]
    return [Rule(key=number * 2**58 + 12345, **option) for number, option in enumerate(options)]


def random_logits(device, rows, size, *, ties=False):
    logits = 3 * torch.randn(rows, size, generator=torch.Generator().manual_seed(size))
    return (logits.round() if ties else logits).to(device)


@pytest.mark.parametrize(("size", "ties"), [(5, False), (257, True), (1311, False), (1024, True)])
def test_scores_are_those_of_the_rule(sample, device, size, ties):
    rules = rules_for(size)
    logits = random_logits(device, len(rules), size, ties=ties)
    draw = sample(logits, rules)
    for row, rule, token, scores in zip(logits, rules, *draw, strict=True):
        truth = true_logprobs(row, rule)
        torch.testing.assert_close(scores.double().cpu(), truth - truth.max(), atol=1e-5, rtol=1e-6)
        assert scores[token] > -math.inf
        assert rule.temperature or token == truth.argmax()
    assert torch.equal(draw.token.cpu(), TWINS.sample(logits.cpu(), rules).token)


def test_a_draw_does_not_depend_on_the_batch(sample, device):
    rules = rules_for(600)[-6:]
    logits = random_logits(device, len(rules), 600)
    together, apart = sample(logits, rules), sample(logits[[5, 1]], [rules[5], rules[1]])
    assert all(torch.equal(some, whole[[5, 1]]) for some, whole in zip(apart, together, strict=True))


def test_a_row_without_any_token_says_so_and_harms_no_other(sample, device):
    logits = random_logits(device, 4, 300)
    logits[1, 17] = math.nan
    banned = Rule(key=1, allowed=mask([4], 300), bias=sparse({4: -math.inf}), top_p=0.5)
    rules = [Rule(key=1, allowed=mask([], 300)), Rule(key=1, top_k=3), banned, Rule(key=1, temperature=0)]
    assert sample(logits, rules).token.tolist() == [-1, -1, -1, int(logits[3].argmax())]


@pytest.mark.parametrize("extreme", [{"temperature": 1e-300}, {"top_p": 1e-300}, {"repetition_penalty": 1e-300}])
def test_extreme_settings_stay_finite(sample, device, extreme):
    logits = torch.tensor([[1.0, 5.0, -math.inf, -2.0]], device=device)
    draw = sample(logits, [Rule(key=3, seen=sparse({1: 1, 2: 1}), **extreme)])
    assert draw.token.item() == 1
    assert draw.scores.log_softmax(1)[0, 1] == 0


@pytest.mark.parametrize(("kernels", "top_p"), [("twin", 1), ("twin", 0.8), ("triton", 1)], indirect=["kernels"])
def test_draws_fit_the_distribution(kernels, device, top_p):
    """Pearson's test, with likely tokens in three blocks, and all the unlikely ones as one class."""
    size = 600
    interpreted = kernels is not TWINS and device.type == "cpu"
    draws = 300 if interpreted else 5000
    likely = [0, 1, 255, 256, 300, 599]
    logits = torch.full((size,), -5.5)
    logits[likely] = torch.tensor([1.0, 0.0, 0.5, -0.5, 0.2, 1.2])
    rule = Rule(key=0, temperature=1.2, top_p=top_p, bias=sparse({300: 1.0}))
    rules = [replace(rule, key=key) for key in np.random.default_rng(0).integers(2**63, size=draws).tolist()]
    counts = kernels.sample(logits.to(device).expand(draws, -1), rules).token.cpu().bincount(minlength=size).double()

    def classes(values):
        return torch.cat([values[likely], (values.sum() - values[likely].sum())[None]])

    expected = classes(true_logprobs(logits, rule).exp() * draws)
    assert expected.min() > 5
    assert ((classes(counts) - expected) ** 2 / expected).sum() < 22.46  # 6 degrees of freedom, p = 0.001


def test_noise_in_the_logits_seldom_changes_a_pick():
    logits = random_logits("cpu", 300, 5000)
    rules = [Rule(key=key * 977) for key in range(300)]
    noisy = logits + 1e-4 * logits.flip(0)
    assert torch.equal(TWINS.sample(logits, rules).token, TWINS.sample(noisy, rules).token)


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ([], "0 rules"),
        ([Rule(key=0, bias=sparse({40: 1.0}))], "has 40 tokens"),
        ([Rule(key=0, seen=sparse({-1: 1.0}))], "has 40 tokens"),
        ([Rule(key=0, allowed=mask([0], 32))], "has 2 words, not 1"),
    ],
)
def test_bad_rules_are_named(sample, device, rules, message):
    with pytest.raises(ValueError, match=message):
        sample(torch.zeros(1, 40, device=device), rules)
