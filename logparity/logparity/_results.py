"""What `choose`, `decide` and `score` return, and how it is read from a reply."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from logparity._reports import notebook
from logparity_contract.entries import Json, log_of_sum
from logparity_contract.questions import choice_labels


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
    - `reasoning`, `reasoning_cut`: with `think`, the first thought, and whether any had to be closed
    """

    model: str
    options: tuple[Option, ...]
    best: Option
    healed: str
    inexact: tuple[str, ...]
    top_logprobs: tuple[Token, ...] = ()
    reasoning: str | None = None
    reasoning_cut: bool = False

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
class Decision:
    """The answer to one question. A notebook shows it as bars.

    - `answer`: the likeliest of True and False, of the choices, or of the levels' labels
    - `probabilities`: of each of those
    - `confidence`: from 0 for an even spread to 1 for certainty
    - `score`: for levels, the expected place, counted from 0
    - `mass`: how much of the model's probability the options hold together. If it is little, it expects other words.
    - `flips`: the share of the orders of the choices in which another one won
    - `calibration`: the digest of the one that was applied
    - `reasoning`, `reasoning_cut`, `inexact`: as in `Choices`
    """

    model: str
    name: str | None
    answer: str | bool
    probabilities: dict[str | bool, float]
    confidence: float
    score: float | None
    mass: float
    flips: float
    calibration: str | None
    reasoning: str | None
    reasoning_cut: bool
    inexact: tuple[str, ...]

    @property
    def probability(self) -> float:
        """Of True, for a question of yes or no. Otherwise that of the answer."""
        return self.probabilities[True if self.probabilities.keys() == {True, False} else self.answer]

    def _repr_html_(self) -> str:
        labels = choice_labels(list(self.probabilities))
        chances = dict(zip(labels, self.probabilities.values(), strict=True))
        return notebook.bars(chances, self.mass, self.model, self.inexact)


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
        reasoning=reply.get("reasoning"),
        reasoning_cut=reply.get("reasoning_cut", False),
    )


def read_decisions(reply: Json) -> list[Decision]:
    inexact = tuple(reply.get("logparity", {}).get("inexact", ()))
    return [_decision(answer, reply["model"], inexact) for answer in reply["answers"]]


def _decision(answer: Json, model: str, inexact: tuple[str, ...]) -> Decision:
    chances: dict[str | bool, float] = {}
    if answer["type"] == "predicate":
        chances = {True: answer["probability"], False: 1 - answer["probability"]}
    for listed in answer.get("probabilities", ()):
        key = listed.get("label", listed["value"])
        chances[key] = chances.get(key, 0) + listed["probability"]
    return Decision(
        model=model,
        name=answer["name"],
        answer=answer.get("choice", max(chances, key=chances.__getitem__)),
        probabilities=chances,
        confidence=answer["confidence"] if "confidence" in answer else abs(chances[True] - chances[False]),
        score=answer.get("score"),
        mass=answer["label_mass"],
        flips=answer["flips"],
        calibration=answer["calibration"],
        reasoning=answer.get("reasoning"),
        reasoning_cut=answer.get("reasoning_cut", False),
        inexact=inexact,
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
