"""What `choose` and `score` return, and how it is read from a reply."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from logparity._reports import notebook
from logparity_contract.entries import Json, log_of_sum


@dataclass(frozen=True, kw_only=True)
class Token:
    """One token.

    - `text`: with `\\xNN` escapes if the token is a piece of a character; `bytes` has those as numbers
    - `logprob`: None for a text's first token, which nothing predicts
    - `top_logprobs`: the most likely tokens in its place, best first, if they were asked for
    - `counted`: whether it counts in its text's `logprob`
    """

    id: int
    text: str
    logprob: float | None
    top_logprobs: tuple["Token", ...] = ()
    counted: bool = field(default=True, compare=False)
    bytes: tuple[int, ...] | None = field(default=None, repr=False, compare=False)


@dataclass(frozen=True, kw_only=True)
class Option:
    """One option, or a label with its `wordings`.

    - `probability`: its share among the options
    - `logprob`: the sum over its tokens, as evaluation harnesses count it
    - `counted_logprob`: what `probability` is made from; it leaves out longer options that begin with this one
    - `uncounted`: the most probability that other spellings of the terminator could add
    - `healed_logprob`: the part of `logprob` from tokens that lie wholly in the prompt
    - `greedy`: whether each of its tokens was the most likely one
    - `tokens`: its own; for a label, those of its most likely wording
    """

    index: int
    text: str
    probability: float
    logprob: float
    healed_logprob: float
    greedy: bool
    tokens: tuple[Token, ...]
    counted_logprob: float = math.nan
    uncounted: float = 0.0
    wordings: tuple["Option", ...] = ()


@dataclass(frozen=True, kw_only=True)
class Choices:
    """The `options` in the order given, and the `best` of them. A notebook shows them as bars.

    - `healed`: the end of the prompt that shares a token with the options, and was scored with them
    - `inexact`: the clauses missed, under `on_inexact="mark"`
    - `top_logprobs`: the tokens that the model expects there, if they were asked for
    """

    model: str
    options: tuple[Option, ...]
    best: Option
    healed: str
    inexact: tuple[str, ...]
    top_logprobs: tuple[Token, ...] = ()

    @property
    def probabilities(self) -> dict[str, float]:
        """By each option's text. They add up to 1."""
        return {option.text: option.probability for option in self.options}

    @property
    def mass(self) -> float:
        """How much of the model's probability the options hold together. If it is little, it expects other words."""
        return math.fsum(math.exp(option.counted_logprob) for option in self.options)

    def _repr_html_(self) -> str:
        return notebook.bars(self.probabilities, self.mass, self.model, self.inexact)


@dataclass(frozen=True, kw_only=True)
class Score:
    """The `tokens` of a text or a conversation. A notebook colours each by how little the model expected it.

    - `bits_per_byte`: unlike perplexity, it can be compared between models with different tokenizers
    - `inexact`: the clauses missed, under `on_inexact="mark"`
    """

    model: str
    tokens: tuple[Token, ...]
    inexact: tuple[str, ...]
    bits_per_byte: float = math.nan

    @property
    def logprob(self) -> float:
        """The sum over the tokens that count, which the first never does. NaN if an inexact reply lacks a value."""
        return math.fsum(math.nan if token.logprob is None else token.logprob for token in self._counted)

    @property
    def perplexity(self) -> float:
        """exp(-logprob / tokens that count). NaN for a text of one token."""
        count = len(self._counted)
        return math.exp(min(-self.logprob / count, 700)) if count else math.nan

    @property
    def _counted(self) -> list[Token]:
        return [token for token in self.tokens[1:] if token.counted]

    def _repr_html_(self) -> str:
        figures = {"model": self.model, "logprob": self.logprob, "perplexity": self.perplexity, "inexact": self.inexact}
        return notebook.tokens(map(_described, self.tokens), len(self.tokens), figures)


def _described(token: Token) -> Json:
    others = list(map(_described, token.top_logprobs))
    return {
        "token": token.text,
        "bytes": token.bytes,
        "logprob": token.logprob,
        "counted": token.counted,
        "top_logprobs": others,
    }


def _token(described: Json) -> Token:
    data, value = described.get("bytes"), described["logprob"]
    return Token(
        id=described["id"],
        text=described["token"],
        logprob=None if value is None or math.isnan(value) else value,
        top_logprobs=tuple(map(_token, described.get("top_logprobs", ()))),
        counted=described.get("counted", True),
        bytes=None if data is None else tuple(data),
    )


_OPTION_FIELDS = ("index", "text", "probability", "logprob", "healed_logprob", "greedy", "counted_logprob", "uncounted")


def read_choices(reply: Json) -> Choices:
    options = tuple(
        Option(**{name: option[name] for name in _OPTION_FIELDS}, tokens=tuple(map(_token, option["tokens"])))
        for option in reply["options"]
    )
    return Choices(
        model=reply["model"],
        options=options,
        best=options[reply["best"]],
        healed=reply["healed"],
        inexact=tuple(reply.get("logparity", {}).get("inexact", ())),
        top_logprobs=tuple(map(_token, reply.get("top_logprobs", ()))),
    )


def read_score(document: Json) -> Score:
    return Score(
        model=document["model"],
        tokens=tuple(map(_token, document["tokens"])),
        inexact=tuple(document["inexact"]),
        bits_per_byte=document["bits_per_byte"],
    )


def by_label(choices: Choices, labels: Mapping[str, Sequence[str]]) -> Choices:
    """`choices` are those of all the labels' wordings."""
    scored = {option.text: option for option in choices.options}
    options = []
    for index, (label, texts) in enumerate(labels.items()):
        wordings = tuple(scored[text] for text in texts)
        options.append(
            replace(
                max(wordings, key=lambda wording: wording.probability),
                index=index,
                text=label,
                probability=math.fsum(wording.probability for wording in wordings),
                logprob=log_of_sum([wording.logprob for wording in without_longer(wordings)]),
                counted_logprob=log_of_sum([wording.counted_logprob for wording in wordings]),
                uncounted=math.fsum(wording.uncounted for wording in wordings),
                wordings=wordings,
            )
        )
    return replace(choices, options=tuple(options), best=max(options, key=lambda option: option.probability))


def without_longer(wordings: Iterable[Option]) -> list[Option]:
    """`good job` is part of `good` already."""
    kept: list[tuple[list[int], Option]] = []
    for option in sorted(wordings, key=lambda option: len(option.tokens)):
        ids = [token.id for token in option.tokens]
        if not any(shorter and ids[: len(shorter)] == shorter for shorter, _ in kept):
            kept.append((ids, option))
    return [option for _, option in kept]
