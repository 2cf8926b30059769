"""Tokenizers from a GGUF file's metadata. It names its way of splitting text, but does not define it."""

import json
from collections.abc import Iterator

from logparity_adapters.tokenizing.codecs import Codec, JsonCodec, Splitting, shared_codec
from logparity_adapters.tokenizing.splits import SPLITS
from logparity_contract.entries import Json

_UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 2, 3, 4, 5
_PREFIX = "tokenizer.ggml."
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_SAME_SPLIT = {"starcoder": "smollm", "refact": "smollm", "command-r": "smollm", "deepseek-r1-qwen": "qwen2"}


def tokenizer_part(metadata: Json) -> Json:
    """What the other functions here take."""
    own = {key.removeprefix(_PREFIX): value for key, value in metadata.items() if key.startswith(_PREFIX)}
    if own.get("model") not in ("gpt2", "llama", "gemma4"):
        raise ValueError("it holds no BPE or SentencePiece tokenizer")
    return own


def special_roles(metadata: Json) -> Json:
    ids = {role: metadata.get(f"{name}_token_id") for role, name in _ROLES.items()}
    return {role: metadata["tokens"][token] for role, token in ids.items() if token is not None}


def likeliest_codec(metadata: Json) -> Codec:
    return shared_codec(json.dumps(metadata).encode(), lambda: next(candidate_codecs(metadata)))


def candidate_codecs(metadata: Json) -> Iterator[JsonCodec]:
    """The named one first. Each must be checked against the server."""
    tokens, types = metadata["tokens"], metadata["token_type"]
    vocabulary = {piece: token for token, piece in enumerate(tokens)}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": token, "content": tokens[token], "special": kind != _USER_DEFINED, **flags}
        for token, kind in enumerate(types)
        if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
    ]

    def codec(model: Json, splitting: Splitting, **parts: Json) -> JsonCodec:
        bpe = {"type": "BPE", "vocab": vocabulary, **model}
        return JsonCodec(json.dumps({"version": "1.0", "added_tokens": added, "model": bpe, **parts}), splitting)

    if metadata["model"] == "gpt2":
        byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        named = _SAME_SPLIT.get(metadata.get("pre", ""), metadata.get("pre"))
        for name in sorted(SPLITS, key=lambda name: name != named):
            patterns, whole_words = SPLITS[name]
            splits = [
                {"type": "Split", "pattern": {"Regex": p}, "behavior": "Isolated", "invert": False} for p in patterns
            ]
            steps = {"type": "Sequence", "pretokenizers": [*splits, byte_level]}
            merging = {"merges": metadata["merges"], "ignore_merges": whole_words}
            splitting = Splitting.NAMED if name == named else Splitting.GUESSED
            yield codec(merging, splitting, pre_tokenizer=steps, decoder=byte_level)
        return
    model = {"merges": metadata.get("merges") or _merges(vocabulary, metadata["scores"]), "byte_fallback": True}
    stated = metadata.get("add_space_prefix", True)
    for prefix in (stated, not stated):
        normalizers = [*([{"type": "Prepend", "prepend": "▁"}] if prefix else []), _replacing(" ", "▁")]
        normalizer = {"type": "Sequence", "normalizers": normalizers}
        yield codec(model, Splitting.NAMED, normalizer=normalizer, decoder=_replacing("▁", " "))


def unused_tokens(metadata: Json) -> frozenset[int]:
    """The ids that only pad the output layer. Converters give them names."""
    return frozenset(token for token, kind in enumerate(metadata["token_type"]) if kind == _UNUSED)


def _replacing(old: str, new: str) -> Json:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _merges(vocabulary: dict[str, int], scores: list[float]) -> list[tuple[str, str]]:
    """SentencePiece joins first the pair whose result scores highest."""
    pieces = sorted(vocabulary, key=lambda piece: (-scores[vocabulary[piece]], len(piece)))
    pairs = ((piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece)))
    return [pair for pair in pairs if pair[0] in vocabulary and pair[1] in vocabulary]
