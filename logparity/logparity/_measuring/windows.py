"""Scores more tokens than a context holds, in windows that overlap. Each token is scored once."""

from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass

from logparity._errors import CommandError
from logparity._measuring.side import Scored, Side
from logparity_contract.prompt import shared_length


@dataclass(frozen=True, slots=True)
class Windows:
    size: int  # tokens that the model reads at once
    stride: int  # new tokens in each window after the first
    start: Sequence[int]  # the first side's start token, so that all sides read the same

    @classmethod
    def within(cls, sides: Sequence[Side], size: int | None = None, stride: int | None = None) -> "Windows":
        most = min(side.context_length for side in sides) - 1  # some servers must generate a token in order to score
        size = size or most
        if size > most:
            raise CommandError(f"--window is {size}, and at most {most} tokens fit the context.")
        longest_stride = size - 1 - len(sides[0].start)
        if longest_stride < 1:
            raise CommandError(f"--window is {size}, which leaves no token to score.")
        stride = stride or min(size // 2, longest_stride)
        if stride > longest_stride:
            raise CommandError(f"--stride is {stride}; with a window of {size} it may be at most {longest_stride}.")
        return cls(size, stride, sides[0].start)

    def spans(self, first: int, length: int) -> Iterator[range]:
        """The places that each window scores, of those from `first` on."""
        while first < length:
            stop = min(length, self.size if first < self.size else first + self.stride)
            yield range(first, stop)
            first = stop

    async def score(self, side: Side, ids: Sequence[int], first: int, alternatives: int) -> AsyncIterator[list[Scored]]:
        """Every window keeps the start token, without which many models give nonsense."""
        start = ids[: shared_length(self.start, ids)]
        for span in self.spans(first, len(ids)):
            read = [*start, *ids[max(0, span.stop - self.size) + len(start) : span.stop]]
            yield await side.score(read, len(read) - len(span), alternatives)

    async def score_all(self, side: Side, ids: Sequence[int], first: int, alternatives: int) -> list[Scored]:
        return [token async for part in self.score(side, ids, first, alternatives) for token in part]
