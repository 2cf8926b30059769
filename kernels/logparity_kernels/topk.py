"""The largest values of each row, with ties broken by id, which `torch.topk` does not promise."""

import torch
from torch import Tensor

GROUP = 16


def grouped(values: Tensor) -> Tensor:
    """[rows, GROUP, groups], without leftover columns. Groups interleave, because reducing across them is faster."""
    groups = values.shape[1] // GROUP
    return values[:, : groups * GROUP].view(len(values), GROUP, groups)


def top_k(values: Tensor, k: int, peaks: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Values and columns, best first. `peaks` has each group's largest value, if the caller knows them."""
    rows, width = values.shape
    if k == 0:
        return values[:, :0].clone(), values.new_empty((rows, 0), dtype=torch.int64)
    groups = width // GROUP
    if groups <= k:
        return _by_sorting(values, k)

    # The best n values lie in the best n groups. One more than k shows whether a tie crosses the cut.
    chosen = (grouped(values).amax(1) if peaks is None else peaks).topk(k + 1, sorted=False).indices
    members = torch.arange(0, groups * GROUP, groups, device=values.device)
    columns = (chosen[:, None, :] + members[:, None]).flatten(1)
    if width % GROUP:
        leftover = torch.arange(groups * GROUP, width, device=values.device)
        columns = torch.cat([columns, leftover.expand(rows, -1)], 1)
    best, places = values.gather(1, columns).topk(k + 1)
    ids = columns.gather(1, places[:, :k])
    tied = (best[:, 1:] == best[:, :-1]).any(1).nonzero()[:, 0]
    if len(tied):
        ids[tied] = _among_ties(values[tied], best[tied, k - 1 : k], k)
    return best[:, :k], ids


def _by_sorting(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    best, ids = values.sort(descending=True, stable=True)
    return best[:, :k], ids[:, :k]


def _among_ties(values: Tensor, last: Tensor, k: int) -> Tensor:
    """The columns above the k-th value `last`, and the first of those that equal it."""
    values, last = (part.nan_to_num(torch.inf, torch.inf, -torch.inf) for part in (values, last))  # as in `topk`
    above, level = values > last, values == last
    taken = above | (level & (level.cumsum(1) <= k - above.sum(1, keepdim=True)))
    ids = taken.nonzero()[:, 1].view(-1, k)
    return ids.gather(1, _by_sorting(values.gather(1, ids), k)[1])
