"""The output head in Triton. Logits exist only in registers.

Tile shapes, splits and the order of every sum depend on the head alone, so a row's result has the same bits whatever
else is in the batch. That is also why nothing here is autotuned.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from logparity_kernels.head import MAX_TOP, Head, Reading, check_arguments
from logparity_kernels.triton_order import NO_KEY, from_key, to_key

ROWS = 64
COLUMNS = 128
SPLIT = 4096  # the columns that one program sweeps
# Fusing a multiplication into a later subtraction would round one logit in two ways.
OPTIONS = {"num_warps": 8, "num_stages": 3, "enable_fp_fusion": False}
# Rows per launch, which bounds the partial results.
LAUNCH_ROWS = 4096
USUALLY_KEPT = 32
_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)


@triton.jit
def _tile(hidden, weight, bias, rows, tokens, scale, cap, WIDTH: tl.constexpr, STEP: tl.constexpr):
    """Logits for 64-bit `rows` and `tokens`, all in range."""
    logits = tl.zeros((rows.shape[0], tokens.shape[0]), tl.float32)
    for start in range(0, WIDTH, STEP):
        depth = start + tl.arange(0, STEP)
        left = tl.load(hidden + rows[:, None] * WIDTH + depth[None, :], depth[None, :] < WIDTH, 0.0)
        right = tl.load(weight + tokens[None, :] * WIDTH + depth[:, None], depth[:, None] < WIDTH, 0.0)
        logits = tl.dot(left, right, logits, input_precision="ieee")  # the default rounds float32 to 10 bits
    if bias is not None:
        logits += tl.load(bias + tokens).to(tl.float32)[None, :]
    logits *= scale
    if cap is not None:
        logits = cap * _tanh(logits / cap)
    return logits


@triton.jit
def _tanh(x):
    """Triton's own is missing from its interpreter. Near zero the quotient cancels, so a series stands in."""
    decay = tl.exp(-2 * tl.abs(x))
    far = (1 - decay) / (1 + decay)
    small = tl.minimum(tl.abs(x), 0.25)
    square = small * small
    near = small * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))))
    size = tl.where(small < 0.25, near, far)
    return tl.where(x < 0, -size, size)


@triton.jit(do_not_specialize=["count"])
def target_logits(
    hidden, weight, bias, targets, own, count, scale, cap,
    WIDTH: tl.constexpr, STEP: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """The diagonal of a tile of the sweep's shape, so that equal weights give exactly equal logits."""
    first = tl.program_id(0).to(tl.int64) * ROWS
    rows, columns = first + tl.arange(0, ROWS), first + tl.arange(0, COLUMNS)
    tokens = tl.load(targets + columns, columns < count, 0)
    logits = _tile(hidden, weight, bias, tl.minimum(rows, count - 1), tokens, scale, cap, WIDTH, STEP)
    tl.store(own + rows, tl.sum(tl.where(rows[:, None] == columns[None, :], logits, 0.0), 1), rows < count)


@triton.jit(do_not_specialize=["count", "k"])
def sweep_split(
    hidden, weight, bias, targets, own, peaks, masses, aboves, keys, count, k, scale, cap,
    SIZE: tl.constexpr, WIDTH: tl.constexpr, STEP: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    SPLIT: tl.constexpr, KEPT: tl.constexpr,
):  # fmt: skip
    # Rows past the end repeat the last one, and store the same values in the same place.
    rows = tl.minimum(tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), count - 1)
    target, own_logit = tl.load(targets + rows), tl.load(own + rows)
    peak = tl.full((ROWS,), _LOWEST, tl.float32)
    mass = tl.zeros((ROWS,), tl.float32)
    above = tl.zeros((ROWS,), tl.int32)
    # Empty places differ, so that one is replaced at a time. Those past k are too good ever to be replaced.
    places = tl.arange(0, KEPT)[None, :]
    kept = tl.where(places < k, places.to(tl.int64) + NO_KEY, -(NO_KEY + 1)) + tl.zeros((ROWS, 1), tl.int64)

    for offset in range(0, SPLIT, COLUMNS):
        start = tl.program_id(1) * SPLIT + offset
        if start < SIZE:
            tokens = start + tl.arange(0, COLUMNS)
            logits = _tile(
                hidden, weight, bias, rows, tl.minimum(tokens, SIZE - 1).to(tl.int64), scale, cap, WIDTH, STEP
            )
            logits = tl.where(tokens[None, :] == target[:, None], own_logit[:, None], logits)
            logits = tl.where(tokens[None, :] < SIZE, logits, -float("inf"))
            higher = tl.maximum(peak, tl.max(logits, 1))
            mass = mass * tl.exp(peak - higher) + tl.sum(tl.exp(logits - higher[:, None]), 1)
            peak = higher
            above += tl.sum((logits > own_logit[:, None]).to(tl.int32), 1)
            if k > 0:
                kept = _keep_best(kept, logits, tokens)

    part = rows * tl.num_programs(1) + tl.program_id(1)
    tl.store(peaks + part, peak)
    tl.store(masses + part, mass)
    tl.store(aboves + part, above)
    tl.store(keys + part[:, None] * k + places, kept, places < k)


@triton.jit
def _keep_best(kept, logits, tokens):
    """Swap each row's best remaining logit for its worst kept one, until no row gains. Late tiles need few turns."""
    offered = to_key(logits, tokens[None, :])
    best, worst = tl.max(offered, 1), tl.min(kept, 1)
    while tl.max((best > worst).to(tl.int32), 0) > 0:
        kept = tl.where(kept == worst[:, None], tl.maximum(best, worst)[:, None], kept)
        best, worst = tl.max(tl.where(offered < best[:, None], offered, NO_KEY), 1), tl.min(kept, 1)
    return kept


@triton.jit(do_not_specialize=["k"])
def merge_splits(
    own, peaks, masses, aboves, keys, log_sum_exp, logprob, rank, top_logprobs, top_ids, k,
    SPLITS: tl.constexpr, LANES: tl.constexpr, KEPT: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    real = tl.arange(0, LANES) < SPLITS
    parts = row * SPLITS + tl.arange(0, LANES)
    part_peaks = tl.load(peaks + parts, real, _LOWEST)
    peak = tl.max(part_peaks, 0)
    log_mass = tl.log(tl.sum(tl.load(masses + parts, real, 0.0) * tl.exp(part_peaks - peak), 0))
    tl.store(log_sum_exp + row, peak + log_mass)
    # The peak goes first: added to a large peak, `log_mass` would lose its low digits.
    tl.store(logprob + row, tl.load(own + row) - peak - log_mass)
    tl.store(rank + row, tl.sum(tl.load(aboves + parts, real, 0), 0) + 1)

    places = tl.arange(0, KEPT)[None, :]
    offered = tl.load(keys + parts[:, None] * k + places, real[:, None] & (places < k), NO_KEY)
    for place in range(KEPT):
        if place < k:
            best = tl.max(offered)
            offered = tl.where(offered == best, NO_KEY, offered)
            logit, token = from_key(best)
            tl.store(top_logprobs + row * k + place, logit - peak - log_mass)
            tl.store(top_ids + row * k + place, token)


def constants(size: int, width: int, dtype: torch.dtype, k: int) -> dict[str, int]:
    """What the kernels are compiled for. Long lists take more registers, so they have a build of their own."""
    splits, kept = triton.cdiv(size, SPLIT), USUALLY_KEPT if k <= USUALLY_KEPT else MAX_TOP
    shape = {"SIZE": size, "WIDTH": width, "SPLITS": splits, "LANES": triton.next_power_of_2(splits)}
    return shape | {"STEP": 128 // dtype.itemsize, "ROWS": ROWS, "COLUMNS": COLUMNS, "SPLIT": SPLIT, "KEPT": kept}


def read_head(head: Head, hidden: Tensor, targets: Tensor, k: int) -> Reading:
    check_arguments(head, hidden, targets, k)
    batches = zip(hidden.contiguous().split(LAUNCH_ROWS), targets.contiguous().split(LAUNCH_ROWS), strict=True)
    with torch.cuda.device_of(hidden):  # Triton launches on the thread's current device
        readings = [_launch(head, rows, ids, min(k, len(head.weight))) for rows, ids in batches]
    return Reading(*map(torch.cat, zip(*readings, strict=True)))


def _launch(head: Head, hidden: Tensor, targets: Tensor, k: int) -> Reading:
    count = len(hidden)
    fixed = constants(len(head.weight), hidden.shape[1], hidden.dtype, k)
    blocks, splits = triton.cdiv(count, ROWS), fixed["SPLITS"]

    def empty(dtype: torch.dtype, *shape: int) -> Tensor:
        return hidden.new_empty((count, *shape), dtype=dtype)

    def run(kernel: Any, grid: tuple[int, ...], *arguments: object) -> None:
        kernel[grid](*arguments, **{name: fixed[name] for name in kernel.arg_names if name in fixed}, **OPTIONS)

    real, whole = torch.float32, torch.int64
    inputs, own = (hidden, head.weight.contiguous(), head.bias, targets), empty(real)
    shaping = float(head.scale), None if head.cap is None else float(head.cap)
    parts = empty(real, splits), empty(real, splits), empty(torch.int32, splits), empty(whole, splits, k)
    reading = Reading(empty(real), empty(real), empty(whole), empty(real, k), empty(whole, k))
    run(target_logits, (blocks,), *inputs, own, count, *shaping)
    run(sweep_split, (blocks, splits), *inputs, own, *parts, count, k, *shaping)
    run(merge_splits, (count,), own, *parts, *reading, k)
    return reading
