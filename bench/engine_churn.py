"""Resident memory over rounds of 200 mixed requests with random cancellations: `python -m bench.engine_churn`."""

import asyncio
import random

from bench.engine_timing import CPU, MODEL, fresh
from bench.memory import megabytes
from logparity_engine.engine import Engine
from logparity_engine.loading import Limits, load, prepare
from logparity_engine.sampling import Sampling

ROUNDS, REQUESTS, CLIENTS = 3, 200, 16
rng = random.Random(0)


async def request(engine: Engine, prefix: list[int]) -> None:
    prompt = prefix + fresh(rng.randint(1, 12))
    if rng.random() < 0.4:
        await engine.score_branches(prompt, [fresh(rng.randint(1, 3)) for _ in range(4)], 5)
        return
    sampling = Sampling(max_tokens=rng.randint(1, 8), top_p=0.9)
    async for _ in engine.generate(prompt, sampling, alternatives=20, prompt_alternatives=rng.choice([None, 1])):
        pass


async def churn(engine: Engine) -> int:
    """Returns how many requests were cancelled."""
    prefixes, clients = [fresh(40) for _ in range(3)], asyncio.Semaphore(CLIENTS)

    async def is_cancelled() -> bool:
        async with clients:
            try:
                await asyncio.wait_for(request(engine, rng.choice(prefixes)), rng.choice([None, rng.random()]))
            except TimeoutError:
                return True
            return False

    cancelled = sum(await asyncio.gather(*(is_cancelled() for _ in range(REQUESTS))))
    await engine.settle()
    return cancelled


if __name__ == "__main__":
    # A cache that the first round fills, so that later rounds show everything else.
    engine = Engine(prepare(load(MODEL, None)[0], Limits(cache_tokens=1024), CPU))
    for number in range(1, ROUNDS + 1):
        cancelled, held = asyncio.run(churn(engine)), engine.runner.prefixes.held
        print(f"round {number}: {cancelled} cancelled, {held} slots held, {megabytes('VmRSS'):.0f} MB", flush=True)
