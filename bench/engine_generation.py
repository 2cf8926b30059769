"""The engine against batched transformers, in one process. `engine_requests` and `engine_gpu` run it."""

import asyncio
import copy
from typing import Any

import torch

from bench.engine_timing import NEW_TOKENS, PROMPT_TOKENS, SEQUENCES, fresh, race, report
from logparity_engine.engine import Engine
from logparity_engine.loading import Limits, prepare
from logparity_engine.sampling import Sampling


def engine_beside(model: Any, cache_tokens: int) -> Engine:
    """On the model's device. The engine loads from the host, so its copy is made there."""
    on_host = {id(weight): torch.nn.Parameter(weight.data.to("cpu", copy=True)) for weight in model.parameters()}
    engine = Engine(prepare(copy.deepcopy(model, on_host).cpu(), Limits(cache_tokens=cache_tokens), model.device))
    assert engine.runner.variance is None, engine.runner.variance
    return engine


def _prompts(model: Any, count: int, length: int) -> list[list[int]]:
    return [[token % model.config.vocab_size for token in fresh(length)] for _ in range(count)]


def compare_generations(
    model: Any, engine: Engine, *, rounds: int, sequences: int = SEQUENCES, new_tokens: int = NEW_TOKENS
) -> None:
    def generate_in_a_batch() -> None:
        ids = torch.tensor(_prompts(model, sequences, PROMPT_TOKENS), device=model.device)
        lengths = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
        model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths).cpu()

    async def generate_one(prompt: list[int]) -> None:
        sampling = Sampling(max_tokens=new_tokens, temperature=0)
        chunks = [chunk async for chunk in engine.generate(prompt, sampling, alternatives=20)]
        assert [len(chunk.entries[0].top) for chunk in chunks] == [20] * new_tokens

    async def generate_all() -> None:
        await asyncio.gather(*map(generate_one, _prompts(model, sequences, PROMPT_TOKENS)))

    runners = {
        "transformers.generate, without logprobs": generate_in_a_batch,
        "engine, top 20": lambda: asyncio.run(generate_all()),
    }
    race(runners, 1)
    report(f"{sequences} concurrent generations of {new_tokens} tokens, {model.dtype}", race(runners, rounds))


@torch.inference_mode()
def compare_scoring(model: Any, engine: Engine, *, rounds: int, sequences: int, length: int) -> None:
    def by_transformers(texts: list[list[int]]) -> torch.Tensor:
        ids = torch.tensor(texts, device=model.device)
        logprobs = model(ids, use_cache=False).logits[:, :-1].log_softmax(-1, dtype=torch.float32)
        logprobs.topk(20).values.cpu()
        return logprobs.gather(2, ids[:, 1:, None])[..., 0].cpu()

    async def by_engine(texts: list[list[int]]) -> torch.Tensor:
        scored = await asyncio.gather(*(engine.score(text, 1, 20) for text in texts))
        return torch.tensor([[entry.logprob for entry in entries] for entries in scored])

    same = _prompts(model, sequences, length)
    gap = (by_transformers(same) - asyncio.run(by_engine(same))).abs()
    runners = {
        "transformers, log_softmax and top 20": lambda: by_transformers(_prompts(model, sequences, length)),
        "engine, top 20 and ranks": lambda: asyncio.run(by_engine(_prompts(model, sequences, length))),
    }
    report(f"scoring {sequences} texts of {length} tokens, {model.dtype}", race(runners, rounds))
    print(f"  the two differ by {gap.mean():.1e} on average, and by {gap.max():.1e} at most")
    assert gap.mean() < (1e-3 if model.dtype == torch.float32 else 0.2)
