"""The kernels for a device. A GPU's are used only after they have agreed with their twins there."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from logparity_kernels.head import Head, Logits, Reading
from logparity_kernels.layers import Activation, Matrix, Norm, Rotation
from logparity_kernels.rules import Draw, Rule, Sparse
from logparity_kernels.tiles import BLOCK, Chain, Scoring, Tiles, plan_tiles

_CPU = torch.device("cpu")
_agree = partial(torch.testing.assert_close, atol=1e-4, rtol=1e-5, check_device=False)


class _Normalize(Protocol):
    def __call__(self, rows: Tensor, norm: Norm, added: Tensor | None = None, /) -> Tensor: ...


class _Sample(Protocol):
    def __call__(self, logits: Tensor, rules: Sequence[Rule], tables: Sequence[Tensor] = (), /) -> Draw: ...


@dataclass(frozen=True, slots=True, kw_only=True)
class Kernels:
    pack: Callable[[Tensor, Tensor | None], Matrix]
    unpack: Callable[[Matrix], Tensor]
    multiply: Callable[[Tensor, Matrix], Tensor]
    normalize: _Normalize
    activate: Callable[[Tensor, Activation], Tensor]
    gate: Callable[[Tensor, Activation], Tensor]
    rotate_and_store: Callable[[Tensor, Rotation, Tensor, Tensor, Tensor, Tensor], Tensor]
    attend: Callable[[Tensor, Tensor, Tensor, Tiles, Scoring], Tensor]
    project: Callable[[Tensor, Head], Logits]
    summarize: Callable[[Tensor], Logits]
    read: Callable[[Logits, Tensor, Tensor, int], Reading]
    read_drawn: Callable[[Logits, Tensor, int], Reading]
    sample: _Sample
    most_logits: int  # that are worth holding at once

    def head_rows(self, size: int) -> int:
        """How many rows to project at once, for a vocabulary of this size."""
        rows = max(1, self.most_logits // size)
        return rows if rows < 128 else rows // 128 * 128


def _kernels_in(package: str, most_logits: int) -> Kernels:
    attention, head, layers, product, sampler = (
        import_module(f"logparity_kernels.{package}.{name}")
        for name in ("attention", "head", "layers", "product", "sampler")
    )
    return Kernels(
        pack=product.pack,
        unpack=product.unpack,
        multiply=product.multiply,
        normalize=layers.normalize,
        activate=layers.activate,
        gate=layers.gate,
        rotate_and_store=layers.rotate_and_store,
        attend=attention.attend,
        project=head.project,
        summarize=head.summarize,
        read=head.read,
        read_drawn=head.read_drawn,
        sample=sampler.sample,
        most_logits=most_logits,
    )


# Enough rows of a large vocabulary to hide the reading of its weights.
TWINS = _kernels_in("cpu", most_logits=11_000_000)


def in_triton() -> Kernels:
    return _kernels_in("gpu", most_logits=2**27)


def choose(device: torch.device, dtype: torch.dtype, size: int) -> Kernels:
    return proven(device, dtype, size) if device.type == "cuda" else TWINS


def proven(device: torch.device, dtype: torch.dtype, size: int) -> Kernels:
    """Raises if Triton is missing, or fails, or is wrong. It tries what a short forward pass would not reach."""
    kernels = in_triton()
    for name, check in (
        ("attention", partial(_check_attention, dtype=dtype)),
        ("product", partial(_check_product, dtype=dtype)),
        ("head", partial(_check_projection, dtype=dtype, size=size)),
        ("head", partial(_check_reading, size=size)),
        ("sampler", partial(_check_sampler, size=size)),
    ):
        try:
            check(kernels, device, torch.Generator().manual_seed(0))
        except AssertionError as error:
            raise ArithmeticError(f"the {name} kernel disagrees with its twin") from error
    return kernels


def _check_attention(kernels: Kernels, device: torch.device, random: torch.Generator, dtype: torch.dtype) -> None:
    """Two short chains after shared blocks, and a long one."""
    slots = torch.randperm(4 * BLOCK, generator=random).numpy().astype(np.int32)
    trunk, rest = np.split(slots, [2 * BLOCK + 5])
    chains = [Chain(np.concatenate([trunk, ending]), [0] * len(ending)) for ending in np.split(rest[:45], [1, 4])]
    queries, keys, values = (
        torch.randn(count, heads, 64, generator=random).to(dtype) for count, heads in ((45, 4), *[(len(slots), 2)] * 2)
    )
    scoring = Scoring(0.125, window=2 * BLOCK)
    twins = TWINS.attend(queries, keys, values, plan_tiles(chains, 2, scoring.window, _CPU), scoring)
    tiles = plan_tiles(chains, 2, scoring.window, device)
    ours = kernels.attend(queries.to(device), keys.to(device), values.to(device), tiles, scoring)
    _agree(ours, twins, atol=max(1e-5, 2 * torch.finfo(dtype).eps))


def _check_product(kernels: Kernels, device: torch.device, random: torch.Generator, dtype: torch.dtype) -> None:
    rows, weight = _factors(random, dtype, 200)
    twins = TWINS.multiply(rows, TWINS.pack(weight, None))
    ours = kernels.multiply(rows.to(device), kernels.pack(weight.to(device), None))
    _agree(ours, twins, rtol=max(1e-5, torch.finfo(dtype).eps))  # a sum may round to either neighbour


def _check_projection(
    kernels: Kernels, device: torch.device, random: torch.Generator, dtype: torch.dtype, size: int
) -> None:
    hidden, weight = _factors(random, dtype, size)
    twins = TWINS.project(hidden, Head(TWINS.pack(weight, None)))
    _agree(kernels.project(hidden.to(device), Head(kernels.pack(weight.to(device), None))), twins)


def _factors(random: torch.Generator, dtype: torch.dtype, outputs: int) -> tuple[Tensor, Tensor]:
    """Their products are as large as logits, so that TF32 in the place of float32 shows."""
    rows, weight = (torch.randn(count, 128, generator=random) / 2 for count in (5, outputs))
    return rows.to(dtype), weight.to(dtype)


def _check_reading(kernels: Kernels, device: torch.device, random: torch.Generator, size: int) -> None:
    logits, targets = 4 * torch.randn(3, size, generator=random), torch.randint(size, (4,), generator=random)
    asked = torch.tensor([0, 1, 1, 2]), targets, 20
    _agree(kernels.read(kernels.summarize(logits.to(device)), *asked), TWINS.read(TWINS.summarize(logits), *asked))


def _check_sampler(kernels: Kernels, device: torch.device, random: torch.Generator, size: int) -> None:
    some = Sparse(torch.arange(0, size, 7), torch.arange(0, size, 7) % 3.0)
    allowed = torch.randint(-(2**31), 2**31, ((size + 31) // 32,), generator=random, dtype=torch.int32)
    rules = [
        Rule(key=1),
        Rule(key=2, temperature=0, bias=some),
        Rule(key=3, temperature=0.7, top_k=40, top_p=0.9, allowed=allowed),
        Rule(key=4, top_p=0.5, seen=some, repetition_penalty=1.3, presence_penalty=0.5, frequency_penalty=0.2),
        Rule(key=5, temperature=1.5, min_p=0.05),
    ]
    logits = 4 * torch.randn(len(rules), size, generator=random)
    _agree(kernels.sample(logits.to(device), rules), TWINS.sample(logits, rules))
