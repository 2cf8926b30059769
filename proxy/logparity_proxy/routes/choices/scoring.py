"""Scores each option's tokens, and turns the sums into probabilities (S3 to S5)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from logparity_contract.backend import Caller, Model
from logparity_contract.clauses import Clause
from logparity_contract.entries import Entry, check_entries
from logparity_contract.errors import Unsupported
from logparity_proxy.config import Policy
from logparity_proxy.planning import budget
from logparity_proxy.routes.choices.healing import Split
from logparity_proxy.routes.choices.request import ChoicesRequest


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


async def score_split(split: Split, model: Model, caller: Caller, policy: Policy) -> list[Scored]:
    scoring, context = model.profile.scoring, len(split.context)
    assert scoring is not None
    own = sum(map(len, split.branches))
    passes = 1 if scoring.reuses_prefix else sum(len(branch) > 1 for branch in split.branches) + 1
    budget.check_totals(own - len(split.branches) if scoring.steps else 1, context * passes + own, policy)
    if scoring.longest is not None and context + max(map(len, split.branches)) > scoring.longest:
        raise Unsupported(
            Clause.S1, f"The backend scores at most {scoring.longest} tokens", "Shorten it", param="prompt"
        )
    branches = await model.driver.score_branches(split.context, split.branches, 1, caller)
    caller.check_same_weights()
    for index, entries in enumerate(branches):
        check_entries(entries)
        # No reply is near enough to be marked: without one option's value, no probability is known.
        if not all(entry.logprob is not None for entry in entries):
            problem = f"The backend gave no value for a token of option {index}"
            raise Unsupported(Clause.S3, problem, model.profile.remedy(Clause.S1), param="options")
        if not all(entry.top for entry in entries):
            caller.miss(Unsupported(Clause.S5, "The backend hid a most likely token", model.profile.remedy(Clause.S1)))
    return [Scored(entries[:skip], entries[skip:]) for entries, skip in zip(branches, split.in_prompt, strict=True)]


def probabilities(
    request: ChoicesRequest, split: Split, scored: Sequence[Scored], baseline: Sequence[Scored]
) -> list[float]:
    scores = _normalized(request, split, scored, baseline)
    peak = max(scores)
    weights = [math.exp(score - peak) for score in scores]
    total = math.fsum(weights)
    return [weight / total for weight in weights]


def _normalized(
    request: ChoicesRequest, split: Split, scored: Sequence[Scored], baseline: Sequence[Scored]
) -> list[float]:
    match request.normalize:
        case "tokens":
            return [option.healed_logprob + _total(option.own) / len(option.own) for option in scored]
        case "bytes":
            sizes = (len(split.healed) + len((text + request.terminator).encode()) for text in request.options)
            return [option.logprob / size for option, size in zip(scored, sizes, strict=True)]
        case "unconditional":
            return [option.logprob - alone.logprob for option, alone in zip(scored, baseline, strict=True)]
    return [option.logprob for option in scored]
