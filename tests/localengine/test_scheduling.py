"""What is computed, in which order, and what is left afterwards."""

import asyncio
import gc
import random
import tracemalloc
from contextlib import aclosing

import pytest
import torch

from logparity_contract.errors import ApiError
from logparity_engine.sampling import Sampling
from logparity_engine.tasks import Origin
from tests.localengine.support import SIZE, engine_for, error_after, generated, record_passes, tiny, together, tokens

pytestmark = pytest.mark.model


@pytest.fixture(scope="module")
def model():
    return tiny()


def ids_of(entries):
    return [entry.id for entry in entries]


def test_an_option_trie_is_one_pass_without_its_leaves(model):
    engine, context = engine_for(model), tokens(30, 0)
    passes = record_passes(engine)
    together(engine.score_branches(context, [[5, 6, 7], [9], [5, 6, 8, 4], [5], [3, 4]], 0))
    assert passes == [[*context, 3, 5, 6, 8]]


def test_requests_in_one_batch_compute_their_prefix_once(model):
    engine, context = engine_for(model), tokens(30, 0)
    passes = record_passes(engine)
    together(*(engine.score([*context, ending, 4], 1, 1) for ending in (5, 6, 7)))
    assert passes == [[*context, 5, 6, 7]]


def test_a_cached_prefix_is_scored_without_a_pass_and_only_under_its_salt(model):
    engine, prompt = engine_for(model), tokens(30, 0)
    passes = record_passes(engine)
    together(generated(engine, prompt, 1))
    for alternatives in (1, 5, 2):
        (entries,) = together(engine.score(prompt, 1, alternatives))
        assert error_after(model, prompt[:1], entries, alternatives) <= 1e-4
        entries[0].top.ids.clear()  # what a caller does to its entries must not reach the cache
    assert passes == [prompt]
    together(engine.score(prompt, 1, 1, Origin(salt="another tenant")))
    assert passes == [prompt, prompt[:-1]]


def test_the_longest_unused_prefix_is_evicted_from_its_end(model):
    engine = engine_for(model, cache_tokens=50)
    old, used, new = ([first, *tokens(19, first)] for first in (3, 4, 5))
    for prompt in (used, old, used, new):
        together(generated(engine, prompt, 1))
    passes = record_passes(engine)
    for prompt in (used, old):
        together(generated(engine, prompt, 1))
    assert passes == [old[10:]]


def test_generators_advance_while_a_long_prompt_is_read_in_chunks(model):
    engine = engine_for(model, step_tokens=10)
    passes = record_passes(engine)
    together(generated(engine, [3], 6), generated(engine, [4], 6), engine.score([5] * 36, 1, 0))
    assert [len(ids) for ids in passes] == [12, 12, 12, 7, 2, 2]


def test_a_short_prompt_waits_one_step_for_another_owners_long_ones(model):
    engine = engine_for(model, step_tokens=10)
    passes = record_passes(engine)
    together(*(engine.score([first] * 40, 1, 0, Origin("bulk")) for first in (3, 4, 5)), engine.score([9] * 4, 1, 0))
    assert passes[1][:3] == [9, 9, 9]


def test_one_owners_queue_does_not_keep_out_another(model):
    engine = engine_for(model, max_running=2)
    passes = record_passes(engine)
    together(*(generated(engine, [first], 1, options={"origin": Origin(first // 9)}) for first in (3, 4, 5, 6, 9)))
    assert sorted(passes[0]) == [3, 9]


def test_small_requests_do_not_overtake_one_that_waits_for_room(model):
    engine = engine_for(model, cache_tokens=60)
    passes = record_passes(engine)
    together(generated(engine, [3] * 10, 5), engine.score([4] * 58, 1, 0), engine.score([5, 5], 1, 0))
    assert passes[0] == [3] * 10
    assert [len(ids) for ids in passes] == [10, 1, 1, 1, 1, 58]


def test_a_full_cache_turns_out_the_youngest_and_changes_no_seed(model):
    prompts = [[first, *tokens(4, first)] for first in (3, 4, 5)]

    def run(engine, some):
        options = {"alternatives": 2, "prompt_alternatives": 0}
        return together(
            *(generated(engine, prompt, 45, seed=7, presence_penalty=1, options=options) for prompt in some)
        )

    tight = engine_for(model, cache_tokens=64)
    passes = record_passes(tight)
    for prompt, entries in zip(prompts, run(tight, prompts), strict=True):
        assert ids_of(entries) == ids_of(run(engine_for(model), [prompt])[0])
        assert error_after(model, prompt, entries, 2) <= 1e-4
    assert sum(map(len, passes)) > 3 * 49, "nothing was computed twice, so nobody was turned out"


def test_seeds_differ_and_no_seed_differs_from_itself(model):
    engine = engine_for(model)
    replies = together(*(generated(engine, [3], 20, seed=seed) for seed in (1, 1, -1, None, None)))
    assert len({tuple(ids_of(entries)) for entries in replies}) == 4


def test_generation_ends_at_an_end_token_but_not_before_min_tokens(model):
    async def chunks():
        sampling = Sampling(max_tokens=9, min_tokens=3, end_tokens={2}, bias={2: 100})
        return [(p.entries[0].id == 2, p.finish, p.end_token) async for p in engine_for(model).generate([3], sampling)]

    assert together(chunks()) == [[(False, None, False)] * 3 + [(True, "stop", True)]]


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda engine: engine.score([3] * 41, 1, 0), "needs 41 tokens, and the context holds 40"),
        (lambda engine: generated(engine, [3] * 30, 11), "needs 41 tokens"),
        (lambda engine: engine.score_branches([3], [[4] * 20, [5] * 20], 0), "need 41 tokens of cache.*--cache-tokens"),
        (lambda engine: engine.score([3, SIZE], 1, 0), "outside the vocabulary"),
        (lambda engine: generated(engine, [3], 1, bias={-1: 1}), "logit_bias: has an id outside"),
        (lambda engine: engine.score([3, 4], 0, 0), "has no tokens"),
        (lambda engine: engine.score([3, 4], 1, 129), "from 0 to 128"),
        (lambda engine: generated(engine, [3], 0), "at least 1"),
        (lambda engine: generated(engine, [3], 2, min_tokens=1, end_tokens=range(SIZE)), "min_tokens: forbids every"),
    ],
)
def test_what_cannot_run_is_refused_alone(model, ask, message):
    engine = engine_for(model, cache_tokens=40)
    refusal, fits = together(ask(engine), engine.score_branches([3], [[4] * 39] * 2, 0), return_exceptions=True)
    with pytest.raises(ApiError, match=message) as raised:
        raise refusal
    assert raised.value.status == 400
    assert ids_of(fits[1]) == [4] * 39


def test_a_model_that_overflows_fails_only_the_requests_that_meet_it():
    model = tiny()
    engine = engine_for(model)
    for store in (part for pair in engine.runner.network.stores for part in pair):
        with torch.inference_mode():
            store.fill_(torch.nan)  # as unwritten memory may be
    engine.runner.network.decoder.embeddings[8] = torch.inf
    healthy = generated(engine, [3] * 5, 4, options={"alternatives": 2}, bias={8: -100})  # or it may draw that token
    asks = engine.score([8, 4, 4], 1, 2), generated(engine, [8], 3), healthy
    *failures, entries = together(*asks, generated(engine, [5], 4), return_exceptions=True)[:3]
    assert all("not finite" in str(failure) for failure in failures)
    assert error_after(model, [3] * 5, entries, 2) <= 1e-4


def test_after_a_failed_step_the_engine_goes_on_and_trusts_nothing_from_it(model, monkeypatch, caplog):
    engine, ids = engine_for(model), tokens(20, 0)
    with monkeypatch.context() as patch:
        patch.setattr(engine.runner.network, "compute", lambda *_: 1 / 0)
        with pytest.raises(ApiError, match="ZeroDivisionError"):
            together(engine.score(ids, 1, 0))
        together(engine.settle())
    assert "A step of the engine failed" in caplog.text
    assert error_after(model, ids[:1], together(engine.score(ids, 1, 0))[0], 0) <= 1e-4


def test_a_reader_that_leaves_stops_the_work(model):
    engine = engine_for(model)
    passes = record_passes(engine)

    async def leave():
        async with aclosing(engine.generate([3], Sampling(max_tokens=500))) as chunks:
            await anext(chunks)
        done = len(passes)
        await engine.settle()
        return len(passes) - done

    assert together(leave())[0] <= 1


def test_random_cancellations_leave_nothing_held_and_memory_flat(model):
    engine = engine_for(model, cache_tokens=200, step_tokens=64)

    async def request(seed):
        rng = random.Random(seed)
        context = tokens(rng.randint(1, 30), seed % 3) + tokens(rng.randint(0, 9), seed)
        branches = [tokens(rng.randint(1, 4), seed + number) for number in range(rng.randint(1, 5))]
        if seed % 2:
            return context, (await engine.score_branches(context, branches, 2))[-1]
        options = {"alternatives": 2, "prompt_alternatives": rng.choice([None, 3])}
        return context, await generated(engine, context, rng.randint(1, 12), seed=seed, options=options)

    async def storm(first):
        rng = random.Random(first)
        tasks = [asyncio.create_task(request(seed)) for seed in range(first, first + 200)]
        for _ in range(200):
            if not (pending := [task for task in tasks if not task.done()]):
                break
            await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            for task in (*rng.sample(pending, 1), *rng.sample(pending[:6], 1)):  # mostly waiting, mostly running
                task.cancel()
        await engine.settle()
        finished = [task.result() for task in tasks if not task.cancelled()]
        assert 0 < len(finished) < 200
        return finished

    def memory_after(first):
        together(storm(first))
        assert engine.runner.prefixes.held == 0
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    assert all(error_after(model, context, entries, 2) <= 1e-4 for context, entries in together(storm(0))[0])
    tracemalloc.start()
    try:
        before, after = memory_after(200), memory_after(400)
    finally:
        tracemalloc.stop()
    assert after - before < 100_000  # what the full cache's 200 nodes can differ by; one leaked task is 5 KB
