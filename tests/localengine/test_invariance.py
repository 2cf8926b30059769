"""A token gets the same floats however it is computed.

Seeded crowds of requests meet on engines with odd limits. Each reply must equal what its tokens score when they are
alone, in one pass, on a cold cache and one thread.
"""

import asyncio
import random
from contextlib import contextmanager

import pytest
import torch

from logparity_engine import loading
from logparity_engine.batching import Batcher
from logparity_engine.engine import Engine
from logparity_engine.path_choice import Fit
from logparity_engine.sampling import Sampling
from logparity_kernels.tiles import BLOCK
from tests.localengine.support import BATCHED, engine_for, generated, record_passes, tiny, together, tokens

pytestmark = pytest.mark.model
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
TOP = 5
# Windows that are shorter than a block of keys, and longer.
MODELS = {"qwen3": {}, "gemma2": BATCHED["gemma2"], "mistral": {"sliding_window": BLOCK + 6}}


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def fresh_engine(network, cache_tokens=1000, step_tokens=1024, max_running=64):
    fit = Fit(network.resized(cache_tokens), None)
    return Engine(Batcher(fit, context_length=512, step_tokens=step_tokens, max_running=max_running))


async def ask(engine, way, prompt, rng):
    """Pairs of a context, and the entries of tokens that follow it."""
    if way == "score":
        first = rng.randrange(1, len(prompt))
        return [(prompt[:first], await engine.score(prompt, first, rng.choice([TOP, 20])))]
    if way == "options":
        stem = tokens(2, rng.random())
        branches = [stem + tokens(2, rng.random()), [stem[0], *tokens(3, rng.random())]]
        return [(prompt, entries) for entries in await engine.score_branches(prompt, branches, TOP)]
    rules = rng.choice([{}, {"temperature": 0}, {"temperature": 1.5, "top_k": 50}])
    options = {"alternatives": TOP, "prompt_alternatives": TOP if way == "echo" else None}
    options["meaning"] = "raw" if rules else rng.choice(["temperature", "sampling"])  # all one, without any rule
    sampling = Sampling(max_tokens=rng.randint(3, 6), seed=rng.getrandbits(32), **rules)
    chunks = [chunk async for chunk in engine.generate(prompt, sampling, **options)]
    entries = [chunk.entries[0] for chunk in chunks]
    return [(prompt[:1], chunks[0].prompt_entries[1:] + entries) if way == "echo" else (prompt, entries)]


async def crowd(engine, rng, longest):
    """Two waves, so that the second finds some of its tokens cached and some evicted."""
    stems, replies = [tokens(longest, rng.random()) for _ in range(2)], []
    for _ in range(2):
        asks = []
        for number, way in enumerate(rng.sample(["score", "options", "generate", "echo"], 4)):
            length = rng.choice([3, BLOCK - 2, longest]) if number < 2 else rng.randint(BLOCK, longest)
            prompt = stems[number == 0][:length] + tokens(rng.randint(0, 3), rng.random())
            asks.append(ask(engine, way, prompt, random.Random(rng.random())))
        replies += [reply for some in await asyncio.gather(*asks) for reply in some]
    return replies


def bits(entries):
    return [(entry.id, entry.logprob, entry.rank, entry.top[:TOP]) for entry in entries]


def check_crowds(engine, seeds, longest):
    assert engine.runner.variance is None
    network, evicted = engine.runner.network, False
    for seed in seeds:
        rng = random.Random(seed)
        cache_tokens = longest + 20 if seed % 4 < 2 else 1000
        busy = fresh_engine(network, cache_tokens, rng.choice([17, 40, 1024]), rng.choice([3, 64]))
        passes = record_passes(busy)
        with threads(2 - seed % 2):
            (replies,) = together(crowd(busy, rng, longest))
        evicted |= sum(map(len, passes)) > cache_tokens
        with threads(1):
            for context, entries in replies:
                ids = [*context, *(entry.id for entry in entries)]
                assert bits(entries) == bits(together(fresh_engine(network).score(ids, len(context), TOP))[0]), seed
    assert evicted


@DTYPES
@pytest.mark.parametrize("kind", MODELS)
def test_tiny_models(arithmetic, monkeypatch, kind, dtype):
    monkeypatch.setattr("logparity_kernels.cpu.threads._WORTH_SHARING", 0)
    # In float32 one has weights of 16 bits, as most checkpoints do.
    model = tiny(kind, **MODELS[kind]).to(torch.bfloat16 if kind == "qwen3" else dtype).to(dtype)
    check_crowds(engine_for(model), range(1 if arithmetic else 12), BLOCK + 14 if arithmetic else 3 * BLOCK)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_pretrained_model(dtype):
    model, _ = loading.load("HuggingFaceTB/SmolLM2-135M-Instruct", None, dtype)
    check_crowds(engine_for(model), range(2), BLOCK + 14)


@DTYPES
@pytest.mark.parametrize("meaning", ["temperature", "sampling"])
def test_other_meanings_and_a_generation_that_is_turned_out(meaning, dtype):
    network = engine_for(tiny().to(dtype)).runner.network
    prompts = [[first, *tokens(4, first)] for first in (3, 4, 5)]

    def run(engine, some):
        rules = {"seed": 7, "temperature": 0.7, "top_p": 0.9, "options": {"alternatives": TOP, "meaning": meaning}}
        return [bits(entries) for entries in together(*(generated(engine, prompt, 45, **rules) for prompt in some))]

    tight = fresh_engine(network, cache_tokens=64)
    passes = record_passes(tight)
    with threads(2):
        crowded = run(tight, prompts)
    assert sum(map(len, passes)) > 3 * 49, "nothing was computed twice, so nobody was turned out"
    assert crowded == [run(fresh_engine(network), [prompt])[0] for prompt in prompts]


def with_a_mean(model):
    model.model.norm.register_forward_hook(lambda _norm, _inputs, rows: rows - rows.mean(-1, keepdim=True))


def with_noise(model):
    """Small enough to pass for rounding, and made of nothing but exact operations."""
    model.model.norm.register_forward_hook(lambda _norm, _inputs, rows: rows * (1 + 1e-7 * rows.shape[1]))


@pytest.mark.parametrize(("alter", "reason"), [(with_a_mean, "it leaves mean to torch"), (with_noise, "other bits")])
def test_a_model_that_cannot_have_it_is_batched_and_says_so(alter, reason, caplog):
    model = tiny("granite")
    alter(model)
    runner = engine_for(model).runner
    assert isinstance(runner, Batcher)
    assert reason in runner.variance
    assert f"may depend on the batch and the cache: {runner.variance}" in caplog.text
