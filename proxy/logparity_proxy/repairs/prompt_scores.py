"""Scores each prompt of a request once, and a prefix that several prompts share once for all of them."""

import asyncio
from collections.abc import Sequence
from itertools import pairwise

from logparity_contract.backend import Model
from logparity_contract.caller import Caller
from logparity_contract.entries import Entry, check_entries
from logparity_contract.offload import offload, size_of_entries
from logparity_contract.prompt import Prompt, shared_length
from logparity_contract.requests import GenerationRequest
from logparity_proxy.planning.memory import cost_of_entries
from logparity_proxy.planning.plan import Plan
from logparity_proxy.planning.refusals import prompt_clause
from logparity_proxy.repairs import lists, rescore

_LONGEST_LINE = 32  # of prompts that each wait for the one before


class PromptScores:
    """One prompt's entries. Unless `apart`, the generating pass gives them."""

    def __init__(self, request: GenerationRequest, plan: Plan, model: Model, caller: Caller) -> None:
        self.apart = plan.scores_prompt_apart
        self.depth = 0
        self._clause, _ = prompt_clause(request)
        self._count = plan.prompt_values.alternatives if plan.prompt_values else 0
        self._fewest = min(self._count, request.prompt_alternatives or 0)
        self._is_ranked = plan.prompt_values is not None and plan.prompt_values.ranked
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
                self._entries = await self.checked([*known, *await self._score(ids, range(len(known), len(ids)))])
            return self._entries

    async def _score(self, ids: Sequence[int], positions: range) -> list[Entry]:
        if not positions:
            return []
        rescore.check_length(self._model, positions, self._clause)
        score = self._model.driver.score_with_ranks if self._is_ranked else self._model.driver.score
        return await score(ids, positions, self._count, self._caller)

    async def checked(self, entries: list[Entry]) -> list[Entry]:
        await self._caller.memory.use(cost_of_entries(len(entries), self._count))
        await offload(size_of_entries(len(entries), 1), check_entries, entries)
        rescore.check_complete(entries[1:], self._fewest, self._model, self._caller, self._clause)
        scoring = self._model.profile.scoring
        if self._is_ranked and scoring is not None and scoring.finds_ranks:
            await lists.find_ranks(self._model, entries, self._caller)
        return entries


def scores_for(
    request: GenerationRequest, plan: Plan, model: Model, caller: Caller, prompts: Sequence[Prompt | None]
) -> list[PromptScores]:
    scores = [PromptScores(request, plan, model, caller) for _ in prompts]
    scoring = model.profile.scoring
    if plan.prompt_values is None or len(prompts) < 2 or scoring is None or scoring.batches_prefixes:
        return scores
    if plan.prompt_values.ranked and not scoring.reuses_prefix:  # the steps that would save tokens give no ranks
        return scores
    ids = [list(prompt.ids) if prompt else [] for prompt in prompts]
    order = sorted(range(len(ids)), key=ids.__getitem__)
    line = [(order[0], 0)]  # a prompt, and how much of it an earlier one has; each adds to the one before
    for before, index in pairwise(order):
        shared = shared_length(ids[before], ids[index])
        while len(line) > 1 and line[-1][1] >= shared:
            line.pop()
        leader = line[-1][0]
        saves_half = 2 * model.driver.scoring_cost(len(ids[index]), shared, scoring) <= len(ids[index])
        if saves_half and scores[leader].depth < _LONGEST_LINE:
            scores[index].follow(scores[leader], ids[leader], shared)
            line.append((index, shared))
        else:
            line = [(index, 0)]
    return scores
