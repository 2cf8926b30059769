"""Reads Mistral's `tekken.json`, which ranks byte strings and lists no merges, as a byte-level BPE tokenizer."""

from base64 import b64decode

from logparity_adapters.tokenizing import ranks
from logparity_contract.entries import Json

FILE_NAME = "tekken.json"
SPECIAL_ROLES = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
# Files before version 7 do not name their special tokens.
_FIRST_SPECIAL_TOKENS = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CALLS] "
    "[IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]"
)


def as_tokenizer_json(tekken: Json) -> str:
    """The special tokens take the first ids, and the ranked ones follow."""
    config = tekken["config"]
    reserved = config["default_num_special_tokens"]
    listed = {token["rank"]: token["token_str"] for token in tekken.get("special_tokens") or ()}
    names = listed or dict(enumerate(_FIRST_SPECIAL_TOKENS.split()))
    special = {token: (names.get(token, f"<SPECIAL_{token}>"), True) for token in range(reserved)}
    listing = tekken["vocab"][: config["default_vocab_size"] - reserved]
    ranked = {b64decode(token["token_bytes"]): reserved + token["rank"] for token in listing}
    return ranks.as_tokenizer_json(ranked, config["pattern"], special)
