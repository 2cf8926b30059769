"""Measures how far a server differs from itself, and sets the tolerance from that.

A sample that arithmetic cannot explain is left out of the tolerance, where it would hide other faults; the cases
that own it (V1.context, V6) report it.
"""

import asyncio
import math
from dataclasses import dataclass
from itertools import pairwise

from logparity_conformance.entries import Entry, spelled
from logparity_conformance.gaps import Gap, same_context, widest
from logparity_conformance.probe import LENGTH, Probe, long_enough
from logparity_conformance.replies import Reply
from logparity_conformance.verdicts import Finding, Inconclusive, Wrong

LEAST_TOLERANCE = 1e-3
_MARGIN = 4  # the largest of a few hundred differences is not the largest there is
# bfloat16 is up to 0.6 from float32, so two of its runs can be 1.2 apart.
_ARITHMETIC_LIMIT = 2.0
_GRIDS = sorted([*(2.0**-power for power in range(10)), 0.1, 0.01], reverse=True)


@dataclass(frozen=True, slots=True)
class Sample:
    gap: Gap
    replies: tuple[Reply, ...]


@dataclass(frozen=True, slots=True)
class Noise:
    repeat: Sample  # a new prompt against the same one again, which a cache may hold in whole or in part
    batch: Sample | Finding  # alone against among other requests
    stepping: Sample | Finding  # tokens generated one by one against the same tokens in a prompt
    grid: float  # the step that logits were rounded to, or 0

    @property
    def limit(self) -> float:
        """The most that arithmetic can explain."""
        return max(_ARITHMETIC_LIMIT, _MARGIN * self.grid)

    @property
    def alone(self) -> float:
        # A server that repeats itself exactly still has rounding, which any other path through it will show.
        return max(2 * self.grid, self._size(self.repeat), self._size(self.stepping))

    @property
    def level(self) -> float:
        return max(self.alone, self._size(self.batch))

    @property
    def tolerance(self) -> float:
        return min(max(LEAST_TOLERANCE, _MARGIN * self.level), self.limit)

    def require_arithmetic(self, sample: Sample | Finding, circumstance: str) -> None:
        """Raises unless the sample is small enough to be noise."""
        if isinstance(sample, Finding):
            raise sample
        gap = sample.gap
        if gap.size > self.limit:
            raise Wrong(gap.expected, f"{circumstance}, {gap.actual}", *sample.replies)
        if gap.size > self.limit / 2:
            raise Inconclusive(f"They differ by {gap.size:.2g}, which is much for arithmetic.", *sample.replies)

    def _size(self, sample: Sample | Finding) -> float:
        return sample.gap.size if isinstance(sample, Sample) and sample.gap.size <= self.limit else 0.0


async def measure_noise(probe: Probe) -> Noise:
    story = await probe.story()
    prompt, sibling = probe.prompts.unseen()
    # A thought is long enough to show the noise, where an answer may not be.
    cold = long_enough(await probe.ask(prompt, may_think=True), 1)
    warm = await probe.again(cold)
    # Servers choose kernels by how many tokens they read at once. A cache now holds all but the prompt's last part.
    await probe.ask(sibling, may_think=True, max_tokens=1)
    repeat = _worst(_sample(cold, warm), _sample(cold, await probe.again(cold)))
    batch: Sample | Finding
    stepping: Sample | Finding
    try:
        batch = await _among_neighbours(probe, cold)
    except Finding as finding:
        batch = finding
    try:
        stepping = await _stepping(probe)
    except Finding as finding:
        stepping = finding
    return Noise(repeat, batch, stepping, grid_of([*story.entries, *cold.entries]))


def grid_of(entries: list[Entry]) -> float:
    """Differences between logprobs are differences between logits, so 16-bit logits leave them on a grid."""
    steps = [
        step
        for entry in entries
        for higher, lower in pairwise(entry.ranked)
        if 0 < (step := higher.logprob - lower.logprob) < 100
    ]
    for grid in _GRIDS:
        fitting = sum(step > grid / 2 and abs(math.remainder(step, grid)) < 2e-5 for step in steps)
        # Half of the steps also fit a grid twice as coarse, and those between small logits need a finer one.
        if fitting >= max(4, 0.7 * len(steps)):
            return grid
    return 0.0


async def _among_neighbours(probe: Probe, alone: Reply) -> Sample:
    # The neighbours' settings differ, so that one which leaks into the batch shows.
    neighbour = probe.prompts.neighbour
    outcomes = await asyncio.gather(
        probe.ask(neighbour, 1, temperature=0.25, max_tokens=LENGTH + 2),
        probe.again(alone),
        probe.ask(neighbour, None, temperature=1.2, top_p=0.5, max_tokens=LENGTH + 2),
        probe.again(alone),
        return_exceptions=True,
    )
    replies = []
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
        replies.append(outcome)
    worst = _worst(*(_sample(alone, crowded) for crowded in replies[1::2]))
    return Sample(worst.gap, (worst.replies[1], *replies[::2]))


async def _stepping(probe: Probe) -> Sample:
    whole = await probe.complete()
    samples = []
    for cut in (2, 6):
        given, rest = whole.entries[:cut], whole.entries[cut:]
        if not rest or not all(entry.picked.plain for entry in given) or whole.prompt_tokens is None:
            continue
        resumed = await probe.complete(probe.prompts.story.text + spelled(given), max_tokens=len(rest))
        # Any other count means that the text was split into other tokens than the model wrote.
        if resumed.prompt_tokens == whole.prompt_tokens + cut:
            samples.append(Sample(widest(same_context(rest, resumed.entries)), (whole, resumed)))
    if not samples:
        raise Inconclusive("The model's tokens could not be given back to it as a prompt.", whole)
    return _worst(*samples)


def _sample(first: Reply, second: Reply) -> Sample:
    return Sample(widest(same_context(first.entries, second.entries)), (first, second))


def _worst(*samples: Sample) -> Sample:
    return max(samples, key=lambda sample: sample.gap.size)
