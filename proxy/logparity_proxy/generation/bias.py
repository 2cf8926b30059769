"""`logit_bias` in each form that a caller may send, turned into a sparse map by id (B1, B2)."""

import re
from collections.abc import Sequence
from typing import Any

from logparity_contract.errors import InvalidRequest, quoted
from logparity_contract.vocabulary import Vocabulary

_NUMBER = re.compile(r"-?[0-9]{1,18}")


class NotOneToken(Exception):
    """Text keys that no token spells. Whoever has the tokenizer says how they split."""

    def __init__(self, texts: list[str]) -> None:
        self.texts = texts


def resolve_bias(bias: Any, vocabulary: Vocabulary) -> dict[int, float]:
    if bias is None:
        return {}
    if isinstance(bias, list):
        if len(bias) != vocabulary.size:
            raise InvalidRequest(
                "logit_bias", f"a list needs one number per token: {vocabulary.size}, but it has {len(bias)}"
            )
        pairs = list(enumerate(bias))
    elif isinstance(bias, dict):
        tokens = {key: _token_of(key, vocabulary) for key in bias}
        if unknown := [key for key, token in tokens.items() if token is None]:
            raise NotOneToken(unknown)
        pairs = [(token, bias[key]) for key, token in tokens.items() if token is not None]
    else:
        raise InvalidRequest("logit_bias", "must be a map from token to number, or a list with one number per token")

    resolved: dict[int, float] = {}
    for token, value in pairs:
        if type(value) not in (int, float) or not -100 <= value <= 100:
            raise InvalidRequest("logit_bias", f"the value for token {token} must be a number from -100 to 100")
        if token in resolved:
            raise InvalidRequest("logit_bias", f"two keys name token {token}")
        resolved[token] = float(value)
    return {token: value for token, value in resolved.items() if value}


def _token_of(key: str, vocabulary: Vocabulary) -> int | None:
    if _NUMBER.fullmatch(key):
        vocabulary.check([int(key)], "logit_bias")
        return int(key)
    return vocabulary.find(key.encode())


def not_one_token(text: str, ids: Sequence[int], vocabulary: Vocabulary) -> str:
    split = ", ".join(f"{token} {vocabulary.spell(token)!r}" for token in ids[:16])
    return f"{quoted(text)} is not one token; it tokenizes as [{split}]"
