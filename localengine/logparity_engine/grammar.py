"""Grammars as token masks, through llguidance. A grammar is about a reply's text, whichever tokens spell it."""

import hashlib
import json
import threading
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import torch

from logparity_contract.clauses import Clause
from logparity_contract.errors import InvalidRequest, Unsupported, quoted
from logparity_contract.offload import in_thread
from logparity_contract.vocabulary import Vocabulary
from logparity_engine import grammar_trial

# The rest of the engine runs without llguidance, so it is imported by the first grammar.
if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# Looking ahead for forced text has no budget: a long `const` would stall every request in the step.
_OPTIONS = '%llguidance {"no_forcing": true}\n'
# Unbounded white space lets a model fill the whole reply with it.
_WHITE_SPACE = r"[\x20\x0A\x0D\x09]{1,24}"
_TEXTLESS = b"\xff<none>"  # to llguidance, a token that opens with this byte is no text
_COMPILER_STACK_BYTES = 4 * grammar_trial.STACK_BYTES
_REMEMBERED_TRIALS = 4096


@dataclass(frozen=True, slots=True)
class Schema:
    body: Mapping[str, Any]
    is_exact: bool = True  # otherwise a keyword that cannot be enforced is skipped


@dataclass(frozen=True, slots=True)
class Source:
    """Rules in llguidance's Lark, in which `@name` stands for JSON that fits one of the schemas."""

    rules: str
    schemas: Mapping[str, Schema]
    param: str  # the request's field that is to blame for it
    has_delimiters: bool = False  # whether the special tokens of delimiters are text in this reply

    def as_json(self) -> str:
        named = [{"name": name, "json_schema": _with_options(schema)} for name, schema in self.schemas.items()]
        return json.dumps({"grammars": [{"lark_grammar": _OPTIONS + self.rules}, *named]}, separators=(",", ":"))


def _with_options(schema: Schema) -> dict[str, Any]:
    """In place of the schema's own `x-guidance`, which could skip a keyword, or allow what is not JSON."""
    options = {"whitespace_pattern": _WHITE_SPACE, "lenient": not schema.is_exact, "coerce_one_of": not schema.is_exact}
    return {**schema.body, "x-guidance": options}


@dataclass(frozen=True)
class _Masks:
    end_tokens: Sequence[int]  # llguidance is told of the first alone, since older releases take no more
    ends: torch.Tensor
    space: torch.Tensor
    unmarked: torch.Tensor  # all but the special tokens of delimiters


class Grammar:
    """Where one sequence stands in a grammar.

    A reply may have to go on after its text is complete: with spaces until `min_tokens`, and under `ignore_eos` with
    end tokens, which have no text.
    """

    def __init__(self, matcher: "LLMatcher", masks: _Masks, source: Source, min_tokens: int = 0) -> None:
        self._matcher = matcher
        self._masks = masks
        self._source = source
        self._owed = min_tokens
        self._is_padding = False
        self._check()

    def start(self, min_tokens: int = 0) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self._masks, self._source, min_tokens)

    def allowed(self) -> torch.Tensor:
        mask = torch.frombuffer(bytearray(self._matcher.compute_bitmask()), dtype=torch.int32)[: len(self._masks.ends)]
        self._check()
        if (mask & self._masks.ends).any():
            mask |= self._masks.ends
        if not self._source.has_delimiters:
            mask &= self._masks.unmarked
        self._is_padding = self._owed > 0 and not (mask & ~self._masks.ends).any()
        return self._masks.space if self._is_padding else mask

    def accept(self, token: int) -> None:
        self._owed -= 1
        if not self._is_padding:
            ends = self._masks.end_tokens
            self._matcher.consume_token(ends[0] if token in ends else token)
            self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            first, *rest = self._matcher.get_error().strip().splitlines()
            # A pattern's fault is named after a copy of the pattern.
            reason = next((f"{first} {line}" for line in rest if line.startswith("error: ")), first)
            raise InvalidRequest(self._source.param, f"cannot be enforced: {quoted(reason, 300)}")


class Grammars:
    """Compiles grammars for one vocabulary, one at a time. `shown` are the special tokens of its marks."""

    def __init__(self, vocabulary: Vocabulary, end_tokens: Collection[int], shown: Collection[int] = ()) -> None:
        self._vocabulary = vocabulary
        self._end_tokens = sorted(end_tokens)
        self._shown = shown
        self._passed: dict[bytes, None] = {}  # digests, oldest first
        self._in_use: WeakValueDictionary[bytes, Grammar] = WeakValueDictionary()

    async def compile(self, source: Source) -> Grammar:
        if not self._end_tokens:
            problem = "A grammar cannot end the reply of a model that has no end token"
            raise Unsupported(Clause.F1, problem, "Leave it out", param=source.param)
        return await in_thread(self._worker, self._compile, source)

    def _compile(self, source: Source) -> Grammar:
        from llguidance import LLMatcher, LLParserLimits

        text = source.as_json()
        digest = hashlib.sha256(text.encode()).digest()
        if (grammar := self._in_use.get(digest)) is not None:  # as for each further choice of a request
            return grammar
        if digest not in self._passed:
            if (problem := grammar_trial.excess(text.encode())) is not None:
                raise InvalidRequest(source.param, problem)
            self._passed[digest] = None
            if len(self._passed) > _REMEMBERED_TRIALS:
                del self._passed[next(iter(self._passed))]
        matcher = LLMatcher(self._tokenizer, text, log_level=0, limits=LLParserLimits(verbose_errors=False))
        grammar = self._in_use[digest] = Grammar(matcher, self._masks, source)
        return grammar

    @cached_property
    def _worker(self) -> ThreadPoolExecutor:
        """Its stack is larger than the trial's, whatever the system gives a thread."""
        worker = ThreadPoolExecutor(1, "grammar")
        usual = threading.stack_size(_COMPILER_STACK_BYTES)
        try:
            worker.submit(int)  # starts the thread
        finally:
            threading.stack_size(usual)
        return worker

    @cached_property
    def _tokenizer(self) -> "LLTokenizer":
        """From our vocabulary: llguidance's reading of a tokenizer.json takes a mark such as <think> for no text."""
        from llguidance import LLTokenizer, TokenizerWrapper

        pieces = [self._text_of(token) or _TEXTLESS for token in range(self._vocabulary.size)]
        table = _Table(tokens=pieces, eos_token_id=self._end_tokens[0], bos_token_id=None)
        return LLTokenizer(TokenizerWrapper(table))

    def _text_of(self, token: int) -> bytes | None:
        if token in self._end_tokens:
            return None
        return self._vocabulary.literal(token) if token in self._shown else self._vocabulary.own_bytes(token)

    @cached_property
    def _masks(self) -> _Masks:
        space = self._vocabulary.find(b" ")
        return _Masks(
            end_tokens=self._end_tokens,
            ends=self._mask(self._end_tokens),
            space=self._mask([] if space is None else [space]),
            unmarked=~self._mask(set(self._shown).difference(self._end_tokens)),
        )

    def _mask(self, tokens: Iterable[int]) -> torch.Tensor:
        bits = sum(1 << token for token in tokens).to_bytes(4 * ((self._vocabulary.size + 31) // 32), "little")
        return torch.frombuffer(bytearray(bits), dtype=torch.int32)


class _Table(SimpleNamespace):
    def __call__(self, text: bytes) -> Sequence[int]:
        """llguidance splits only forced text into tokens, and it forces none."""
        return []
