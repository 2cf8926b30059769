"""Recorded passes. Without a GPU the recording is the pass itself, which then has only the fixed buffer to go by."""

from collections import Counter

import pytest
import torch

from logparity_engine import graphs
from logparity_engine.fused import WINDOWS, FusedDecoder
from logparity_engine.loading import Limits, successor
from logparity_engine.sampling import Sampling
from tests.localengine.support import BATCHED, engine_for, error_after, generated, tiny, together, tokens
from tests.support.interpreter import ON_GPU
from tests.support.launches import llama_3_8b, step_after_prompts

pytestmark = pytest.mark.model


@pytest.fixture
def replays(monkeypatch):
    """Counts them."""
    counts, real = Counter(), graphs.recorder_for

    def recorder_for(device):
        record = real(device) if ON_GPU else lambda work: work

        def counting(work):
            replay = record(work)
            return lambda: (counts.update(["replays"]), replay())

        return counting

    monkeypatch.setattr(graphs, "recorder_for", recorder_for)
    if not ON_GPU:
        monkeypatch.setattr(graphs, "SIZES", (1, 4, 8))
    return counts


def crowd(engine, length=70):
    prompts = [[*tokens(length, 0), *tokens(count, count)] for count in range(1, 6)]
    asks = (generated(engine, p, 2 + len(p) % 4, seed=0, options={"alternatives": 3}) for p in prompts)
    return prompts, together(*asks)


@pytest.mark.parametrize("kind", WINDOWS)
def test_a_replayed_pass_has_the_bits_of_a_usual_one(replays, kind):
    model = tiny(kind, **BATCHED.get(kind, {}))
    recorded, usual = engine_for(model), engine_for(model)
    assert isinstance(recorded.runner.network.decoder, FusedDecoder)
    assert sorted(recorded.runner.network.recordings) == list(graphs.SIZES)
    usual.runner.network.recordings = {}
    replays.clear()
    prompts, replies = crowd(recorded)
    assert replays["replays"] >= 3
    assert replies == crowd(usual)[1]
    assert max(error_after(model, *pair, 3) for pair in zip(prompts, replies, strict=True)) <= 1e-4


def test_the_gpus_kernels_skip_the_tiles_that_fill_a_pass(replays, arithmetic, monkeypatch):
    monkeypatch.setattr(graphs, "SIZES", (4,))
    engine = engine_for(tiny(num_hidden_layers=1))
    assert list(engine.runner.network.recordings) == [4]


def test_a_pass_that_outgrows_the_buffer_is_not_replayed(replays, monkeypatch):
    model = tiny()
    expected = crowd(engine_for(model), 400)
    monkeypatch.setattr("logparity_engine.packed._INPUT_BYTES", 1024)
    engine = engine_for(model)
    replays.clear()
    assert (crowd(engine, 400), replays["replays"]) == (expected, 0)


def test_new_weights_are_recorded_anew(replays):
    new, engine = tiny(initializer_range=0.3), engine_for(tiny())
    together(engine.update(lambda old: successor(old, tiny(initializer_range=0.3), Limits(cache_tokens=2000)), "2"))
    replays.clear()
    prompts, replies = crowd(engine)
    assert replays["replays"] >= 3
    assert error_after(new, prompts[0], replies[0], 3) <= 1e-4


@pytest.mark.parametrize("meaning", ["raw", "temperature", "sampling"])
def test_without_graphs_a_step_of_an_8b_model_makes_300_launches_at_most_and_one_upload(meaning):
    pytest.importorskip("triton")
    sampling = Sampling(max_tokens=9, temperature=0.7, top_p=0.9, presence_penalty=1, bias={5: 1})
    counts = step_after_prompts(llama_3_8b(1000), [tokens(70, seed) for seed in range(3)], sampling, meaning)
    assert (9 * 32 < counts["launches"] <= 300, counts["uploads"]) == (True, 1), counts


def does_nothing(_work):
    return lambda: None


def fails(_work):
    raise torch.AcceleratorError("operation not permitted when stream is capturing")


@pytest.mark.parametrize(("record", "reason"), [(does_nothing, "other bits"), (fails, "not permitted")])
def test_a_recording_that_is_wrong_or_fails_is_not_used(monkeypatch, caplog, record, reason):
    monkeypatch.setattr(graphs, "recorder_for", lambda _device: record)
    model = tiny()
    engine = engine_for(model)
    assert (engine.runner.network.recordings, reason in caplog.text) == ({}, True)
    prompts, replies = crowd(engine)
    assert error_after(model, prompts[0], replies[0], 3) <= 1e-4
