"""model.py download|untie|widen|gguf SRC OUT: fetch SmolLM2-135M-Instruct into SRC, or derive a variant in OUT."""

import json
import shutil
import struct
import sys
from pathlib import Path

MODEL, REVISION = "HuggingFaceTB/SmolLM2-135M-Instruct", "12fd25f77366fa6b3b4b768ec3050bf629380bac"
FILES = [
    "config.json",
    "generation_config.json",
    "merges.txt",
    "model.safetensors",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
]


def download(src, out):
    from huggingface_hub import hf_hub_download

    for name in FILES:
        hf_hub_download(MODEL, name, revision=REVISION, local_dir=src)


def read_weights(src):
    blob = (src / "model.safetensors").read_bytes()
    start = 8 + struct.unpack("<Q", blob[:8])[0]
    return json.loads(blob[8:start]), memoryview(blob)[start:]


def write_weights(out, index, *parts):
    header = json.dumps(index).encode()
    header += b" " * (-len(header) % 8)
    with open(out / "model.safetensors", "wb") as f:
        f.writelines([struct.pack("<Q", len(header)), header, *parts])


def as_float32(bfloat16):
    import numpy as np

    return (np.frombuffer(bfloat16, "<u2").astype("<u4") << 16).view("<f4")


def untie(src, out):
    """A copy with lm_head.weight written out, for a server that does not tie embeddings."""
    out = out / MODEL
    shutil.copytree(src, out, ignore=shutil.ignore_patterns(".*", "*.safetensors"))
    config = json.loads((src / "config.json").read_bytes())
    (out / "config.json").write_text(json.dumps({**config, "tie_word_embeddings": False}))
    index, data = read_weights(src)
    embed = index["model.embed_tokens.weight"]
    a, b = embed["data_offsets"]
    index["lm_head.weight"] = {**embed, "data_offsets": [len(data), len(data) + b - a]}
    write_weights(out, index, data, data[a:b])


def widen(src, out):
    """A float32 copy, laid out as the hub's cache, for a server that computes in the type of its weights."""
    repo = out / f"models--{MODEL.replace('/', '--')}"
    out = repo / "snapshots" / REVISION
    shutil.copytree(src, out, ignore=shutil.ignore_patterns(".*", "*.safetensors"))
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text(REVISION)
    index, data = read_weights(src)
    index.pop("__metadata__", None)
    for t in index.values():
        assert t["dtype"] == "BF16"
        t.update(dtype="F32", data_offsets=[2 * offset for offset in t["data_offsets"]])
    write_weights(out, index, as_float32(data))
    weight_map = dict.fromkeys(index, "model.safetensors")
    (out / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def gguf(src, out):
    """A float32 GGUF."""
    import gguf

    cfg, tok, tok_cfg = (
        json.loads((src / f"{n}.json").read_bytes()) for n in ("config", "tokenizer", "tokenizer_config")
    )
    heads, kv_heads, layers = cfg["num_attention_heads"], cfg["num_key_value_heads"], cfg["num_hidden_layers"]
    vocab, special = tok["model"]["vocab"], {t["id"] for t in tok["added_tokens"] if t["special"]}
    out.mkdir()
    w = gguf.GGUFWriter(out / "model.gguf", "llama")
    w.add_name("SmolLM2-135M-Instruct")
    w.add_file_type(gguf.LlamaFileType.ALL_F32)
    w.add_block_count(layers)
    w.add_context_length(cfg["max_position_embeddings"])
    w.add_vocab_size(cfg["vocab_size"])
    w.add_embedding_length(cfg["hidden_size"])
    w.add_feed_forward_length(cfg["intermediate_size"])
    w.add_head_count(heads)
    w.add_head_count_kv(kv_heads)
    w.add_layer_norm_rms_eps(cfg["rms_norm_eps"])
    w.add_rope_freq_base(cfg["rope_theta"])
    w.add_rope_dimension_count(cfg["hidden_size"] // heads)
    w.add_tokenizer_model("gpt2")
    w.add_tokenizer_pre("smollm")  # any other pre-tokenizer splits text differently from transformers
    w.add_token_list(sorted(vocab, key=vocab.get))
    w.add_token_types([gguf.TokenType.CONTROL if i in special else gguf.TokenType.NORMAL for i in range(len(vocab))])
    w.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tok["model"]["merges"]])
    w.add_bos_token_id(cfg["bos_token_id"])
    w.add_eos_token_id(cfg["eos_token_id"])
    w.add_add_bos_token(False)
    w.add_chat_template(tok_cfg["chat_template"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    index, data = read_weights(src)
    index.pop("__metadata__", None)
    for name, t in index.items():
        assert t["dtype"] == "BF16"
        a, b = t["data_offsets"]
        x = as_float32(data[a:b]).reshape(t["shape"])
        h = heads if "q_proj" in name else kv_heads if "k_proj" in name else 0
        if h:  # transformers rotates (i, i + d/2) pairs, ggml rotates (2i, 2i + 1): interleave each head's halves
            x = x.reshape(h, 2, -1, x.shape[1]).transpose(0, 2, 1, 3).reshape(x.shape)
        w.add_tensor(names.get_name(name, try_suffixes=(".weight",)), x)
    w.write_header_to_file()
    w.write_kv_data_to_file()
    w.write_tensors_to_file()
    w.close()


if __name__ == "__main__":
    {"download": download, "untie": untie, "widen": widen, "gguf": gguf}[sys.argv[1]](*map(Path, sys.argv[2:]))
