"""The output head."""

import math

import numpy as np
import torch
from torch import Tensor

from logparity_kernels.arrays import flat
from logparity_kernels.cpu.compiling import helper
from logparity_kernels.cpu.functions import exp, highest, load_until, maximum, soft_cap, store_until, total
from logparity_kernels.cpu.lanes import LANES, if_less, splat
from logparity_kernels.cpu.product import multiply
from logparity_kernels.cpu.threads import threaded
from logparity_kernels.head import BLOCK, LOWEST, Head, Logits, Reading, check_targets


def project(hidden: Tensor, head: Head) -> Logits:
    return _summarized(multiply(hidden, head.matrix, torch.float32), head.scale, head.cap)


def summarize(values: Tensor) -> Logits:
    """For float32 logits that already exist."""
    return _summarized(values.contiguous(), 1.0, None)


def _summarized(values: Tensor, scale: float, cap: float | None) -> Logits:
    logits = Logits.around(values)
    arrays = flat(values), logits.peaks.numpy(), logits.masses.numpy()
    _summarize(values.numel(), *arrays, float(scale), float(cap or 0))
    return logits


def read(logits: Logits, rows: Tensor, targets: Tensor, k: int) -> Reading:
    """`rows` says which row of the logits each target is read from."""
    check_targets(logits, rows, targets)
    reading = Reading.empty(logits, len(targets), k)
    arrays = flat(logits.values), logits.peaks.numpy(), logits.masses.numpy(), flat(rows), flat(targets)
    _read(len(targets) * logits.values.shape[1], *arrays, *(part.numpy() for part in reading))
    return reading


def read_drawn(logits: Logits, tokens: Tensor, k: int) -> Reading:
    """For the sampler's own tokens, one for each row. A row without one is read as for token 0."""
    return read(logits, torch.arange(len(tokens)), tokens.clamp(min=0), k)


@threaded
def _summarize(part, parts, values, peaks, masses, scale, cap):
    size = len(values) // len(peaks)
    for row in range(part, len(peaks), parts):
        if scale != 1 or cap:
            _shape(values, row * size, (row + 1) * size, scale, cap)
        for block in range(peaks.shape[1]):
            start = row * size + block * BLOCK
            end = min(start + BLOCK, (row + 1) * size)
            tops = splat(LOWEST)
            for index in range(start, end, LANES):
                tops = maximum(tops, load_until(values, index, end, -np.inf))
            peak, sums = highest(tops), splat(0.0)
            for index in range(start, end, LANES):
                sums = sums + exp(load_until(values, index, end, -np.inf) - peak)
            peaks[row, block], masses[row, block] = peak, total(sums)


@helper
def _shape(values, start, end, scale, cap):
    for index in range(start, end, LANES):
        scaled = load_until(values, index, end, 0.0) * scale
        store_until(values, index, end, soft_cap(scaled, cap) if cap else scaled)


@threaded
def _read(part, parts, values, peaks, masses, rows, targets, logprobs, ranks, top_logprobs, top_ids):
    size, k = len(values) // len(peaks), top_ids.shape[1]
    best, ids = np.empty(k, np.float32), np.empty(k, np.int32)
    known, peak, log_mass = -1, 0.0, 0.0
    for number in range(len(targets) * part // parts, len(targets) * (part + 1) // parts):
        row = rows[number]
        logits = values[row * size : (row + 1) * size]
        if row != known:
            known, (peak, log_mass) = row, _normalizer(peaks[row], masses[row])
            _find_best(best, ids, logits, peaks[row])
        own = logits[targets[number]]
        # The peak goes first: added to a large peak, `log_mass` would lose its low digits.
        logprobs[number] = own - peak - log_mass
        ranks[number] = 1 + _count_above(own, logits, peaks[row])
        for place in range(k):
            top_logprobs[number, place], top_ids[number, place] = best[place] - peak - log_mass, ids[place]


@helper
def _normalizer(peaks, masses):
    blocks, tops = len(peaks), splat(LOWEST)
    for index in range(0, blocks, LANES):
        tops = maximum(tops, load_until(peaks, index, blocks, LOWEST))
    peak, mass = highest(tops), 0.0
    for index in range(0, blocks, LANES):
        shares = exp(load_until(peaks, index, blocks, LOWEST) - peak)
        mass += total(shares * load_until(masses, index, blocks, 0.0))
    return np.float64(peak), math.log(mass)


@helper
def _count_above(own, logits, peaks):
    counts = splat(0.0)
    for block in range(len(peaks)):
        if peaks[block] > own:
            end = min((block + 1) * BLOCK, len(logits))
            for index in range(block * BLOCK, end, LANES):
                counts = counts + if_less(own, load_until(logits, index, end, -np.inf), 1.0, 0.0)
    return int(total(counts))


@helper
def _find_best(best, ids, logits, peaks):
    """The k best logits are no lower than the k-th best peak, so few blocks are opened."""
    if not len(best):
        return
    best[:], ids[:] = -np.inf, 0
    for block in range(len(peaks)):
        if peaks[block] > best[-1]:
            _insert(best, ids, peaks[block], block)
    floor = best[-1]
    best[:], ids[:] = -np.inf, 0
    for block in range(len(peaks)):
        if peaks[block] >= floor and peaks[block] > best[-1]:
            for token in range(block * BLOCK, min((block + 1) * BLOCK, len(logits))):
                if logits[token] >= floor and logits[token] > best[-1]:
                    _insert(best, ids, logits[token], token)


@helper
def _insert(best, ids, value, token):
    """After its equals, which came earlier and have lower ids."""
    place = len(best) - 1
    while place and best[place - 1] < value:
        best[place], ids[place] = best[place - 1], ids[place - 1]
        place -= 1
    best[place], ids[place] = value, token
