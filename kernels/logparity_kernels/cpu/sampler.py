"""The sampler in torch. It works a row at a time, so a row stays in the core's cache and pays only for its own rule."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from logparity_kernels.rules import BLOCK, HIGHEST, MIX, Draw, Rule, Settings, check_rules

# Below this, exp leaves the normal floats and is up to 70 times slower. No sum or draw can feel such a weight.
_NEGLIGIBLE = -80.0
_BINS_PER_NAT = 64


def sample(logits: Tensor, rules: Sequence[Rule], _tables: Sequence[Tensor] = ()) -> Draw:
    """One token from each row of float32 `logits`."""
    check_rules(logits, rules)
    scores = torch.empty_like(logits)
    padded_weights = logits.new_zeros(math.ceil(logits.shape[1] / BLOCK) * BLOCK)
    tokens = [_sample_row(*row, padded_weights) for row in zip(logits, rules, scores, strict=True)]
    return Draw(torch.tensor(tokens), scores)


def _sample_row(logits: Tensor, rule: Rule, scores: Tensor, padded_weights: Tensor) -> int:
    settings, weights = Settings.of(rule, len(logits)), padded_weights[: len(logits)]

    def weigh() -> Tensor:
        return torch.clamp(scores, min=_NEGLIGIBLE, out=weights).exp_()

    peak = logits.amax()
    if not math.isfinite(peak):
        return -1
    if rule.adjusts:
        _adjust(scores.copy_(logits), rule, settings)
        logits, peak = scores, scores.amax()
        if not math.isfinite(peak):
            return -1
    torch.sub(logits, peak, out=scores)
    if settings.greedy:
        return int(scores.numpy().argmax())
    scores.div_(settings.temperature)
    if settings.cuts:
        cut = np.float32(_cut(scores, weigh(), settings))
        torch.threshold_(scores, float(np.nextafter(cut, np.float32(-math.inf))), -math.inf)
    weigh()
    return _race(scores, padded_weights, rule.key)


def _adjust(logits: Tensor, rule: Rule, settings: Settings) -> None:
    if rule.allowed is not None:
        bits = np.unpackbits(rule.allowed.numpy().view(np.uint8), count=len(logits), bitorder="little")
        logits.masked_fill_(torch.from_numpy(bits == 0), -math.inf)
    if rule.bias is not None:
        logits.index_add_(0, *rule.bias)
    if rule.seen is not None:
        ids, counts = rule.seen
        seen = logits[ids]
        seen = torch.where(seen > 0, seen / settings.repetition, seen * settings.repetition).clamp_(max=HIGHEST)
        logits[ids] = seen - (settings.presence * (counts > 0) + settings.frequency * counts)


def _cut(scores: Tensor, weights: Tensor, settings: Settings) -> float:
    """The lowest score that stays."""
    cut = -math.inf
    if settings.top_k:
        cut = float(scores.topk(int(settings.top_k), sorted=False).values.amin())
    if settings.top_p < 1:
        if settings.top_k:
            left = (scores >= cut).nonzero()[:, 0]
            scores, weights = scores[left], weights[left]
        cut = _nucleus(scores, weights.double(), settings.top_p)
    return max(cut, settings.log_min_p)


def _nucleus(scores: Tensor, weights: Tensor, share: float) -> float:
    """The score at which the mass from the top reaches `share`. A histogram finds its bin, and only that is sorted."""
    bins = scores.clamp(min=_NEGLIGIBLE).mul_(-_BINS_PER_NAT).int()
    running = torch.bincount(bins, weights).cumsum(0)
    wanted = share * running[-1]
    last = int(torch.searchsorted(running, wanted))
    members = (bins == last).nonzero()[:, 0]
    ordered, order = scores[members].sort(descending=True)
    within = weights[members][order].cumsum(0) + (running[last - 1] if last else 0)
    return float(ordered[torch.searchsorted(within, wanted).clamp(max=len(ordered) - 1)])


def _race(scores: Tensor, padded_weights: Tensor, key: int) -> int:
    masses = padded_weights.view(-1, BLOCK).sum(1).log_().numpy()
    noise = _gumbel(key, BLOCK + len(masses))
    start = int((masses + noise[BLOCK:]).argmax()) * BLOCK
    runners = scores[start : start + BLOCK].numpy()
    return start + int((runners + noise[: len(runners)]).argmax())


def _gumbel(key: int, count: int) -> NDArray[np.float32]:
    state = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(MIX[0]) + np.uint64(key)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(MIX[1])
    state = (state ^ (state >> np.uint64(27))) * np.uint64(MIX[2])
    uniform = ((state >> np.uint64(41)).astype(np.float32) + np.float32(0.5)) / np.float32(2**23)
    noise: NDArray[np.float32] = -np.log(-np.log(uniform))
    return noise
