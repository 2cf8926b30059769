"""Writes a byte-level vocabulary in the formats that the proxy must rebuild a tokenizer from."""

import json
from base64 import b64encode

import gguf

from tests.support.archive import published

_NORMAL, _CONTROL, _UNUSED = 1, 3, 5
_SEPARATOR = "\n__ggml_vocab_test__\n"


def vectors_of(name):
    """llama.cpp's texts for one of its vocabularies, each with its ids."""
    stem = published() / f"ggml-vocab-{name}.gguf"
    texts = stem.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(_SEPARATOR).split(_SEPARATOR)
    lines = stem.with_suffix(".gguf.out").read_text().splitlines()
    return [(text, list(map(int, line.split()))) for text, line in zip(texts, lines, strict=True)]


def save_gguf(path, definition, *, split="gpt-2", padding=0, template=None):
    """From a `tokenizer.json`, whose last special token becomes the end token."""
    special = {token["content"]: token["id"] for token in definition["added_tokens"]}
    ids = definition["model"]["vocab"] | special
    tokens = sorted(ids, key=ids.get)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(512)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(split)
    writer.add_token_list(tokens + [f"[PAD{number}]" for number in range(padding)])
    writer.add_token_types([_CONTROL if token in special else _NORMAL for token in tokens] + [_UNUSED] * padding)
    writer.add_token_merges([" ".join(pair) for pair in definition["model"]["merges"]])
    writer.add_eos_token_id(max(special.values()))
    if template:
        writer.add_chat_template(template)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def save_tiktoken(folder, ranked, added, *, module="tokenization_kimi", name="tiktoken.model", **config):
    """In the shape of Kimi K2's repository. `added` has a text for each id, and whether it is special."""
    (folder / name).write_bytes(b"".join(b"%s %d\n" % (b64encode(piece), rank) for piece, rank in ranked.items()))
    (folder / f"{module}.py").write_text(f"open({str(folder / 'was-run')!r}, 'w')")
    config |= {
        "added_tokens_decoder": {token: {"content": text, "special": is_so} for token, (text, is_so) in added.items()},
        "auto_map": {"AutoTokenizer": [f"{module}.TikTokenTokenizer", None]},
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return str(folder)
