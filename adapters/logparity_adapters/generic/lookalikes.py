"""Tells apart the tokens that llama-cpp-python spells alike.

It spells a special token as nothing, and leaves out the bytes of a token that are no whole character. So " " is a
space, or a space and the start of an emoji. Tokens that are spelled alike also share one key in a list.

Its values ignore `logit_bias`, so a bias can put questions to it: a forced token shows its own value, and of two
raised tokens the more likely one is picked. A piece of a character is never raised, since the server writes on past
`max_tokens` until the character is whole.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from logparity_adapters.common.next_tokens import Row
from logparity_contract.entries import Json
from logparity_contract.vocabulary import Vocabulary

_FORCE = 200.0
_LEAST_NOISE, _NOISE_FACTOR = 1e-3, 4
FEWEST_LISTED = 3  # from which to measure the noise


@dataclass(frozen=True, slots=True)
class Position:
    """As the server lists it. The pick is added to the list's end, unless its spelling is there."""

    spelled: str
    logprob: float
    top: Mapping[str, float]

    @classmethod
    def all_in(cls, logprobs: Json) -> list[Self]:
        if "tokens" in logprobs:
            columns = zip(logprobs["tokens"], logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True)
        else:
            columns = zip(*_columns(logprobs["content"]), strict=True)
        return [cls(spelled, float(value), dict(top)) for spelled, value, top in columns]


def _columns(entries: list[Json]) -> tuple[list[str], list[float], list[Json]]:
    lists = [{other["token"]: other["logprob"] for other in entry["top_logprobs"]} for entry in entries]
    return [entry["token"] for entry in entries], [entry["logprob"] for entry in entries], lists


# One greedy token after a prefix, under a bias, with a list of some length. It is empty if the pick ended the reply,
# and None if no text gives the prefix.
Step = Callable[[Sequence[int], Mapping[int, float], int], Awaitable[list[Position] | None]]


class Spellings:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._shared = {""}
        self._pieces: set[int] = set()
        for token in range(vocabulary.size):
            data = vocabulary.literal(token)
            if (spelled := data.decode(errors="ignore")).encode() != data:
                self._shared.add(spelled)
                self._pieces.add(token)

    def is_piece(self, token: int) -> bool:
        return token in self._pieces

    def whole(self, spelled: str) -> int | None:
        """The token that loses nothing by this spelling."""
        return self.vocabulary.find(spelled.encode())

    def certain(self, spelled: str, logprob: float) -> int | None:
        token = None if spelled in self._shared else self.whole(spelled)
        return None if token is None or self.vocabulary.may_be_its_twin(token, logprob) else token


@dataclass(frozen=True, slots=True)
class Questions:
    """About the position after a prefix. `filler` is an ordinary token that no other is spelled like."""

    spellings: Spellings
    step: Step
    filler: int
    end_tokens: frozenset[int]

    async def forced(self, prefix: Sequence[int], token: int, count: int) -> Position | None:
        if self.spellings.is_piece(token):
            return None
        listed = await self.step(prefix, {token: _FORCE}, max(count, FEWEST_LISTED))
        own = self.spellings.vocabulary.own_bytes(token) or b""
        return listed[0] if listed and listed[0].spelled.encode() == own else None

    async def pick(self, prefix: Sequence[int], seen: Position) -> int | None:
        """Which token was picked. The whole token of its spelling was, if that has its value."""
        if (token := self.spellings.certain(seen.spelled, seen.logprob)) is not None:
            return token
        if (token := self.spellings.whole(seen.spelled)) is None:
            return None
        again = await self.forced(prefix, token, FEWEST_LISTED)
        return token if again and abs(again.logprob - seen.logprob) <= self._noise(seen, again) else None

    async def row(self, prefix: Sequence[int], seen: Position, count: int) -> Row:
        """The best `count` tokens, as far as they can be named."""
        row = [(self.spellings.certain(*pair), pair[1]) for pair in list(seen.top.items())[:count]]
        if all(token is not None for token, _ in row):
            return row
        # With a pick that is known, the list's length shows whether two tokens have fallen under one key.
        listed = await self.step(prefix, {self.filler: _FORCE}, count)
        if not listed or not _has_a_key_for_each(again := listed[0], count):
            return row
        pairs, row = list(again.top.items())[:count], []
        for spelled, value in pairs:
            token = self.spellings.certain(spelled, value)
            if token is None:
                # Only one token of this spelling is listed, so any other lies below the list's end.
                bar = min(value - self._noise(seen, again), (value + pairs[-1][1]) / 2)
                token = await self._above(prefix, self._candidates(spelled), bar, again)
            row.append((token, value))
            if token is None:
                break
        return row

    def _candidates(self, spelled: str) -> list[int]:
        if spelled:
            return [token for token in [self.spellings.whole(spelled)] if token is not None]
        return sorted(self.spellings.vocabulary.special, key=lambda token: (token not in self.end_tokens, token))

    async def _above(self, prefix: Sequence[int], tokens: list[int], bar: float, filler: Position) -> int | None:
        """The first of `tokens` whose value is above the bar. The filler is raised to the bar, and then outdone."""

        async def any_of(some: list[int]) -> bool:
            bias = dict.fromkeys(some, _FORCE) | {self.filler: _FORCE + bar - filler.logprob}
            listed = await self.step(prefix, bias, 0)
            return listed is not None and [position.spelled for position in listed] != [filler.spelled]

        if tokens and await any_of(tokens[:1]):
            return tokens[0]
        if not (rest := tokens[1:]) or not await any_of(rest):
            return None
        while len(rest) > 1:
            half = len(rest) // 2
            rest = rest[:half] if await any_of(rest[:half]) else rest[half:]
        return rest[0]

    def _noise(self, one: Position, other: Position) -> float:
        """How far one token's value may differ between two passes."""
        shared = (name for name in one.top.keys() & other.top.keys() if self.spellings.certain(name, 0) is not None)
        gap = max((abs(one.top[name] - other.top[name]) for name in shared), default=0.0)
        return max(_LEAST_NOISE, _NOISE_FACTOR * gap)


def _has_a_key_for_each(position: Position, count: int) -> bool:
    is_added = list(position.top)[-1] == position.spelled
    return len(position.top) == count + is_added
