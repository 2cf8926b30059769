"""Random LoRA adapters for a zoo model: for vLLM, for llama.cpp, and merged into the weights for the oracle."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import gguf
import torch
from safetensors.torch import load_file, save_file

from tests.zoo.oracle import ZooOracle

RANK = 8


@dataclass(frozen=True)
class Adapter:
    folder: Path  # in PEFT's format
    gguf: Path
    oracle: ZooOracle


def make(model, folder, seed):
    config, weights = json.loads((model / "config.json").read_text()), load_file(model / "model.safetensors")
    chance, halves = torch.Generator().manual_seed(seed), {}
    for layer in range(config["num_hidden_layers"]):
        name = f"model.layers.{layer}.self_attn.v_proj.weight"
        rows, columns = weights[name].shape
        down = torch.randn(RANK, columns, generator=chance) / columns**0.5
        up = torch.randn(rows, RANK, generator=chance) * 0.05
        halves[layer] = {"A": down, "B": up}
        weights[name] += up @ down
    shutil.copytree(model, folder / "merged", ignore=shutil.ignore_patterns("*.gguf"))
    save_file(weights, folder / "merged/model.safetensors", {"format": "pt"})
    _save_for_peft(halves, folder / "peft")
    _save_as_gguf(halves, folder / "adapter.gguf", config["model_type"])
    return Adapter(folder / "peft", folder / "adapter.gguf", ZooOracle(folder / "merged"))


def _save_for_peft(halves, folder):
    folder.mkdir()
    tensors = {
        f"base_model.model.model.layers.{layer}.self_attn.v_proj.lora_{side}.weight": tensor
        for layer, pair in halves.items()
        for side, tensor in pair.items()
    }
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": ["v_proj"], "bias": "none"}
    (folder / "adapter_config.json").write_text(json.dumps(settings))


def _save_as_gguf(halves, path, architecture):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, RANK)
    for layer, pair in halves.items():
        for side, tensor in pair.items():
            writer.add_tensor(f"blk.{layer}.attn_v.weight.lora_{side.lower()}", tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
