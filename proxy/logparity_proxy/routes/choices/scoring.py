"""Scores each option's tokens, and turns the sums into probabilities (S3 to S5)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from logparity_contract.backend import Model
from logparity_contract.caller import Caller
from logparity_contract.clauses import Clause
from logparity_contract.entries import Entry, check_entries, softmax
from logparity_contract.errors import Unsupported
from logparity_contract.offload import all_of, offload, size_of_entries
from logparity_contract.vocabulary import Vocabulary
from logparity_proxy.config import Policy
from logparity_proxy.planning import budget
from logparity_proxy.planning.memory import cost_of_entries
from logparity_proxy.repairs.lists import calls_at_once
from logparity_proxy.routes.choices.healing import Split
from logparity_proxy.routes.choices.request import ChoicesRequest
from logparity_proxy.routes.choices.terminators import Ending, count_ending

_LEAST_SHARE = 2**-24  # float32 shows nothing nearer to certainty


@dataclass(frozen=True, slots=True)
class Scored:
    healed: list[Entry]  # wholly in the prompt
    own: list[Entry]
    ending: Ending
    share: float = 1.0  # what is left of it beside the options that it begins

    @property
    def entries(self) -> list[Entry]:
        return [*self.healed, *self.own]

    @property
    def counted_logprob(self) -> float:
        return _total(self.entries[: self.ending.start]) + self.ending.logprob + math.log(self.share)

    @property
    def uncounted(self) -> float:
        return math.exp(_total(self.entries[: self.ending.start])) * self.ending.uncounted

    @property
    def healed_logprob(self) -> float:
        return _total(self.healed)

    @property
    def logprob(self) -> float:
        return self.healed_logprob + _total(self.own)

    @property
    def greedy(self) -> bool:
        return all(entry.top and _total([entry]) >= entry.top[0][1] for entry in self.entries)


def _total(entries: Sequence[Entry]) -> float:
    return math.fsum(-math.inf if entry.logprob is None else entry.logprob for entry in entries)


class Cost(NamedTuple):
    calls: int
    tokens: int


def cost_of(split: Split, model: Model, *, longer_by: int = 0) -> Cost:
    """For the budgets. Options that differ only in their last token are read in one pass."""
    scoring, own = model.profile.scoring, sum(map(len, split.branches))
    assert scoring is not None
    stems = {tuple(branch[:-1]) for branch in split.branches} | {()}
    calls = max(1, sum(map(len, stems))) if scoring.steps else 1
    return Cost(calls, (len(split.context) + longer_by) * (1 if scoring.reuses_prefix else len(stems)) + own)


async def score_split(
    split: Split, model: Model, caller: Caller, policy: Policy, terminator: str = "", *, with_lists: bool = False
) -> list[Scored]:
    scoring, context = model.profile.scoring, len(split.context)
    assert scoring is not None
    own = sum(map(len, split.branches))
    budget.check_totals(*cost_of(split, model), policy)
    if scoring.longest is not None and context + max(map(len, split.branches)) > scoring.longest:
        raise Unsupported(
            Clause.S1, f"The backend scores at most {scoring.longest} tokens", "Shorten it", param="prompt"
        )
    caller.check_sound(context + max(map(len, split.branches)))
    alternatives = max(1, model.profile.logprobs.usual_alternatives) if terminator or with_lists else 1
    await caller.memory.use(cost_of_entries(own, alternatives))
    branches = await model.driver.score_branches(split.context, split.branches, alternatives, caller)
    for index, entries in enumerate(branches):
        check_entries(entries)
        # No reply is near enough to be marked: without one option's value, no probability is known.
        if not all(entry.logprob is not None for entry in entries):
            problem = f"The backend gave no value for a token of option {index}"
            raise Unsupported(Clause.S3, problem, model.profile.remedy(Clause.S1), param="options")
        if not all(entry.top for entry in entries):
            caller.miss(Unsupported(Clause.S5, "The backend hid a most likely token", model.profile.remedy(Clause.S1)))
    counting = (count_ending(terminator.encode(), split.context, entries, model, caller) for entries in branches)
    endings = await all_of(counting, calls_at_once(model)) if terminator else [Ending(len(one)) for one in branches]
    caller.check_same_weights()
    scored = [
        Scored(entries[:skip], entries[skip:], ending)
        for entries, skip, ending in zip(branches, split.in_prompt, endings, strict=True)
    ]
    return await offload(size_of_entries(own), _without_overlaps, scored, model.vocabulary)


def _without_overlaps(scored: Sequence[Scored], vocabulary: Vocabulary) -> list[Scored]:
    """Whatever begins with `10` also begins with `1`, and is credited only to the former (S5)."""
    alike: dict[tuple[int, ...], list[int]] = {}  # a template that trims may give two options the same tokens
    for index, option in enumerate(scored):
        alike.setdefault(tuple(entry.id for entry in option.entries), []).append(index)
    texts = {tokens: b"".join(map(vocabulary.literal, tokens)) for tokens in alike}
    shares = dict.fromkeys(alike, 1.0)
    shorter: list[tuple[int, ...]] = []  # those whose texts begin the present one's
    for tokens in sorted(alike, key=texts.__getitem__):
        while shorter and not texts[tokens].startswith(texts[shorter[-1]]):
            shorter.pop()
        option = scored[alike[tokens][0]]
        for other in reversed(shorter):
            ending = scored[alike[other][0]].ending
            if tokens[: ending.start] == other[: ending.start]:
                further = _total(option.entries[ending.start : option.ending.start]) + option.ending.logprob
                shares[other] -= math.exp(min(0.0, further - ending.logprob))
                break
        shorter.append(tokens)
    by_index = {index: max(shares[key], _LEAST_SHARE) / len(group) for key, group in alike.items() for index in group}
    return [replace(option, share=by_index[index]) for index, option in enumerate(scored)]


def probabilities(
    request: ChoicesRequest, split: Split, scored: Sequence[Scored], baseline: Sequence[Scored]
) -> list[float]:
    return softmax(_normalized(request, split, scored, baseline))


def _normalized(
    request: ChoicesRequest, split: Split, scored: Sequence[Scored], baseline: Sequence[Scored]
) -> list[float]:
    match request.normalize:
        case "tokens":
            return [
                option.healed_logprob + (option.counted_logprob - option.healed_logprob) / len(option.own)
                for option in scored
            ]
        case "bytes":
            sizes = (len(split.healed) + len((text + request.terminator).encode()) for text in request.options)
            return [option.counted_logprob / size for option, size in zip(scored, sizes, strict=True)]
        case "unconditional":
            pairs = zip(scored, baseline, strict=True)
            return [option.counted_logprob - alone.counted_logprob for option, alone in pairs]
    return [option.counted_logprob for option in scored]
