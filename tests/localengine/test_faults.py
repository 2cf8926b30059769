"""Memory that runs out, and a device that fails."""

import dataclasses

import pytest
import torch

from logparity_contract.errors import ApiError
from logparity_engine import batch_limits
from tests.localengine.support import engine_for, generated, record_passes, tiny, together, tokens

pytestmark = pytest.mark.model


def on_a_gpu():
    raise torch.OutOfMemoryError("CUDA out of memory")


def on_a_cpu():
    torch.empty(2**60, dtype=torch.uint8)


def limit(engine, kernel, most, run_out=on_a_gpu):
    """The kernel runs out of memory from `most` rows on. Returns a list that gains each time it does."""
    network, refused = engine.runner.network, []
    own = getattr(network.kernels, kernel)

    def limited(first, *others):
        if (rows := len(others[0] if kernel == "read" else first)) >= most:
            refused.append(rows)
            run_out()
        return own(first, *others)

    network.kernels = dataclasses.replace(network.kernels, **{kernel: limited})
    return refused


def crowd(engine):
    """A bystander, beside many requests that share a long prompt."""
    long, options = tokens(150, 0), {"alternatives": 2}
    asks = [
        generated(engine, prompt, 4, seed=0, options=options) for prompt in ([3, 4], *([*long, n] for n in range(20)))
    ]
    return together(*asks, engine.score(long, 1, 2), engine.score_branches(long, [[5, 6, 7], [5, 8], [9, 9]], 1))


@pytest.mark.parametrize(
    ("kernel", "run_out"),
    [("attend", on_a_gpu), ("attend", on_a_cpu), ("project", on_a_gpu), ("sample", on_a_gpu), ("read", on_a_gpu)],
)
def test_a_step_that_runs_out_of_memory_shrinks_and_changes_no_reply(kernel, run_out, caplog):
    engine = engine_for(tiny())
    refused = limit(engine, kernel, 8, run_out)
    assert crowd(engine) == crowd(engine_for(tiny()))
    assert 0 < len(refused) < 10
    assert "Out of memory" in caplog.text


def test_a_token_that_does_not_fit_alone_fails_only_those_that_need_it():
    engine = engine_for(tiny())
    compute = engine.runner.network.compute

    def short_of_memory(chains, along):
        return on_a_gpu() if max(len(chain.path) for chain in chains) > 30 else compute(chains, along)

    engine.runner.network.compute = short_of_memory
    long = tokens(40, 0)
    asks = engine.score(long, 1, 0), engine.score(long[:20], 1, 0), generated(engine, [3], 5)
    failure, *bystanders = together(*asks, return_exceptions=True)
    assert failure.status == 503
    assert "--cache-tokens" in failure.message
    assert [len(entries) for entries in bystanders] == [19, 5]


def test_steps_grow_back(monkeypatch):
    monkeypatch.setattr(batch_limits, "_PATIENCE", 2)
    engine = engine_for(tiny())
    kernels = engine.runner.network.kernels
    limit(engine, "attend", 8)
    together(engine.score(tokens(20, 0), 1, 0))
    engine.runner.network.kernels, passes = kernels, record_passes(engine)
    together(engine.score(tokens(300, 1), 1, 0))
    assert len(passes[0]) <= 16
    assert max(map(len, passes)) >= 64


def test_on_the_plain_path_only_the_task_that_ran_out_fails():
    engine = engine_for(tiny("bloom"))
    embedding = engine.runner._network._model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _layer, inputs: on_a_gpu() if inputs[0].numel() > 30 else None)
    failure, entries = together(engine.score(tokens(40, 0), 1, 0), generated(engine, [3], 5), return_exceptions=True)
    assert (failure.status, len(entries)) == (503, 5)


def test_a_lost_device_fails_every_request_from_then_on(monkeypatch):
    def illegal_access(*_, **__):
        raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")

    engine = engine_for(tiny(), max_running=1)
    monkeypatch.setattr(engine.runner.network, "compute", illegal_access)
    with pytest.raises(ApiError, match="AcceleratorError"):
        together(generated(engine, [3], 2))
    together(engine.settle())
    assert engine.fault is None, "the device still works"

    monkeypatch.setattr(torch, "ones", illegal_access)
    _, waiting = together(generated(engine, [3], 2), generated(engine, [4], 2), return_exceptions=True)
    monkeypatch.undo()
    (later,) = together(generated(engine, [3], 2), return_exceptions=True)
    assert (waiting.status, later.status) == (503, 503)
    assert later.message == engine.fault
