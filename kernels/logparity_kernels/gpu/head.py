"""The output head. The product summarizes each block of logits while it is still in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from logparity_kernels.gpu.functions import soft_cap
from logparity_kernels.gpu.launching import aligned, launch
from logparity_kernels.gpu.order import NO_KEY, from_key, to_key
from logparity_kernels.gpu.product import store_tile, sum_tile, tile_shape
from logparity_kernels.head import BLOCK, LOWEST, Head, Logits, Reading, check_targets
from logparity_kernels.uploading import upload

_BLOCK, _LOWEST, _NEVER = tl.constexpr(BLOCK), tl.constexpr(LOWEST), tl.constexpr(-float("inf"))
_AT_ONCE = tl.constexpr(32)  # blocks that a program reads together


def project(hidden: Tensor, head: Head) -> Logits:
    matrix, shape = head.matrix, tile_shape(hidden.dtype, BLOCK)
    matrix.check(hidden)
    logits = Logits.around(hidden.new_empty((len(hidden), matrix.outputs), dtype=torch.float32))
    grid = triton.cdiv(len(hidden), shape["ROWS"]), logits.peaks.shape[1]
    arguments = matrix.packed, matrix.bias, *logits, len(hidden), float(head.scale), head.cap and float(head.cap)
    launch(project_tile, grid, aligned(hidden), *arguments, INPUTS=matrix.inputs, SIZE=matrix.outputs, **shape)
    return logits


def summarize(values: Tensor) -> Logits:
    """For float32 logits that already exist."""
    logits = Logits.around(aligned(values))
    launch(
        summarize_blocks,
        (len(values), triton.cdiv(logits.peaks.shape[1], _AT_ONCE.value)),
        *logits,
        SIZE=values.shape[1],
    )
    return logits


def read(logits: Logits, rows: Tensor, targets: Tensor, k: int) -> Reading:
    """`rows` says which row of the logits each target is read from."""
    check_targets(logits, rows, targets)
    rows, targets = upload([rows.numpy(), targets.numpy()], logits.values.device)
    return _read(logits, rows, targets, k)


def read_drawn(logits: Logits, tokens: Tensor, k: int) -> Reading:
    """For the sampler's own tokens, which stay on the device. A row without one is read as for token 0."""
    return _read(logits, None, tokens, k)


def _read(logits: Logits, rows: Tensor | None, targets: Tensor, k: int) -> Reading:
    reading, size = Reading.empty(logits, len(targets), k), logits.values.shape[1]
    shape = {"SIZE": size, "PADDED": triton.next_power_of_2(logits.peaks.shape[1])}
    launch(read_target, (len(targets),), *logits, rows, targets, *reading, min(k, size), **shape)
    return reading


@triton.jit(do_not_specialize=["count"])
def project_tile(
    hidden, weight, bias, values, peaks, masses, count, scale, cap,
    INPUTS: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    logits = sum_tile(hidden, weight, bias, count, INPUTS, SIZE, ROWS, COLUMNS, STEP) * scale
    if cap is not None:
        logits = soft_cap(logits, cap)
    store_tile(values, logits, count, SIZE, ROWS, COLUMNS)
    if SIZE % COLUMNS:
        logits = tl.where(tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :] < SIZE, logits, _NEVER)
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    _store_summaries(peaks, masses, rows * tl.num_programs(1) + tl.program_id(1), logits, rows < count)


@triton.jit
def summarize_blocks(values, peaks, masses, SIZE: tl.constexpr):
    row, blocks = tl.program_id(0).to(tl.int64), tl.program_id(1) * _AT_ONCE + tl.arange(0, _AT_ONCE)
    tokens = blocks[:, None] * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    logits = tl.load(values + row * SIZE + tokens, tokens < SIZE, _NEVER)
    _store_summaries(peaks, masses, row * tl.cdiv(SIZE, _BLOCK) + blocks, logits, blocks * _BLOCK < SIZE)


@triton.jit
def _store_summaries(peaks, masses, places, logits, real):
    """Each row of `logits` is a block."""
    peak = tl.maximum(tl.max(logits, 1), _LOWEST)
    tl.store(peaks + places, peak, real)
    tl.store(masses + places, tl.sum(tl.exp(logits - peak[:, None]), 1), real)


@triton.jit(do_not_specialize=["k"])
def read_target(
    values, peaks, masses, rows, targets, logprobs, ranks, top_logprobs, top_ids, k,
    SIZE: tl.constexpr, PADDED: tl.constexpr,
):  # fmt: skip
    number, blocks = tl.program_id(0), tl.arange(0, PADDED)
    row, target = number.to(tl.int64), tl.maximum(tl.load(targets + number), 0)
    if rows is not None:
        row = tl.load(rows + number)
    values, peaks, masses = (
        values + row * SIZE,
        peaks + row * tl.cdiv(SIZE, _BLOCK),
        masses + row * tl.cdiv(SIZE, _BLOCK),
    )
    real = blocks * _BLOCK < SIZE
    block_peaks = tl.load(peaks + blocks, real, _LOWEST)
    peak, own = tl.max(block_peaks, 0), tl.load(values + target)
    log_mass = tl.log(tl.sum(tl.load(masses + blocks, real, 0.0) * tl.exp(block_peaks - peak), 0))
    # The peak goes first: added to a large peak, `log_mass` would lose its low digits.
    tl.store(logprobs + number, own - peak - log_mass)
    tl.store(ranks + number, 1 + _count_above(own, peak, values, peaks, SIZE))

    # The blocks are merged as sorted lists would be. Each offers its best logit that has not been taken.
    offers, taken = tl.where(real, to_key(block_peaks, blocks * _BLOCK), NO_KEY), tl.full((), -(NO_KEY + 1), tl.int64)
    for place in range(k):
        _, near = from_key(tl.max(offers, 0))
        block = tl.minimum(near, SIZE - 1) // _BLOCK
        tokens = block * _BLOCK + tl.arange(0, _BLOCK)
        members = tl.where(tokens < SIZE, to_key(tl.load(values + tokens, tokens < SIZE, _NEVER), tokens), NO_KEY)
        taken = tl.max(tl.where(members < taken, members, NO_KEY), 0)
        offers = tl.where(blocks == block, tl.max(tl.where(members < taken, members, NO_KEY), 0), offers)
        logit, token = from_key(taken)
        tl.store(top_logprobs + number * k + place, tl.where(taken == NO_KEY, _NEVER, logit - peak - log_mass))
        tl.store(top_ids + number * k + place, tl.minimum(token, SIZE - 1))


@triton.jit
def _count_above(own, peak, values, peaks, SIZE: tl.constexpr):
    """A block whose peak is no higher is not read."""
    counts = tl.zeros((_AT_ONCE, _BLOCK), tl.int32)
    for first in range(0, tl.where(own < peak, tl.cdiv(SIZE, _BLOCK), 0), _AT_ONCE):
        blocks = first + tl.arange(0, _AT_ONCE)[:, None]
        tokens = blocks * _BLOCK + tl.arange(0, _BLOCK)[None, :]
        is_higher = tl.load(peaks + blocks, blocks * _BLOCK < SIZE, _NEVER) > own
        counts += (tl.load(values + tokens, is_higher & (tokens < SIZE), _NEVER) > own).to(tl.int32)
    return tl.sum(counts)
