"""Files that launch flags name, each with what it does to `thinker`, so that transformers can do the same."""

import json

import gguf
import torch
from safetensors.torch import save_file
from tokenizers.pre_tokenizers import Metaspace
from transformers import AttentionInterface, AttentionMaskInterface

from tests.support.oracle import oracle_for
from tests.zoo.families import SHAPE
from tests.zoo.scripts import CHATML

_TEMPLATE = "{{- '<|im_start|>system\\nBe brief.<|im_end|>\\n' }}" + CHATML
_CHANCE = torch.Generator().manual_seed(0)
_RANK = 8
_DOWN = torch.randn(_RANK, SHAPE["intermediate_size"], generator=_CHANCE) / 16
_UP = torch.randn(SHAPE["hidden_size"], _RANK, generator=_CHANCE) / 16
_DIRECTION = torch.randn(SHAPE["hidden_size"], generator=_CHANCE) / 4
_PROCESSOR = """
from vllm.v1.sample.logits_processor import AdapterLogitsProcessor


class Halving(AdapterLogitsProcessor):
    def is_argmax_invariant(self):
        return False

    def new_req_logits_processor(self, params):
        return lambda generated, logits: logits / 2
"""


def write_all(folder):
    (folder / "brief.jinja").write_text(_TEMPLATE)
    (folder / "halving.py").write_text(_PROCESSOR)
    # A server takes a template that reads this variable for a thinking model's.
    switch = "{% if enable_thinking is defined and not enable_thinking %}{% endif %}"
    (folder / "switch.jinja").write_text(switch + oracle_for().tokenizer.chat_template)
    _write_lora(folder)
    _write_gguf(folder / "control.gguf", "controlvector", {"direction.1": _DIRECTION})


def use_template(oracle):
    oracle.tokenizer.chat_template = _TEMPLATE


def use_plain_chatml(oracle):
    oracle.tokenizer.chat_template = (
        "{% for m in messages %}<|im_start|>{{ m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    )


def drop_dummy_space(oracle):
    oracle.tokenizer.backend_tokenizer.pre_tokenizer = Metaspace(prepend_scheme="never", split=False)


def stop_thinking(oracle):
    oracle.default_variables = {"enable_thinking": False}


def apply_lora(oracle):
    oracle.model.model.layers[1].mlp.down_proj.weight.data += _UP @ _DOWN


def apply_control_vector(oracle):
    oracle.model.model.layers[1].register_forward_hook(lambda _layer, _given, hidden: hidden + _DIRECTION)


def halve_positions(oracle):
    oracle.model.model.rotary_emb.inv_freq /= 2


def round_cache(oracle):
    """Three bits of mantissa are more than noise."""

    def attend(module, query, keys, values, *rest, **options):
        rounded = (tensor.to(torch.float8_e4m3fn).float() for tensor in (keys, values))
        return AttentionInterface()["sdpa"](module, query, *rounded, *rest, **options)

    AttentionInterface.register("rounded", attend)
    AttentionMaskInterface.register("rounded", AttentionMaskInterface()["sdpa"])
    oracle.model.set_attn_implementation("rounded")


def raise_epsilon(oracle):
    for module in oracle.model.modules():
        if hasattr(module, "variance_epsilon"):
            module.variance_epsilon = 1e-3


def _write_lora(folder):
    (folder / "lora").mkdir()
    config = {"peft_type": "LORA", "r": _RANK, "lora_alpha": _RANK, "target_modules": ["down_proj"], "bias": "none"}
    (folder / "lora/adapter_config.json").write_text(json.dumps(config))
    name = "base_model.model.model.layers.1.mlp.down_proj.lora_{}.weight"
    save_file({name.format("A"): _DOWN, name.format("B"): _UP}, folder / "lora/adapter_model.safetensors")
    tensors = {"blk.1.ffn_down.weight.lora_a": _DOWN, "blk.1.ffn_down.weight.lora_b": _UP}
    for architecture in ("qwen3", "llama"):
        about = {"general.type": "adapter", "adapter.type": "lora"}
        _write_gguf(folder / f"lora-{architecture}.gguf", architecture, tensors, about)


def _write_gguf(path, architecture, tensors, metadata=None):
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in (metadata or {}).items():
        writer.add_string(key, value)
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
