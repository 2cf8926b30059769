"""SmolVLM-256M-Instruct as every server takes it, made once: a folder for transformers and two GGUF files in float32.

Its processor is set to read a picture as one tile. As published it reads seventeen, which is too slow on a CPU.
"""

import json
import shutil
import tempfile
from functools import cache
from pathlib import Path

import gguf
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from tests.support.serving import SERVERS

_NAME, _REVISION = "HuggingFaceTB/SmolVLM-256M-Instruct", "d039ab0d4b9311b617e8ffec1d06c8464364aeb3"
_SETTINGS = ("config", "generation_config", "preprocessor_config", "processor_config", "tokenizer", "tokenizer_config")
SIDE = 512


@cache
def smolvlm():
    folder = SERVERS / "smolvlm"
    if not folder.exists():
        SERVERS.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=SERVERS) as unfinished:
            _make(Path(unfinished, "model")).rename(folder)
    return folder


def _make(folder):
    folder.mkdir()
    for name in ("model.safetensors", *(f"{name}.json" for name in _SETTINGS), "chat_template.json"):
        shutil.copy(hf_hub_download(_NAME, name, revision=_REVISION), folder / name)
    settings = {name: json.loads((folder / f"{name}.json").read_bytes()) for name in _SETTINGS}
    one_tile = settings["preprocessor_config"] | {"do_image_splitting": False, "size": {"longest_edge": SIDE}}
    (folder / "preprocessor_config.json").write_text(json.dumps(one_tile))
    weights = {name: weight.float() for name, weight in load_file(folder / "model.safetensors").items()}
    _write_language_model(folder / "model.gguf", settings, weights)
    _write_vision_tower(folder / "mmproj.gguf", settings["config"], weights)
    return folder


def _write_language_model(path, settings, weights):
    config, writer = settings["config"]["text_config"], gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    _add_tokenizer(writer, settings["tokenizer"], settings["tokenizer_config"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in weights.items():
        if name.endswith(("q_proj.weight", "k_proj.weight")) and "text_model" in name:
            # transformers rotates a head's two halves against each other, and ggml its neighbours.
            halves = weight.view(-1, 2, config["head_dim"] // 2, config["hidden_size"])
            weight = halves.transpose(1, 2).reshape(weight.shape)
        if name.startswith(("model.text_model", "lm_head")):
            own_name = names.get_name(name.replace("text_model.", ""), try_suffixes=(".weight",))
            writer.add_tensor(own_name, weight.numpy())
    _finish(writer)


def _add_tokenizer(writer, tokenizer, config):
    added = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    ids = tokenizer["model"]["vocab"] | added
    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in added else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(ids[config["bos_token"]])
    writer.add_eos_token_id(ids[config["eos_token"]])
    writer.add_add_bos_token(False)
    writer.add_chat_template(config["chat_template"])


def _write_vision_tower(path, config, weights):
    vision, writer = config["vision_config"], gguf.GGUFWriter(path, "clip")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type("idefics3")
    writer.add_vision_projection_dim(config["text_config"]["hidden_size"])
    writer.add_vision_projector_scale_factor(config["scale_factor"])
    writer.add_vision_image_size(SIDE)
    writer.add_vision_preproc_image_size(SIDE)
    writer.add_vision_patch_size(vision["patch_size"])
    writer.add_vision_embedding_length(vision["hidden_size"])
    writer.add_vision_feed_forward_length(vision["intermediate_size"])
    writer.add_vision_block_count(vision["num_hidden_layers"])
    writer.add_vision_head_count(vision["num_attention_heads"])
    writer.add_vision_attention_layernorm_eps(vision["layer_norm_eps"])
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    writer.add_vision_use_gelu(True)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, vision["num_hidden_layers"])
    for name, weight in weights.items():
        if name.startswith(("model.vision_model", "model.connector")):
            writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), weight.numpy())
    _finish(writer)


def _finish(writer):
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
