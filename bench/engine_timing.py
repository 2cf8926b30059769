"""What the engine's benchmarks share."""

import random
import statistics
import time
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from logparity_kernels.head import Head, Reading
from logparity_kernels.selection import Kernels

CPU = torch.device("cpu")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEQUENCES, PROMPT_TOKENS, NEW_TOKENS = 16, 32, 32
_random = random.Random(0)


def fresh(count: int) -> list[int]:
    """Ordinary tokens that no cache has seen."""
    return [_random.randrange(100, 40_000) for _ in range(count)]


def read_head(kernels: Kernels, head: Head, hidden: Tensor, targets: Tensor) -> Reading:
    """With the top 20, in the batches that the engine takes."""
    height = kernels.head_rows(head.matrix.outputs)
    readings = [
        kernels.read(kernels.project(rows, head), torch.arange(len(rows)), ids, 20)
        for rows, ids in zip(hidden.split(height), targets.split(height), strict=True)
    ]
    return Reading(*map(torch.cat, zip(*readings, strict=True)))


def race(runners: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """Seconds for each round. The runners take turns, so that a busy spell of the machine falls on all of them."""
    times: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(rounds):
        for name, run in runners.items():
            start = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - start)
    return times


def report(title: str, times: Mapping[str, list[float]]) -> None:
    """Each runner against the first, by best round and by median."""
    print(title)
    base = next(iter(times.values()))
    for name, seconds in times.items():
        best, median = min(seconds), statistics.median(seconds)
        ratios = f"{best / min(base):5.2f}x best, {median / statistics.median(base):5.2f}x median"
        print(f"  {name:<42}{best * 1000:10.2f} ms  {ratios}", flush=True)
