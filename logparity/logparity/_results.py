"""What the client returns, and how it is read from a reply."""

import math
from dataclasses import dataclass
from typing import Any


class LogparityError(Exception):
    """The proxy refused or failed a request. `status` is None if it could not be reached."""

    def __init__(self, message: str, *, status: int | None = None, code: str | None = None, param: str | None = None):
        super().__init__(message)
        self.message = message
        self.status = status
        self.code = code
        self.param = param


def may_pass(error: LogparityError) -> bool:
    """Whether the same request may well succeed later."""
    return error.status is None or error.status in (408, 429) or error.status >= 500


@dataclass(frozen=True, kw_only=True)
class Token:
    id: int
    text: str  # with `\xNN` escapes if the token is a piece of a character
    logprob: float | None  # None for a text's first token, which nothing predicts


@dataclass(frozen=True, kw_only=True)
class Option:
    index: int
    text: str
    probability: float
    logprob: float
    healed_logprob: float
    greedy: bool
    tokens: tuple[Token, ...]
    counted_logprob: float = math.nan  # what `probability` is made from
    uncounted: float = 0.0  # the most that other spellings of the terminator could add to its exponential


@dataclass(frozen=True, kw_only=True)
class Choices:
    model: str
    options: tuple[Option, ...]  # in the order given
    best: Option
    healed: str
    inexact: tuple[str, ...]  # the clauses missed, if the proxy runs with `--on-inexact mark`

    @property
    def probabilities(self) -> dict[str, float]:
        return {option.text: option.probability for option in self.options}


@dataclass(frozen=True, kw_only=True)
class Score:
    model: str
    tokens: tuple[Token, ...]
    inexact: tuple[str, ...]

    @property
    def logprob(self) -> float:
        """Of all tokens but the first. NaN if an inexact reply lacks a value."""
        return math.fsum(math.nan if token.logprob is None else token.logprob for token in self.tokens[1:])

    @property
    def perplexity(self) -> float:
        """NaN for a text of one token."""
        return math.exp(-self.logprob / (len(self.tokens) - 1)) if len(self.tokens) > 1 else math.nan


def read_choices(reply: dict[str, Any]) -> Choices:
    options = tuple(
        Option(
            **{name: option[name] for name in ("index", "text", "probability", "logprob", "healed_logprob", "greedy")},
            counted_logprob=option.get("counted_logprob", option["logprob"]),
            uncounted=option.get("uncounted", 0.0),
            tokens=tuple(Token(id=t["id"], text=t["token"], logprob=t["logprob"]) for t in option["tokens"]),
        )
        for option in reply["options"]
    )
    best = options[reply["best"]]
    return Choices(model=reply["model"], options=options, best=best, healed=reply["healed"], inexact=_inexact(reply))


def read_score(reply: dict[str, Any], ids: list[int]) -> Score:
    listed = reply["choices"][0]["logprobs"]
    columns = zip(ids, listed["tokens"], listed["token_logprobs"], strict=True)
    tokens = (Token(id=token, text=_without_prefix(text), logprob=value) for token, text, value in columns)
    return Score(model=reply["model"], tokens=tuple(tokens), inexact=_inexact(reply))


def _without_prefix(text: str) -> str:
    return text.removeprefix("bytes:") if "\\x" in text else text


def _inexact(reply: dict[str, Any]) -> tuple[str, ...]:
    return tuple(reply.get("logparity", {}).get("inexact", ()))
