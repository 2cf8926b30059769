"""The output head in torch: logprobs, ranks and the top k from hidden states, one tile of logits at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from logparity_kernels.memory import large_empty
from logparity_kernels.topk import GROUP, grouped, top_k

MAX_TOP = 128
# A tile is tall enough to repay the matrix product's packing of the weights, and wide enough to repay its top k.
TILE_ROWS = 512
TILE_COLUMNS = 25_600
# A tile is swept in strips that stay in a core's own cache.
STRIP_VALUES = 110_000
# Logits whose peak is this near zero go into exp as they are, which saves a sweep.
_TAME = 40.0
_LOWEST = torch.finfo(torch.float32).min


@dataclass(frozen=True, slots=True)
class Head:
    """logits = cap * tanh((hidden @ weight.T + bias) * scale / cap), accumulated and returned in float32."""

    weight: Tensor  # [vocabulary, width]
    bias: Tensor | None = None
    scale: float = 1.0
    cap: float | None = None

    def logits(self, hidden: Tensor, tokens: Tensor | slice = slice(None), out: Tensor | None = None) -> Tensor:
        weight = self.weight[tokens]
        if weight.is_cuda and weight.dtype != torch.float32:
            product = torch.mm(hidden, weight.T, out_dtype=torch.float32)
        else:
            product = torch.mm(hidden.float(), weight.float().T, out=out)
        return self.shape(product if self.bias is None else product.add_(self.bias[tokens]))

    def shape(self, logits: Tensor) -> Tensor:
        """Scale and cap, in place."""
        if self.scale != 1:
            logits.mul_(self.scale)
        return logits if self.cap is None else logits.div_(self.cap).tanh_().mul_(self.cap)


class Reading(NamedTuple):
    """What each row of logits says."""

    log_sum_exp: Tensor
    logprob: Tensor  # of the row's target
    rank: Tensor  # one more than the number of tokens that are strictly more likely than the target
    top_logprobs: Tensor  # [rows, k], best first
    top_ids: Tensor  # among equals, the lower id first


class _Part(NamedTuple):
    """What some of the columns say. Each field is [rows, n]."""

    shift: Tensor
    mass: Tensor  # the sum of exp(logit - shift)
    above: Tensor
    top_logits: Tensor
    top_ids: Tensor


def read_head(head: Head, hidden: Tensor, targets: Tensor, k: int) -> Reading:
    """`hidden` is [rows, width], and `targets` has one id for each row."""
    check_arguments(head, hidden, targets, k)
    size = len(head.weight)
    buffer = large_empty((min(len(hidden), TILE_ROWS) * min(size, TILE_COLUMNS),), torch.float32, hidden.device)

    def parts(rows: Tensor, ids: Tensor, own: Tensor) -> Iterator[_Part]:
        for start in range(0, size, TILE_COLUMNS):
            width = min(TILE_COLUMNS, size - start)
            tile = head.logits(rows, slice(start, start + width), buffer[: len(rows) * width].view(-1, width))
            # The target's logit is needed before its tile comes. Writing it back makes both the same float.
            inside = ((ids >= start) & (ids < start + width)).nonzero()[:, 0]
            tile[inside, ids[inside] - start] = own[inside]
            yield _sweep(tile, own, k, start)

    readings = []
    for rows, ids in zip(hidden.split(TILE_ROWS), targets.split(TILE_ROWS), strict=True):
        own = head.logits(rows, ids).diagonal()
        readings.append(_merge(list(parts(rows, ids, own)), own, k))
    return Reading(*map(torch.cat, zip(*readings, strict=True)))


def read_logits(logits: Tensor, targets: Tensor, k: int) -> Reading:
    """The same reading, for float32 logits that already exist."""
    own = logits.gather(1, targets[:, None])[:, 0]
    return _merge([_sweep(logits, own, k, 0)], own, k)


def read_fork(logits: Tensor, targets: Tensor, k: int) -> Reading:
    """A reading for each of many targets of one row of logits, at the cost of one."""
    own = logits[targets]
    part = _Part(*(field.expand(len(own), -1) for field in _sweep(logits[None], own[:1], k, 0)))
    above = len(logits) - torch.searchsorted(logits.sort().values, own, right=True)
    return _merge([part._replace(above=above[:, None])], own, k)


def check_arguments(head: Head, hidden: Tensor, targets: Tensor, k: int) -> None:
    size, width = head.weight.shape
    if not 0 <= k <= MAX_TOP:
        raise ValueError(f"k must be from 0 to {MAX_TOP}, not {k}")
    if not len(targets) or hidden.shape != (len(targets), width):
        raise ValueError(f"{len(targets)} targets and a head of width {width} do not fit {tuple(hidden.shape)} states")
    if bool(((targets < 0) | (targets >= size)).any()):
        raise ValueError(f"a target is outside the vocabulary, which has {size} tokens")


def _sweep(tile: Tensor, own: Tensor, k: int, first_id: int) -> _Part:
    rows, width = tile.shape
    height = max(1, STRIP_VALUES * torch.get_num_threads() // width) if tile.is_cpu else rows
    peaks = tile.new_empty(rows, width // GROUP)
    shift, mass, above = tile.new_zeros(3, rows, 1)
    scratch = tile.new_empty(min(height, rows), width)
    strips = (whole.split(height) for whole in (tile, grouped(tile), own[:, None], peaks, shift, mass, above))
    for strip, groups, its_own, its_peaks, its_shift, its_mass, its_above in zip(*strips, strict=True):
        work = scratch if len(strip) == height else scratch[: len(strip)]
        # Comparing into floats is vectorised, unlike comparing into booleans and counting them.
        torch.sum(torch.gt(strip, its_own, out=work), 1, keepdim=True, out=its_above)
        torch.amax(groups, 1, out=its_peaks)
        highest = (strip if width % GROUP else its_peaks).amax(1, keepdim=True)
        if all(abs(value) < _TAME for (value,) in highest.tolist()):
            torch.exp(strip, out=work)
        else:
            torch.sub(strip, torch.clamp(highest, min=_LOWEST, out=its_shift), out=work).exp_()
        torch.sum(work, 1, keepdim=True, out=its_mass)
    top_logits, top_ids = top_k(tile, k, peaks)
    return _Part(shift, mass, above, top_logits, top_ids + first_id)


def _merge(parts: list[_Part], own: Tensor, k: int) -> Reading:
    whole = _Part(*(torch.cat(field, 1) for field in zip(*parts, strict=True)))
    # In float32, the sum of a large shift and a small logarithm would lose the digits that a logprob consists of.
    total = (whole.shift.double() + whole.mass.double().log()).logsumexp(1)
    top_logits, order = whole.top_logits.sort(descending=True, stable=True)
    return Reading(
        total.float(),
        (own - total).float().clamp_(max=0),
        whole.above.sum(1).long() + 1,
        (top_logits[:, :k] - total[:, None]).float().clamp_(max=0),
        whole.top_ids.gather(1, order[:, :k]),
    )
