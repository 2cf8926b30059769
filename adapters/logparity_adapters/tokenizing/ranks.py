"""Makes a byte-level BPE tokenizer of byte strings that are ranked, with no merges listed."""

from collections.abc import Mapping

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

from logparity_contract.vocabulary import byte_level_piece


def as_tokenizer_json(ranked: Mapping[bytes, int], pattern: str, added: Mapping[int, tuple[str, bool]]) -> str:
    """`ranked` has the ids, and a lower one merges first. `added` has a text for each id, and whether it is special."""
    ordinary = {byte_level_piece(piece): ranked[piece] for piece in sorted(ranked, key=ranked.__getitem__)}
    ids = {text: token for token, (text, _) in added.items()} | ordinary
    tokenizer = Tokenizer(models.BPE(ids, _merges(ordinary), ignore_merges=True))
    words = pre_tokenizers.Split(Regex(pattern), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens([AddedToken(text, normalized=False, special=special) for text, special in added.values()])
    return str(tokenizer.to_str())


def _merges(ranked: dict[str, int]) -> list[tuple[str, str]]:
    """Any two tokens that spell a third may merge, in the order of that one's rank."""
    halves = ((piece[:cut], piece[cut:]) for piece in ranked for cut in range(1, len(piece)))
    return [(left, right) for left, right in halves if left in ranked and right in ranked]
