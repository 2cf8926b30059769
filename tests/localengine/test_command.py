"""`logparity serve` as a process, with an output layer of a real size. `scripts/test-gpu` runs this on a GPU."""

import pytest
import torch
import transformers

from tests.localengine.support import tiny, true_logprobs
from tests.support.interpreter import DEVICE
from tests.support.serving import client_for, proxy_in_process
from tests.support.tiny import save_byte_level
from tests.support.wire import LEGACY

pytestmark = pytest.mark.model
QWEN_SIZE = 151_936


def test_the_command_serves_with_equal_bits_before_and_after_an_update(tmp_path):
    save_byte_level(tmp_path / "default")
    models = {"default": tiny(vocab_size=QWEN_SIZE), "new": tiny(vocab_size=QWEN_SIZE, initializer_range=0.3)}
    transformers.logging.disable_progress_bar()
    for name, model in models.items():
        model.save_pretrained(tmp_path / name)
    options = ("--model", tmp_path / "default", "--checkpoints", tmp_path, "--device", DEVICE, "--cache-tokens", 2000)
    with (tmp_path / "log").open("w") as log, proxy_in_process(*options, stderr=log) as url, client_for(url) as proxy:
        assert proxy.get("/capabilities").json()["models"][0]["invariant"] is True
        assert_exact(proxy, models["default"])
        proxy.post("/update_weights_from_disk", json={"model_path": "new"}).raise_for_status()
        assert_exact(proxy, models["new"])
    # The engine warns of each slower path that it has to take.
    assert [line for line in (tmp_path / "log").read_text().splitlines() if '"level":"warning"' in line] == []


def assert_exact(proxy, model):
    prompt, asked = [5, 6, 7], {"logprobs": 0, "return_token_ids": True}
    sampled = asked | {"prompt": prompt, "max_tokens": 12, "n": 3, "seed": 1, "ignore_eos": True}
    for choice in proxy.post(LEGACY, json=sampled).raise_for_status().json()["choices"]:
        ids, values = [*prompt, *choice["token_ids"]], choice["logprobs"]["token_logprobs"]
        truth = true_logprobs(model, ids)[torch.arange(2, len(ids) - 1), ids[3:]]
        assert values == pytest.approx(truth.tolist(), abs=1e-4)
        again = asked | {"prompt": ids, "max_tokens": 0, "echo": True, "cache_salt": "cold"}
        assert proxy.post(LEGACY, json=again).json()["choices"][0]["logprobs"]["token_logprobs"][3:] == values
