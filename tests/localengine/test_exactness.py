"""Values against plain float32 transformers: alone, in mixed batches, and from a cold or a warm cache."""

import copy
from functools import cache, partial

import pytest
import torch

from logparity_engine import loading
from logparity_engine.batching import Batcher
from logparity_engine.plain import PlainRunner
from logparity_engine.sampling import Sampling
from logparity_engine.tasks import Origin
from tests.localengine.support import (
    BATCHED,
    engine_for,
    error_after,
    error_of,
    generated,
    tiny,
    together,
    tokens,
    true_logprobs,
)

pytestmark = pytest.mark.model

TEXT = (
    "The lighthouse keeper counted 127 steps on the way up, and never the same number on the way down. In winter, "
    "when the supply boat could not land, he read the almanac aloud to the gulls: tides, eclipses, the price of oats."
)
PLAIN = {
    "mamba": {},  # no attention
    "bloom": {},  # positions as a bias on attention
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "gpt_oss": {"num_local_experts": 2, "num_experts_per_tok": 1},  # attention sinks
}


def largest_error(model, engine, ids):
    """Each way to ask is used alone on a cold cache, then all at once on a cold one and on a warm one."""
    third = len(ids) // 3
    truth = cache(lambda *sequence: true_logprobs(model, sequence))

    def error(context, entries, alternatives):
        rows = truth(*context, *(entry.id for entry in entries))[len(context) - 1 : -1]
        return error_of(entries, rows, alternatives)

    async def score(origin):
        return error(ids[:1], await engine.score(ids, 1, 20, origin), 20)

    async def branch(origin):
        branches = [ids[third : third + 9], [ids[third], *ids[:7]], ids[1:2]]
        scores = await engine.score_branches(ids[:third], branches, 2, origin)
        assert [[entry.id for entry in entries] for entries in scores] == branches
        return max(error(ids[:third], entries, 2) for entries in scores)

    async def generate(origin):
        options = {"alternatives": 20, "origin": origin}
        return error(ids[: 2 * third], await generated(engine, ids[: 2 * third], 4, seed=1, options=options), 20)

    async def echo(origin):
        sampling = Sampling(max_tokens=3, temperature=0.5, top_k=3, seed=2)
        chunks = [p async for p in engine.generate(ids[third:], sampling, prompt_alternatives=0, origin=origin)]
        entries = [*chunks[0].prompt_entries[1:], *(chunk.entries[0] for chunk in chunks)]
        return error(ids[third : third + 1], entries, 0)

    ways = [score, branch, generate, echo]
    errors = [together(way(Origin(salt=way.__name__)))[0] for way in ways]
    for salt in ("mixed", "mixed", "generate"):  # the last has cached tokens that were never scored
        errors += together(*(way(Origin(salt=salt)) for way in ways))
    return torch.tensor(errors).max().item()


@pytest.mark.parametrize("kind", BATCHED)
@pytest.mark.parametrize("step_tokens", [13, 1024])
def test_tiny_models(kind, step_tokens):
    model = tiny(kind, **BATCHED[kind])
    engine = engine_for(model, step_tokens=step_tokens)
    assert isinstance(engine.runner, Batcher)
    assert (engine.runner.variance is None) == (kind != "qwen2_moe")
    assert largest_error(model, engine, tokens(120, 0)) <= 1e-4


@pytest.mark.parametrize("kind", PLAIN)
def test_other_architectures_take_the_plain_path(kind, caplog, monkeypatch):
    monkeypatch.setattr("logparity_engine.plain.CHUNK", 16)
    model = tiny(kind, **PLAIN[kind])
    engine = engine_for(model)
    assert isinstance(engine.runner, PlainRunner)
    assert "without batching" in caplog.text
    assert "may depend on the batch" in caplog.text
    assert largest_error(model, engine, tokens(40, 0)) <= 1e-4


@torch.no_grad()
def own_noise(model, ids):
    """How far transformers' cached values are from its uncached ones, on the values that we compare."""
    truth, rows, kept = true_logprobs(model, ids), [], {}
    for token in ids:
        output = model(torch.tensor([[token]]), use_cache=True, **kept)
        kept = {name: output[name] for name in output if name != "logits"}
        rows.append(output.logits[0].log_softmax(-1))
    return (torch.cat(rows) - truth).gather(1, truth.topk(20).indices).abs().max().item()


@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "EleutherAI/pythia-70m"]
)
def test_pretrained_models(name):
    model, tokenizer = loading.load(name, None)
    engine, ids = engine_for(model, step_tokens=40), tokenizer.encode(TEXT)
    assert isinstance(engine.runner, Batcher)
    error, noise = largest_error(model, engine, ids), own_noise(model, ids)
    print(f"{name}: error {error:.1e}, transformers' own {noise:.1e}")
    assert error <= max(1e-4, 2 * noise)
    assert engine.runner.variance is None
    assert_errs_at_most_twice_as_much_as_float32(model, engine, ids)


@torch.no_grad()
def assert_errs_at_most_twice_as_much_as_float32(model, engine, ids):
    """Both are held against float64, on the values that the engine gives."""
    wide = copy.deepcopy(model).double()
    for norm in wide.modules():  # these would round to float32 on the way
        if type(norm).__name__.endswith("RMSNorm"):
            norm.forward = partial(rms_norm, norm)
    truth = wide(torch.tensor([ids]), use_cache=False).logits[0, :-1].log_softmax(-1)
    (entries,) = together(engine.score(ids, 1, 20))
    listed = torch.tensor([[entry.id, *entry.top.ids] for entry in entries])
    ours = torch.tensor([[entry.logprob, *entry.top.logprobs] for entry in entries])
    theirs = true_logprobs(model, ids)[:-1].gather(1, listed)
    error, own = ((values - truth.gather(1, listed)).abs().max().item() for values in (ours, theirs))
    print(f"{model.name_or_path or model.config.model_type} against float64: {error:.1e}, in float32 {own:.1e}")
    assert error <= 2 * own


def rms_norm(norm, rows):
    weight = norm.weight + type(norm).__name__.startswith("Gemma")
    return torch.rms_norm(rows, weight.shape, weight, getattr(norm, "variance_epsilon", None) or norm.eps)


@pytest.mark.parametrize("kind", ["qwen3", "gemma2", "mistral"])
@pytest.mark.usefixtures("arithmetic")
def test_tiny_models_against_float64(kind):
    model = tiny(kind, **BATCHED[kind])
    assert_errs_at_most_twice_as_much_as_float32(model, engine_for(model), tokens(120, 0))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_errs_about_as_much_as_transformers_does(dtype):
    model, ids = tiny(), tokens(60, 0)
    half = copy.deepcopy(model).to(dtype)
    engine = engine_for(half)
    assert isinstance(engine.runner, Batcher)
    (entries,) = together(engine.score(ids, 1, 5))
    assert (
        error_after(model, ids[:1], entries, 5)
        <= 2 * (true_logprobs(half, ids) - true_logprobs(model, ids)).abs().max()
    )


def test_a_wide_fork_of_options():
    model, context = tiny("mistral", sliding_window=6), tokens(10, 0)
    branches = [[token, *tokens(token % 3, token)] for token in range(50)] + [[7, token] for token in range(40)] + [[]]
    (scores,) = together(engine_for(model).score_branches(context, branches, 3))
    assert [[entry.id for entry in entries] for entries in scores] == branches
    assert all(error_after(model, context, entries, 3) <= 1e-4 for entries in scores)


@pytest.mark.parametrize("meaning", ["temperature", "sampling"])
def test_other_meanings(meaning):
    model, prompt = tiny(), tokens(9, 0)
    rules = {"temperature": 0.6, "top_k": 4, "bias": {5: 8.0}, "repetition_penalty": 1.5, "frequency_penalty": 0.7}
    options = {"alternatives": 6, "meaning": meaning}
    engine = engine_for(model)
    entries, raw = together(
        generated(engine, prompt, 30, seed=0, options=options, **rules),
        generated(engine, prompt, 30, seed=0, options={"alternatives": 2}, **rules),
    )
    ids = [entry.id for entry in entries]
    assert ids == [entry.id for entry in raw]
    assert len(set(ids)) < len(ids), "no token came twice, so the counts went untested"
    assert error_after(model, prompt, raw, 2) <= 1e-4

    with torch.no_grad():
        rows = model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1]
    for position, row in enumerate(rows if meaning == "sampling" else ()):
        row[5] += 8
        for token in {*prompt, *ids[:position]}:
            row[token] = row[token] * (1 / 1.5 if row[token] > 0 else 1.5) - 0.7 * ids[:position].count(token)
        row[row < row.topk(4).values[-1]] = -torch.inf
    assert error_of(entries, (rows / 0.6).log_softmax(-1), 4 if meaning == "sampling" else 6) <= 1e-4
