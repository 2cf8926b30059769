"""`response_format` as token masks, through llguidance."""

import json
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

from logparity_contract.clauses import Clause
from logparity_contract.errors import InvalidRequest, Unsupported, quoted

# The rest of the engine runs without llguidance, so it is imported by the first grammar.
if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_PARAM = "response_format"
# Unbounded white space lets a model fill the whole reply with it.
_WHITE_SPACE = r"[\x20\x0A\x0D\x09]{1,24}"


class Grammar:
    """Where one sequence stands in a grammar."""

    def __init__(self, matcher: "LLMatcher", words: int) -> None:
        self._matcher = matcher
        self._words = words
        self._check()

    def start(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self._words)

    def allowed(self) -> torch.Tensor:
        mask = bytearray(self._matcher.compute_bitmask())
        self._check()
        return torch.frombuffer(mask, dtype=torch.int32)[: self._words]

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().strip().partition("\n")[0]
            raise InvalidRequest(_PARAM, f"cannot be enforced: {reason[:300]}")


class Grammars:
    """Compiles grammars for one vocabulary. Compiling can take a second, and releases the GIL."""

    def __init__(self, tokenizer_json: str, size: int, end_tokens: Collection[int]) -> None:
        self._tokenizer_json = tokenizer_json
        self._size = size
        self._end_tokens = sorted(end_tokens)

    def compile(self, response_format: Mapping[str, Any]) -> Grammar:
        from llguidance import LLMatcher

        kind = response_format["type"]
        if kind not in ("json_object", "json_schema"):
            raise InvalidRequest(_PARAM, f"has the type {quoted(kind)}; use text, json_object or json_schema")
        schema = response_format["json_schema"]["schema"] if kind == "json_schema" else {"type": "object"}
        # A schema's own `x-guidance` must not switch on the modes that skip a keyword or change its meaning.
        source = LLMatcher.grammar_from_json_schema(
            json.dumps(schema),
            defaults={"whitespace_pattern": _WHITE_SPACE},
            overrides={"lenient": False, "coerce_one_of": False},
        )
        return Grammar(LLMatcher(self._tokenizer, source, log_level=0), (self._size + 31) // 32)

    @cached_property
    def _tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        try:
            if not self._end_tokens:
                raise ValueError("it has no end token")
            natural = LLTokenizer(self._tokenizer_json, eos_token=self._end_tokens)
            if natural.vocab_size >= self._size:
                return natural
            return LLTokenizer(self._tokenizer_json, n_vocab=self._size, eos_token=self._end_tokens)
        except ValueError as error:
            problem = f"Grammars do not work with this model's tokenizer: {quoted(str(error))}"
            raise Unsupported(Clause.F1, problem, "Leave out response_format", param=_PARAM) from None
