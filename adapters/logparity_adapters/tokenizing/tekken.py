"""Reads Mistral's `tekken.json`, which ranks byte strings and lists no merges, as a byte-level BPE tokenizer."""

from base64 import b64decode

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

from logparity_contract.entries import Json
from logparity_contract.vocabulary import byte_level_piece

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
    special = [names.get(token, f"<SPECIAL_{token}>") for token in range(reserved)]
    ranked = tekken["vocab"][: config["default_vocab_size"] - reserved]
    ordinary = {byte_level_piece(b64decode(token["token_bytes"])): reserved + token["rank"] for token in ranked}

    ids = {name: token for token, name in enumerate(special)} | ordinary
    tokenizer = Tokenizer(models.BPE(ids, _merges(ordinary), ignore_merges=True))
    words = pre_tokenizers.Split(Regex(config["pattern"]), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([AddedToken(name, normalized=False) for name in special])
    return str(tokenizer.to_str())


def _merges(ranked: dict[str, int]) -> list[tuple[str, str]]:
    """Any two tokens that spell a third may merge, in the order of that one's rank."""
    halves = ((piece[:cut], piece[cut:]) for piece in ranked for cut in range(1, len(piece)))
    return [(left, right) for left, right in halves if left in ranked and right in ranked]
