"""Reads entries out of logits."""

from collections.abc import Sequence

import torch

from logparity_contract.entries import Entry, measured


def read_entries(logits: torch.Tensor, tokens: Sequence[int], alternatives: int) -> list[Entry]:
    """One entry for each row of `logits`, with that row's token."""
    logprobs = logits.log_softmax(-1)
    own = logprobs.gather(-1, torch.tensor(tokens, device=logits.device)[:, None])
    ranks = (logprobs > own).sum(-1) + 1
    top = logprobs.topk(min(alternatives, logprobs.shape[-1]))
    entries = []
    rows = zip(tokens, own[:, 0].tolist(), ranks.tolist(), top.indices.tolist(), top.values.tolist(), strict=True)
    for token, logprob, rank, ids, values in rows:
        entry = measured(token, logprob, zip(ids, values, strict=True), alternatives)
        entry.rank = rank
        entries.append(entry)
    return entries
