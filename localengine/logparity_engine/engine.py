"""Runs requests on one worker thread, a forward pass at a time.

Each request awaits its own passes, so requests take turns and one that is cancelled stops after the pass in progress.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, TypeVar

import torch

from logparity_contract.entries import Entry, Piece
from logparity_engine.network import CHUNK, Context, Network
from logparity_engine.sampling import Sampler, Sampling
from logparity_engine.values import read_entries

# Each running sequence holds a KV cache; the rest wait.
MAX_RUNNING = 16

Meaning = Literal["raw", "temperature", "sampling"]
T = TypeVar("T")


class Engine:
    def __init__(self, network: Network) -> None:
        self.network = network
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="engine")
        self._slots = asyncio.Semaphore(MAX_RUNNING)

    async def score(self, tokens: Sequence[int], first: int, alternatives: int) -> list[Entry]:
        """Raw entries for `tokens[first:]`."""
        async with self._slots:
            entries, _ = await self._read(Context(), tokens, first, alternatives)
            return entries

    async def generate(
        self,
        prompt: Sequence[int],
        sampling: Sampling,
        *,
        alternatives: int = 0,
        prompt_alternatives: int | None = None,
        meaning: Meaning = "raw",
    ) -> AsyncGenerator[Piece, None]:
        """One piece for each token. The first also has the prompt's entries, if they were asked for."""
        context, sampler = Context(), Sampler(sampling, prompt)

        def sample(logits: torch.Tensor) -> Entry:
            pick = sampler.pick(logits)
            source = {"raw": logits, "temperature": pick.tempered, "sampling": pick.drawn_from}[meaning]
            return read_entries(source[None], [pick.token], alternatives)[0]

        def decode(token: int) -> Entry:
            return sample(self.network.extend(context, [token], rows=1)[0])

        async with self._slots:
            first = len(prompt) if prompt_alternatives is None else 1
            scored, logits = await self._read(context, prompt, first, prompt_alternatives or 0)
            piece = Piece([await self._run(sample, logits)])
            if prompt_alternatives is not None:
                piece.prompt_entries = [Entry(prompt[0]), *scored]
            for _ in range(sampling.max_tokens - 1):
                token = piece.entries[0].id
                if token in sampling.end_tokens:
                    break
                yield piece
                piece = Piece([await self._run(decode, token)])
        piece.end_token = piece.entries[0].id in sampling.end_tokens
        piece.finish = "stop" if piece.end_token else "length"
        yield piece

    async def _read(
        self, context: Context, tokens: Sequence[int], first: int, alternatives: int
    ) -> tuple[list[Entry], torch.Tensor]:
        """Entries for `tokens[first:]`, and the logits after the last token."""
        step = CHUNK if self.network.caches else len(tokens)

        def read_chunk(start: int) -> tuple[list[Entry], torch.Tensor]:
            end = min(start + step, len(tokens))
            targets = tokens[max(first, start + 1) : end + 1]
            rows = max(1, end + 1 - max(first, start + 1))
            logits = self.network.extend(context, tokens[start:end], rows=rows)
            entries = read_entries(logits[: len(targets)], targets, alternatives) if targets else []
            return entries, logits[-1].clone()

        entries = []
        for start in range(0, len(tokens), step):
            scored, logits = await self._run(read_chunk, start)
            entries += scored
        return entries, logits

    async def _run(self, work: Callable[..., T], *arguments: object) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._worker, torch.inference_mode()(work), *arguments)
