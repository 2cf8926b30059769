"""Scores many continuations of one context: siblings from one distribution, and each chain in one call."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from logparity_contract.entries import Entry
from logparity_contract.offload import all_of
from logparity_contract.prompt import shared_length


@dataclass(frozen=True, slots=True)
class Walker:
    siblings: Callable[[Sequence[int], Sequence[int]], Awaitable[list[Entry]]]  # a prefix, and tokens that may follow
    chain: Callable[[Sequence[int], range], Awaitable[list[Entry]]]  # tokens, and the positions to score
    at_once: int

    async def score(self, context: Sequence[int], branches: Sequence[Sequence[int]]) -> list[list[Entry]]:
        """A level at a time, so that a server's cache holds each prefix before the calls that extend it."""
        entries: list[list[Entry]] = [[] for _ in branches]
        groups = [list(range(len(branches)))]
        while groups:
            steps = await all_of((self._advance(context, branches, entries, group) for group in groups), self.at_once)
            groups = [group for following in steps for group in following]
        return entries

    async def _advance(
        self, context: Sequence[int], branches: Sequence[Sequence[int]], entries: list[list[Entry]], group: list[int]
    ) -> list[list[int]]:
        """Scores the next tokens of branches that agree so far, and returns the groups that are left."""
        leader, depth = branches[group[0]], len(entries[group[0]])
        agreed = min(shared_length(leader, branches[member]) for member in group)
        if agreed > depth:
            tokens = [*context, *leader[:agreed]]
            chain = await self.chain(tokens, range(len(context) + depth, len(tokens)))
            for member in group:
                entries[member] += chain
            following = [group]
        else:
            by_token = defaultdict(list)
            for member in group:
                by_token[branches[member][depth]].append(member)
            for entry in await self.siblings([*context, *leader[:depth]], list(by_token)):
                for member in by_token[entry.id]:
                    entries[member].append(entry)
            following = list(by_token.values())
        unfinished = ([m for m in members if len(entries[m]) < len(branches[m])] for members in following)
        return [members for members in unfinished if members]
