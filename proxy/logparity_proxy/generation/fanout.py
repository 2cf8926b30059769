"""Runs several choices at once. The first failure, or a reader that leaves, ends them all."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from logparity_contract.backend import Chunks
from logparity_contract.entries import Chunk, merge
from logparity_contract.offload import take_turn
from logparity_proxy.planning.memory import CHOICES_AT_ONCE


async def collect(choices: Sequence[Chunks]) -> list[Chunk]:
    """Each choice as one chunk."""
    parts: list[list[Chunk]] = [[] for _ in choices]
    async with aclosing(interleave(choices)) as arrivals:
        async for index, chunk in arrivals:
            parts[index].append(chunk)
    return list(map(merge, parts))


async def interleave(choices: Sequence[Chunks]) -> AsyncGenerator[tuple[int, Chunk], None]:
    """Each chunk with its choice's index, as it arrives."""
    if len(choices) == 1:
        async with aclosing(choices[0]) as chunks:
            async for chunk in chunks:
                yield 0, chunk
        return

    arrivals: asyncio.Queue[tuple[int, Chunk] | Exception] = asyncio.Queue(CHOICES_AT_ONCE)
    unstarted = iter(enumerate(choices))

    async def work() -> None:
        try:
            for index, choice in unstarted:
                await take_turn()  # each begins by writing its own copy of the request
                async with aclosing(choice):
                    async for chunk in choice:
                        await arrivals.put((index, chunk))
        except Exception as error:
            await arrivals.put(error)

    workers = [asyncio.create_task(work()) for _ in range(min(CHOICES_AT_ONCE, len(choices)))]
    try:
        unfinished = len(choices)
        while unfinished:
            arrival = await arrivals.get()
            if isinstance(arrival, Exception):
                raise arrival
            unfinished -= arrival[1].finish is not None
            yield arrival
    finally:
        for worker in workers:
            worker.cancel()
        await asyncio.gather(*workers, return_exceptions=True)
