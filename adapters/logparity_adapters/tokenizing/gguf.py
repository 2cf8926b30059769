"""Tokenizers from a GGUF file's metadata. It names its way of splitting text, but does not define it."""

import json
from collections.abc import Iterator

from logparity_adapters.tokenizing.codecs import JsonCodec
from logparity_contract.entries import Json

_UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 2, 3, 4, 5
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_UPPER, _LOWER, _LEAD = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", r"[^\r\n\p{L}\p{N}]?"


def _by_words(digits: str) -> str:
    return rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(digits: str, ending: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


# By GGUF's name: the patterns, and whether a whole word in the vocabulary is taken without merging.
_SPLITS = {
    "gpt-2": ([_GPT2], False),
    "smollm": ([r"\p{N}", _GPT2], False),
    "llama-bpe": ([_by_words(r"\p{N}{1,3}")], True),
    "qwen2": ([_by_words(r"\p{N}")], False),
    "gpt-4o": ([_by_case(r"\p{N}{1,3}", f"{_CONTRACTION}?")], False),
    "tekken": ([_by_case(r"\p{N}", "")], True),
}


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

    def codec(model: Json, **parts: Json) -> JsonCodec:
        bpe = {"type": "BPE", "vocab": vocabulary, **model}
        return JsonCodec(json.dumps({"version": "1.0", "added_tokens": added, "model": bpe, **parts}))

    if metadata["model"] == "gpt2":
        byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        for name in sorted(_SPLITS, key=lambda name: name != metadata.get("pre")):
            patterns, whole_words = _SPLITS[name]
            splits = [
                {"type": "Split", "pattern": {"Regex": p}, "behavior": "Isolated", "invert": False} for p in patterns
            ]
            steps = {"type": "Sequence", "pretokenizers": [*splits, byte_level]}
            yield codec(
                {"merges": metadata["merges"], "ignore_merges": whole_words}, pre_tokenizer=steps, decoder=byte_level
            )
        return
    model = {"merges": metadata.get("merges") or _merges(vocabulary, metadata["scores"]), "byte_fallback": True}
    stated = metadata.get("add_space_prefix", True)
    for prefix in (stated, not stated):
        normalizers = [*([{"type": "Prepend", "prepend": "▁"}] if prefix else []), _replacing(" ", "▁")]
        yield codec(model, normalizer={"type": "Sequence", "normalizers": normalizers}, decoder=_replacing("▁", " "))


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
