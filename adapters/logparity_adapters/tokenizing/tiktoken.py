"""Reads a tiktoken file, which only ranks byte strings.

The rest of such a tokenizer is in its repository's Python code, which is never read or run. So the added tokens come
from `tokenizer_config.json`, and the split pattern is one of ours.
"""

import re
from base64 import b64decode
from pathlib import Path

from logparity_adapters.tokenizing import ranks
from logparity_adapters.tokenizing.codecs import Codec, JsonCodec, Splitting, read_whole, shared_codec
from logparity_adapters.tokenizing.splits import KIMI
from logparity_contract.entries import Json

_FIRST_LINE = re.compile(rb"[A-Za-z0-9+/]+=* \d+\r?\n")
_KIMI_MODULES = ("tokenization_kimi.", "tokenization_moonshot.")
_KIMI_RESERVED = 256  # ids after the ranked ones, which its code names where the settings do not


def is_tiktoken(path: Path) -> bool:
    """Some are named `tokenizer.model`, like SentencePiece's."""
    with path.open("rb") as file:
        return _FIRST_LINE.match(file.readline(1024)) is not None


def read_codec(path: Path, config: Json) -> Codec:
    stated = config.get("added_tokens_decoder")
    if not stated:
        raise ValueError("a tiktoken file needs a tokenizer_config.json with added_tokens_decoder beside it")
    added = {int(token): (entry["content"], bool(entry.get("special"))) for token, entry in stated.items()}
    is_kimi = any(module in str(config.get("auto_map")) for module in _KIMI_MODULES)
    data = read_whole(path)
    return shared_codec(data + repr((added, is_kimi)).encode(), lambda: _parse(data, added, is_kimi))


def _parse(data: bytes, added: dict[int, tuple[str, bool]], is_kimi: bool) -> Codec:
    lines = (line.split() for line in data.splitlines() if line)
    ranked = {b64decode(piece, validate=True): int(rank) for piece, rank in lines}
    if is_kimi:
        reserved = range(len(ranked), len(ranked) + _KIMI_RESERVED)
        if min(added) not in reserved:
            raise ValueError("it is cut short, or tokenizer_config.json is another model's")
        added = {token: (f"<|reserved_token_{token}|>", True) for token in reserved} | added
    definition = ranks.as_tokenizer_json(ranked, KIMI, added)
    return JsonCodec(definition, Splitting.NAMED if is_kimi else Splitting.GUESSED)
