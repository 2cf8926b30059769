import copy
import importlib
import subprocess
import sys
from functools import partial

import pytest
import torch
from transformers.masking_utils import create_chunked_causal_mask
from transformers.models.starcoder2 import modeling_starcoder2

from logparity_contract.errors import SetupError
from logparity_engine.engine import Engine
from logparity_engine.loading import Limits, find_device, load, prepare
from logparity_engine.plain import PlainRunner
from logparity_engine.replacing import Replacements
from logparity_kernels import selection
from tests.localengine.support import engine_for, error_after, tiny, together, tokens
from tests.support.interpreter import DEVICE

pytestmark = pytest.mark.model


def capped_at_50(model):
    """Nothing in its config says so, and ordinary logits do not show it."""
    model.register_forward_hook(lambda _model, _inputs, output: setattr(output, "logits", output.logits.clamp(max=50)))


def with_scaled_states(model):
    model.lm_head.register_forward_pre_hook(lambda _layer, inputs: (inputs[0] * 1.05,))


def with_token_shift(model):
    """Each token also reads the one before it in the row, whoever's that is."""
    shift = torch.nn.ZeroPad2d((0, 0, 1, -1))
    model.model.layers[0].mlp.register_forward_pre_hook(lambda _layer, inputs: (inputs[0] + shift(inputs[0]),))


@pytest.mark.parametrize(
    ("alter", "reason"),
    [(capped_at_50, "changes its logits"), (with_scaled_states, "logits differ"), (with_token_shift, "logits differ")],
)
def test_a_model_that_differs_from_our_reading_of_it_is_not_batched(alter, reason, caplog):
    model, ids = tiny(), tokens(20, 0)
    alter(model)
    engine = engine_for(model)
    assert isinstance(engine.runner, PlainRunner)
    assert reason in caplog.text
    assert error_after(model, ids[:1], together(engine.score(ids, 1, 3))[0], 3) <= 1e-4


def with_a_knife_edge(model):
    """Its own pass is far off at one position of the first text that it is tried on."""

    def tip(_model, _inputs, output):
        if output.logits.shape[1] > 1:
            output.logits[0, 1] *= -10

    model.register_forward_hook(tip)


@pytest.mark.parametrize(("alter", "is_plain"), [(with_a_knife_edge, False), (with_token_shift, True)])
def test_in_16_bits_one_unsteady_text_is_not_taken_for_another_model(alter, is_plain):
    model = tiny().bfloat16()
    alter(model)
    assert isinstance(engine_for(model).runner, PlainRunner) == is_plain


def test_chunked_attention_is_not_taken_for_a_sliding_window(monkeypatch, caplog):
    """The two agree on sequences as short as those that are compared at load."""
    monkeypatch.setattr(modeling_starcoder2, "create_sliding_window_causal_mask", create_chunked_causal_mask)
    assert isinstance(engine_for(tiny("starcoder2", sliding_window=64, attention_chunk_size=64)).runner, PlainRunner)
    assert "neither causal nor a sliding window" in caplog.text


def test_a_model_that_looks_ahead_is_refused():
    with pytest.raises(SetupError, match="depend on later tokens"):
        engine_for(tiny("bert", is_decoder=False))


def test_the_context_ends_where_longrope_would_change_earlier_tokens():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 1e4}
    model = tiny("phi3", original_max_position_embeddings=64, rope_parameters=rope)
    assert engine_for(model).runner.context_length == 64


def test_a_small_cache_cuts_the_context_and_says_so(caplog):
    assert engine_for(tiny(), cache_tokens=100).runner.context_length == 100
    assert "--cache-tokens" in caplog.text


def test_a_cache_that_cannot_be_allocated_names_its_option():
    with pytest.raises(SetupError, match="lower --cache-tokens"):
        engine_for(tiny(), cache_tokens=10**15)


@pytest.mark.parametrize(("options", "message"), [({"dtype": "int8"}, "--dtype"), ({}, "check --model")])
def test_bad_options_are_named(options, message, tmp_path):
    with pytest.raises(SetupError, match=message):
        load(str(tmp_path), None, **options)


def test_a_device_that_is_not_there_is_named():
    with pytest.raises(SetupError, match=r"--device is 'cuda:99'.*auto, cpu"):
        find_device("cuda:99")


def test_without_working_kernels_the_model_runs_plainly(monkeypatch, caplog):
    monkeypatch.setattr("logparity_engine.path_choice.choose", selection.proven)
    monkeypatch.setattr(selection, "in_triton", partial(importlib.import_module, "no_triton"))
    model, ids = tiny(), tokens(20, 0)
    engine = engine_for(model)
    assert "without batching or prefix reuse: ModuleNotFoundError" in caplog.text
    assert error_after(model, ids[:1], together(engine.score(ids, 1, 3))[0], 3) <= 1e-4


@pytest.mark.parametrize(("kind", "count"), [("qwen3", 9), ("granite", 15)])
def test_a_16_bit_checkpoint_takes_half_the_bytes_in_float32(monkeypatch, kind, count):
    matrices, pack = [], Replacements.pack
    monkeypatch.setattr(Replacements, "pack", lambda *arguments: matrices.append(pack(*arguments)) or matrices[-1])
    model, ids = tiny(kind).bfloat16().float(), tokens(20, 0)
    engine = Engine(prepare(taken := copy.deepcopy(model), Limits(cache_tokens=100), DEVICE))
    layers = [layer for layer in taken.modules() if isinstance(layer, torch.nn.Linear)]
    assert [matrix.packed.dtype for matrix in matrices] == [torch.bfloat16] * count
    assert not any(layer.weight.numel() for layer in layers)
    assert error_after(model, ids[:1], together(engine.score(ids, 1, 3))[0], 3) <= 1e-4


def test_the_engine_loads_without_the_web_stack_llguidance_or_triton():
    absent = ["starlette", "uvicorn", "pydantic", "orjson", "llguidance", "triton"]
    imports = "import logparity_engine.engine, logparity_engine.loading"
    program = f"import sys; sys.modules.update(dict.fromkeys({absent})); {imports}"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
