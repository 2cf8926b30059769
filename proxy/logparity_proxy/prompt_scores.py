"""Scores each prompt of a request once, and a prefix that several prompts share once for all of them."""

import asyncio
from collections.abc import Sequence
from itertools import pairwise

from logparity_contract.backend import Caller, Model
from logparity_contract.clauses import Clause
from logparity_contract.entries import Entry
from logparity_contract.prompt import Prompt, shared_length
from logparity_contract.requests import GenerationRequest
from logparity_proxy import rescoring
from logparity_proxy.invariants import check_entries
from logparity_proxy.planning import Plan

_LONGEST_LINE = 32  # of prompts that each wait for the one before


class PromptScores:
    """One prompt's entries. Unless `apart`, the generating pass gives them."""

    def __init__(self, request: GenerationRequest, plan: Plan, model: Model, caller: Caller) -> None:
        self.apart = plan.scores_prompt_apart
        self.depth = 0
        self._clause = Clause.L3 if request.prompt_logprobs is None else Clause.C5
        self._count = plan.prompt_alternatives or 0
        self._model = model
        self._caller = caller
        self._leader: tuple[PromptScores, Sequence[int], int] | None = None
        self._entries: list[Entry] | None = None
        self._lock = asyncio.Lock()

    def follow(self, leader: "PromptScores", leader_ids: Sequence[int], shared: int) -> None:
        self.apart = leader.apart = True
        self.depth = leader.depth + 1
        self._leader = leader, leader_ids, shared

    async def entries(self, ids: Sequence[int]) -> list[Entry]:
        async with self._lock:
            if self._entries is None:
                known = [Entry(ids[0])]
                if self._leader is not None:
                    leader, leader_ids, shared = self._leader
                    known = (await leader.entries(leader_ids))[:shared]
                positions = range(len(known), len(ids))
                scored = await rescoring.score(self._model, ids, positions, self._count, self._caller, self._clause)
                self._entries = self.checked([*known, *scored])
            return self._entries

    def checked(self, entries: list[Entry]) -> list[Entry]:
        check_entries(entries)
        rescoring.check_complete(entries[1:], self._count, self._model, self._caller, self._clause)
        return entries


def scores_for(
    request: GenerationRequest, plan: Plan, model: Model, caller: Caller, prompts: Sequence[Prompt | None]
) -> list[PromptScores]:
    scores = [PromptScores(request, plan, model, caller) for _ in prompts]
    scoring = model.profile.scoring
    if plan.prompt_alternatives is None or len(prompts) < 2 or scoring is None or scoring.batches_prefixes:
        return scores
    ids = [list(prompt.ids) if prompt else [] for prompt in prompts]
    order = sorted(range(len(ids)), key=ids.__getitem__)
    line = [(order[0], 0)]  # a prompt, and how much of it an earlier one has; each adds to the one before
    for before, index in pairwise(order):
        shared = shared_length(ids[before], ids[index])
        while len(line) > 1 and line[-1][1] >= shared:
            line.pop()
        leader = line[-1][0]
        if (
            2 * model.driver.scoring_cost(len(ids[index]), shared, scoring) <= len(ids[index])
            and scores[leader].depth < _LONGEST_LINE
        ):
            scores[index].follow(scores[leader], ids[leader], shared)
            line.append((index, shared))
        else:
            line = [(index, 0)]
    return scores
