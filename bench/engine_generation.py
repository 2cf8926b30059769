"""The engine against batched `transformers.generate`, in one process. `engine_requests` and `engine_gpu` run it."""

import asyncio
import copy
from typing import Any

import torch

from bench.engine_timing import NEW_TOKENS, PROMPT_TOKENS, SEQUENCES, fresh, race, report
from logparity_engine.engine import Engine
from logparity_engine.loading import Limits, prepare
from logparity_engine.sampling import Sampling


def compare_generations(
    model: Any, device: torch.device, *, rounds: int, sequences: int = SEQUENCES, new_tokens: int = NEW_TOKENS
) -> None:
    """The model must be on the CPU, and ends up on the device."""
    limits = Limits(cache_tokens=4 * sequences * (PROMPT_TOKENS + new_tokens))
    engine = Engine(prepare(copy.deepcopy(model), limits, device))
    assert engine.runner.variance is None, engine.runner.variance
    model.to(device)

    def prompt() -> list[int]:
        return [token % model.config.vocab_size for token in fresh(PROMPT_TOKENS)]

    def generate_in_a_batch() -> None:
        ids = torch.tensor([prompt() for _ in range(sequences)], device=device)
        lengths = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
        model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths).cpu()

    async def generate_one() -> None:
        sampling = Sampling(max_tokens=new_tokens, temperature=0)
        chunks = [chunk async for chunk in engine.generate(prompt(), sampling, alternatives=20)]
        assert [len(chunk.entries[0].top) for chunk in chunks] == [20] * new_tokens

    async def generate_all() -> None:
        await asyncio.gather(*(generate_one() for _ in range(sequences)))

    runners = {
        "transformers.generate, without logprobs": generate_in_a_batch,
        "engine, top 20": lambda: asyncio.run(generate_all()),
    }
    race(runners, 1)
    report(f"{sequences} concurrent generations of {new_tokens} tokens, {model.dtype}", race(runners, rounds))
