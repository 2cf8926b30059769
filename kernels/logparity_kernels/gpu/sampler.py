"""The sampler in Triton: one program for each row, and no sort.

A cheap lower bound for the cut leaves a few candidates. They are packed together, and the cut is bisected among them.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from logparity_kernels.gpu.launching import aligned, launch
from logparity_kernels.gpu.order import NO_KEY, from_key, from_ordinal, to_key, to_ordinal
from logparity_kernels.rules import BLOCK, HIGHEST, MIX, Draw, Rule, Settings, check_rules, rule_tables
from logparity_kernels.uploading import upload

LANES = 4096
_BLOCK = tl.constexpr(BLOCK)
_HIGHEST = tl.constexpr(HIGHEST)
_SETTINGS = tl.constexpr(len(Settings._fields))
_STRIDE, _FIRST_MIX, _SECOND_MIX = map(tl.constexpr, MIX)
_NEVER = tl.constexpr(-float("inf"))


@triton.jit
def sample_rows(
    logits, settings, keys, mask_rows, masks, bias_starts, bias_ids, bias_values, seen_starts, seen_ids, seen_counts,
    candidates, tokens, scores, SIZE: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    logits, scores, candidates = logits + row * SIZE, scores + row * SIZE, candidates + row * SIZE
    settings += row * _SETTINGS
    greedy, temperature = tl.load(settings + 3), tl.load(settings + 4)
    top_k, top_p, cut = tl.load(settings + 5), tl.load(settings + 6), tl.load(settings + 7)

    # A barrier stands wherever a thread may next read what another has written.
    is_sound = _copy_allowed(logits, scores, masks, tl.load(mask_rows + row), SIZE, LANES)
    tl.debug_barrier()
    _add_bias(scores, bias_starts + row, bias_ids, bias_values, LANES)
    tl.debug_barrier()
    _penalise(scores, seen_starts + row, seen_ids, seen_counts, settings, LANES)
    tl.debug_barrier()

    lane_best = tl.full((LANES,), NO_KEY, tl.int64)
    for start in range(0, SIZE, LANES):
        ids = start + tl.arange(0, LANES)
        lane_best = tl.maximum(lane_best, to_key(tl.load(scores + ids, ids < SIZE, _NEVER), ids))
    peak, token = from_key(tl.max(lane_best, 0))

    if is_sound & (peak > _NEVER):
        if (top_k > 0) | (top_p < 1):
            lane_peaks, _ = from_key(lane_best)
            lane_peaks = (lane_peaks - peak) / temperature
            cut = tl.maximum(cut, _cut(scores, candidates, lane_peaks, peak, temperature, top_k, top_p, SIZE, LANES))
        tl.debug_barrier()
        key = tl.load(keys + row)
        block = _race_blocks(scores, peak, temperature, cut, key, SIZE, LANES)
        tl.debug_barrier()
        if greedy == 0:
            runners = block * _BLOCK + tl.arange(0, _BLOCK)
            times = tl.load(scores + runners, runners < SIZE, _NEVER) + _gumbel(key, tl.arange(0, _BLOCK))
            token = block * _BLOCK + tl.argmax(times, 0)
        tl.store(tokens + row, token)
    else:
        tl.store(tokens + row, -1)


@triton.jit
def _copy_allowed(logits, scores, masks, mask_row, SIZE: tl.constexpr, LANES: tl.constexpr):
    """Also says whether the row is free of NaN and infinity, allowed or not."""
    sound = tl.full((LANES,), 1, tl.int32)
    for start in range(0, SIZE, LANES):
        ids = start + tl.arange(0, LANES)
        values = tl.load(logits + ids, ids < SIZE, _NEVER)
        sound &= (values <= _HIGHEST).to(tl.int32)
        if mask_row >= 0:
            words = tl.load(masks + mask_row * ((SIZE + 31) // 32) + ids // 32, ids < SIZE, 0)
            values = tl.where(((words >> (ids % 32)) & 1) != 0, values, _NEVER)
        tl.store(scores + ids, values, ids < SIZE)
    return tl.min(sound, 0) > 0


@triton.jit
def _add_bias(scores, starts, ids, values, LANES: tl.constexpr):
    start, end = tl.load(starts), tl.load(starts + 1)
    while start < end:
        places = start + tl.arange(0, LANES)
        real = places < end
        biased = scores + tl.load(ids + places, real, 0)
        tl.store(biased, tl.load(biased, real, 0.0) + tl.load(values + places, real, 0.0), real)
        start += LANES


@triton.jit
def _penalise(scores, starts, ids, counts, settings, LANES: tl.constexpr):
    repetition, presence, frequency = tl.load(settings), tl.load(settings + 1), tl.load(settings + 2)
    start, end = tl.load(starts), tl.load(starts + 1)
    while start < end:
        places = start + tl.arange(0, LANES)
        real = places < end
        seen, count = scores + tl.load(ids + places, real, 0), tl.load(counts + places, real, 0.0)
        value = tl.load(seen, real, 0.0)
        value = tl.minimum(tl.where(value > 0, value / repetition, value * repetition), _HIGHEST)
        tl.store(seen, value - (tl.where(count > 0, presence, 0.0) + frequency * count), real)
        start += LANES


@triton.jit
def _cut(adjusted, candidates, lane_peaks, peak, temperature, top_k, top_p, SIZE: tl.constexpr, LANES: tl.constexpr):
    """The lowest score that top-k and top-p keep."""
    if top_k > 0:
        # The k-th best of the lanes' peaks is no better than the k-th best of all. Half the bits make a bound.
        low, high = to_ordinal(tl.full((), _NEVER, tl.float32)), tl.full((), 1, tl.int64)
        for _ in range(16):
            middle = (low + high) >> 1
            enough = tl.sum((lane_peaks >= from_ordinal(middle)).to(tl.float32), 0) >= top_k
            low, high = tl.where(enough, middle, low), tl.where(enough, high, middle)
        floor = from_ordinal(low)
    else:
        # The mass is at least 1, so all tokens below this hold less than 1 - top_p of it.
        floor = tl.log((1 - top_p) / SIZE)

    count, weights = tl.full((), 0, tl.int32), tl.zeros((LANES,), tl.float32)
    for start in range(0, SIZE, LANES):
        ids = start + tl.arange(0, LANES)
        values = (tl.load(adjusted + ids, ids < SIZE, _NEVER) - peak) / temperature
        weights += tl.exp(values)
        taken = ((values >= floor) & (values > _NEVER)).to(tl.int32)
        tl.store(candidates + count + tl.cumsum(taken, 0) - 1, values, taken != 0)
        count += tl.sum(taken, 0)
    tl.debug_barrier()

    mass = tl.sum(weights, 0)
    if top_k > 0:
        floor = _bisect(candidates, count, floor, top_k, False, LANES)
        mass = _at_or_above(candidates, count, floor, True, LANES)
    if top_p < 1:
        floor = _bisect(candidates, count, floor, top_p * mass, True, LANES)
    return floor


@triton.jit
def _bisect(candidates, count, floor, wanted, WEIGHED: tl.constexpr, LANES: tl.constexpr):
    """The highest score, from `floor` up, that has the `wanted` number or mass of candidates at or above it."""
    low, high = to_ordinal(floor), tl.full((), 1, tl.int64)
    while high - low > 1:
        middle = (low + high) >> 1
        enough = _at_or_above(candidates, count, from_ordinal(middle), WEIGHED, LANES) >= wanted
        low, high = tl.where(enough, middle, low), tl.where(enough, high, middle)
    return from_ordinal(low)


@triton.jit
def _at_or_above(candidates, count, level, WEIGHED: tl.constexpr, LANES: tl.constexpr):
    total, start = tl.zeros((LANES,), tl.float32), tl.full((), 0, tl.int32)
    while start < count:
        places = start + tl.arange(0, LANES)
        values = tl.load(candidates + places, places < count, _NEVER)
        total += tl.where((values >= level) & (places < count), tl.exp(values) if WEIGHED else 1.0, 0.0)
        start += LANES
    return tl.sum(total, 0)


@triton.jit
def _race_blocks(scores, peak, temperature, cut, key, SIZE: tl.constexpr, LANES: tl.constexpr):
    """Turns adjusted logits into scores in place. Returns the winning block."""
    best = tl.full((LANES // _BLOCK,), NO_KEY, tl.int64)
    for start in range(0, SIZE, LANES):
        blocks = start // _BLOCK + tl.arange(0, LANES // _BLOCK)
        ids = blocks[:, None] * _BLOCK + tl.arange(0, _BLOCK)[None, :]
        values = (tl.load(scores + ids, ids < SIZE, _NEVER) - peak) / temperature
        values = tl.where(values >= cut, values, _NEVER)
        tl.store(scores + ids, values, ids < SIZE)
        masses = tl.sum(tl.exp(values), 1)
        best = tl.maximum(best, to_key(tl.log(masses) + _gumbel(key, blocks + _BLOCK), blocks))
    _, block = from_key(tl.max(best, 0))
    return block


@triton.jit
def _gumbel(key, runners):
    state = (runners + 1).to(tl.uint64) * _STRIDE + key.to(tl.uint64)
    state = (state ^ (state >> 30)) * _FIRST_MIX
    state = (state ^ (state >> 27)) * _SECOND_MIX
    uniform = ((state >> 41).to(tl.float32) + 0.5) / 2**23
    return -tl.log(-tl.log(uniform))


def sample(logits: Tensor, rules: Sequence[Rule], tables: Sequence[Tensor] = ()) -> Draw:
    """`tables` are the `rule_tables`, if they are on the device already."""
    check_rules(logits, rules)
    logits = aligned(logits)
    rows, size = logits.shape
    tables = tables or upload(rule_tables(rules, size), logits.device)
    draw, candidates = (
        Draw(logits.new_empty(rows, dtype=torch.int64), torch.empty_like(logits)),
        torch.empty_like(logits),
    )
    launch(sample_rows, (rows,), logits, *tables, candidates, *draw, SIZE=size, LANES=LANES, num_warps=16)
    return draw
