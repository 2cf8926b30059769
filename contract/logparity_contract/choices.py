"""Choice scoring: the request, where the prompt ends and an option begins, and the scores (S1 to S5)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from logparity_contract.entries import Entry, Json
from logparity_contract.errors import InvalidRequest, quoted
from logparity_contract.prompt import shared_length
from logparity_contract.requests import Shape
from logparity_contract.vocabulary import Vocabulary

MAX_OPTIONS = 1024
Normalization = Literal["none", "tokens", "bytes", "unconditional"]


class ChoicesRequest(Shape):
    model: str | None = None
    prompt: str | None = None
    messages: list[Json] | None = None
    options: list[Annotated[str, Field(min_length=1)]] = Field(min_length=1, max_length=MAX_OPTIONS)
    terminator: str = ""
    normalize: Normalization = "none"
    baseline_prompt: str | None = None
    tools: list[Json] | None = None
    chat_template_kwargs: Json | None = None
    cache_salt: str | None = None
    user: str | None = None

    @model_validator(mode="after")
    def _fields_agree(self) -> Self:
        # No server sees this request, so a field that we do not know would do nothing (F1).
        for name in self.model_extra or ():
            raise InvalidRequest(name, "is not a field of this route")
        if (self.prompt is None) == (self.messages is None):
            raise InvalidRequest("prompt", "give either `prompt` or `messages`")
        for name in ("tools", "chat_template_kwargs"):
            if getattr(self, name) is not None and self.messages is None:
                raise InvalidRequest(name, "needs `messages`")
        if (self.normalize == "unconditional") != (self.baseline_prompt is not None):
            raise InvalidRequest("baseline_prompt", 'goes together with `normalize: "unconditional"`')
        if len(set(self.options)) < len(self.options):
            repeated = next(option for option in self.options if self.options.count(option) > 1)
            raise InvalidRequest("options", f"{quoted(repeated)} is listed twice")
        return self


@dataclass(frozen=True, slots=True)
class Split:
    """Each option's tokens, as a context that all share and a branch of its own."""

    context: Sequence[int]
    branches: list[Sequence[int]]
    healed: bytes  # the prompt after the context
    in_prompt: list[int]  # how many of each branch's first tokens lie wholly in the prompt
    prompt_tokens: int

    @classmethod
    def of(
        cls,
        text: str,
        prompt: Sequence[int],
        wholes: Sequence[Sequence[int]],
        start: int | None,
        vocabulary: Vocabulary,
    ) -> Self:
        """`wholes` are the tokens of the prompt with each option; `start` is the model's start token."""
        shared = min(shared_length(prompt, whole) for whole in wholes)
        if not shared and start is None:
            raise InvalidRequest("prompt", "has no token before the options, and the model has no start token")
        context = prompt[:shared] if shared or start is None else [start]
        branches = [whole[shared:] for whole in wholes]
        rest = b"".join(map(vocabulary.literal, prompt[shared:]))
        in_prompt = [
            sum(end <= len(rest) for end in accumulate(len(vocabulary.literal(t)) for t in b)) for b in branches
        ]
        for index, branch in enumerate(branches):
            if in_prompt[index] == len(branch):
                raise InvalidRequest(f"options[{index}]", "adds no token to the prompt")
        has_dummy_space = vocabulary.dummy_space and not text.encode().endswith(rest)
        return cls(context, branches, rest.removeprefix(b" ") if has_dummy_space else rest, in_prompt, len(prompt))


@dataclass(frozen=True, slots=True)
class Scored:
    healed: list[Entry]  # wholly in the prompt
    own: list[Entry]

    @property
    def healed_logprob(self) -> float:
        return _total(self.healed)

    @property
    def logprob(self) -> float:
        return self.healed_logprob + _total(self.own)

    @property
    def greedy(self) -> bool:
        return all(entry.top and _total([entry]) >= entry.top[0][1] for entry in (*self.healed, *self.own))


def _total(entries: Sequence[Entry]) -> float:
    return math.fsum(-math.inf if entry.logprob is None else entry.logprob for entry in entries)


def scores(request: ChoicesRequest, split: Split, scored: Sequence[Scored], baseline: Sequence[Scored]) -> list[float]:
    match request.normalize:
        case "tokens":
            return [option.healed_logprob + _total(option.own) / len(option.own) for option in scored]
        case "bytes":
            sizes = (len(split.healed) + len((text + request.terminator).encode()) for text in request.options)
            return [option.logprob / size for option, size in zip(scored, sizes, strict=True)]
        case "unconditional":
            return [option.logprob - alone.logprob for option, alone in zip(scored, baseline, strict=True)]
    return [option.logprob for option in scored]


def softmax(values: Sequence[float]) -> list[float]:
    peak = max(values)
    weights = [math.exp(value - peak) for value in values]
    total = math.fsum(weights)
    return [weight / total for weight in weights]
