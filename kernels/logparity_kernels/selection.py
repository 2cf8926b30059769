"""Chooses between each Triton kernel and its twin. A kernel is used only after it has agreed with the twin here."""

import importlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from logparity_kernels.head import Head, Reading, read_head
from logparity_kernels.rules import Draw, Rule, Sparse
from logparity_kernels.sampler import sample

ReadHead = Callable[[Head, Tensor, Tensor, int], Reading]
Sample = Callable[[Tensor, Sequence[Rule]], Draw]
F = TypeVar("F", ReadHead, Sample)

_TRIED_TOP = 20
_log = logging.getLogger("logparity.kernels")
_agree = partial(torch.testing.assert_close, atol=1e-4, rtol=1e-5)


@dataclass(frozen=True, slots=True)
class Kernels:
    read_head: ReadHead = read_head
    sample: Sample = sample


def choose(device: torch.device, size: int, head: Head | None) -> Kernels:
    """For a vocabulary of `size` tokens, and its head where the model has one that we can read."""
    return proven(device, size, head) if device.type == "cuda" else Kernels()


def proven(device: torch.device, size: int, head: Head | None) -> Kernels:
    """The checks run on the model's own shapes, so they also compile what requests will use."""
    return Kernels(
        read_head if head is None else _prove("triton_head", read_head, partial(_check_head, head)),
        _prove("triton_sampler", sample, partial(_check_sampler, device, size)),
    )


def _prove(module: str, twin: F, check: Callable[[Any], None]) -> F:
    try:
        kernel: F = getattr(importlib.import_module(f"logparity_kernels.{module}"), twin.__name__)
        check(kernel)
    except Exception as error:  # a missing Triton, a compiler's fault, a driver's or a wrong result
        reason = " ".join(str(error).split())[:300]
        _log.warning("%s failed its check, so its slower torch twin runs: %s: %s", module, type(error).__name__, reason)
        return twin
    return kernel


def _check_head(head: Head, kernel: ReadHead) -> None:
    size, width = head.weight.shape
    random = torch.Generator().manual_seed(0)
    hidden = torch.randn(70, width, generator=random).to(head.weight)
    targets = torch.randint(size, (70,), generator=random).to(hidden.device)
    ours, twins = kernel(head, hidden, targets, _TRIED_TOP), read_head(head, hidden, targets, _TRIED_TOP)
    for name in ("log_sum_exp", "logprob", "top_logprobs"):
        _agree(getattr(ours, name), getattr(twins, name))
    # Rounding may swap near ties, so ids and ranks are judged by the logits that they point to.
    logits = head.logits(hidden)
    _agree(logits.gather(1, ours.top_ids), logits.gather(1, twins.top_ids))
    _agree(logits.sort(descending=True).values.gather(1, ours.rank[:, None] - 1), logits.gather(1, targets[:, None]))


def _check_sampler(device: torch.device, size: int, kernel: Sample) -> None:
    random = torch.Generator().manual_seed(0)
    some = Sparse(torch.arange(0, size, 7), torch.arange(0, size, 7) % 3.0)
    allowed = torch.randint(-(2**31), 2**31, ((size + 31) // 32,), generator=random, dtype=torch.int32)
    rules = [
        Rule(key=1),
        Rule(key=2, temperature=0, bias=some),
        Rule(key=3, temperature=0.7, top_k=40, top_p=0.9, allowed=allowed),
        Rule(key=4, top_p=0.5, seen=some, repetition_penalty=1.3, presence_penalty=0.5, frequency_penalty=0.2),
        Rule(key=5, temperature=1.5, min_p=0.05),
    ]
    logits = (4 * torch.randn(len(rules), size, generator=random)).to(device)
    _agree(kernel(logits, rules), sample(logits, rules))
