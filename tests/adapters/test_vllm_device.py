"""Launches on a GPU, as vLLM's metrics would show them."""

import pytest

from logparity_adapters.vllm.device import Device
from logparity_contract.errors import Unsupported


def metrics(block, *, chosen=False, size=None):
    labels = f'block_size="{block}",kv_cache_memory_bytes="{size}",user_specified_block_size="{chosen}"'
    return f"vllm:spec_decode_num_drafts 0\nvllm:cache_config_info{{{labels}}} 1"


@pytest.mark.parametrize(
    ("version", "shown", "garbles"),
    [
        ("0.32.0", metrics(16), False),
        ("0.32.0", metrics(16, size=10**9), False),
        ("0.32.0", metrics(128), False),
        ("0.32.0", metrics(256), False),
        ("0.32.0", metrics(64, chosen=True), False),
        ("0.32.0", "vllm:spec_decode_num_drafts 0", False),
        ("0.32.0", metrics(128, size=10**9), True),
        ("0.32.0+cpu", metrics(128), True),
    ],
)
def test_only_a_cpu_has_its_top_k_changed(version, shown, garbles):
    device = Device.of(version, shown)
    assert (device.garbles_drafts, device.defuse({})) == (garbles, {"top_k": -1} if garbles else {})


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("logit_bias", {"logit_bias": dict.fromkeys(map(str, range(1025)), 1)}),
        ("allowed_token_ids", {"allowed_token_ids": list(range(1025))}),
        ("stop_token_ids", {"stop_token_ids": list(range(128)), "min_tokens": 1}),
        ("bad_words", {"bad_words": ["many words " * 200]}),
    ],
)
def test_what_would_end_a_gpu_is_refused_there_alone(name, fields):
    with pytest.raises(Unsupported) as refusal:
        Device.of("0.32.0", metrics(16)).defuse(fields)
    assert refusal.value.param == name
    assert Device.of("0.32.0+cpu", "").defuse(fields) == fields
