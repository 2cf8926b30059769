"""Names the alternatives that llama-server spells like other tokens, by having it draw the token of a chosen rank.

Under `top_k` and a huge temperature all the tokens that are left are equally likely, and one seed draws the last of
them. A whole token then comes back with its entry, and a piece of a character does not.

A control token never comes back. But a presence penalty moves the tokens of the last `repeat_last_n` positions, the
prompt's too. If a neighbour in the list changes its rank once that window takes in one more token, this token has
crossed it, and so is the one that stood beside it.
"""

from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from logparity_adapters.common.next_tokens import Row
from logparity_adapters.ollama import cut_replies
from logparity_adapters.ollama.replies import Pick
from logparity_contract.entries import Json
from logparity_contract.vocabulary import Vocabulary

# Takes Ollama's options, and gives the entry of one token drawn after a fixed prefix, if it has one.
Draw = Callable[[Json], Awaitable[Json | None]]

# The first two outputs of this Mersenne twister are both above 0.995 of their range.
_LAST_OF_ALL: Json = {"temperature": 10_000, "seed": 676}
_MARGIN = 0.25  # nats by which a token is moved past its neighbour, where the next that is spelled alike leaves room
_SMALLEST_MARGIN = 1e-3
_MOST_SUSPECTS = 3


def of_rank(rank: int) -> Json:
    """From 0."""
    return _LAST_OF_ALL | {"top_k": rank + 1}


@dataclass(frozen=True, slots=True)
class _Trial:
    """A penalty that adds `shift` to the logits of the last `window` tokens."""

    shift: float
    window: int


class Namer:
    """For the list at one position."""

    def __init__(self, pick: Pick, context: list[int], vocabulary: Vocabulary, draw: Draw) -> None:
        self._listed = pick.listed
        self._tokens = [token for token, _ in pick.row]
        self._context = context
        self._vocabulary = vocabulary
        self._draw = draw

    async def name(self, count: int, wanted: Collection[int], end_tokens: Collection[int]) -> Row:
        """The row, with its first `count` tokens and those that are `wanted` named where that can be proven."""
        likely, has_hole = {*wanted, *end_tokens}, False
        for place, other in enumerate(self._listed):
            if self._tokens[place] is not None:
                continue
            is_due = place < count and not has_hole
            if other["token"]:
                token = self._vocabulary.find(other["token"].encode())
                if token is not None and (is_due or token in wanted):
                    await self._try_whole(place, token)
            elif suspects := [token for token in self._suspects(likely) if is_due or token in wanted]:
                # Two in a row cross a neighbour together, unless the one that is nearer to it has a name.
                if self._neighbour(place) is None and _spellings(self._listed[place + 1 : place + 2]) == [""]:
                    await self._try_each(place + 1, self._suspects(likely))
                await self._try_each(place, suspects)
            has_hole |= self._tokens[place] is None
        return [(token, other["logprob"]) for token, other in zip(self._tokens, self._listed, strict=True)]

    async def _try_whole(self, place: int, token: int) -> None:
        spelled = self._listed[place]["token"]
        if token in self._tokens or "\ufffd" in spelled or (drawn := await self._draw(of_rank(place))) is None:
            return
        others = drawn.get("top_logprobs") or ()
        if drawn["token"] == spelled and place < len(others) and cut_replies.is_same(others[place], drawn):
            self._tokens[place] = token

    def _suspects(self, likely: Collection[int]) -> list[int]:
        """Only a token of the context can be moved. The `likely` ones come first, and then the latest."""
        unnamed = [token for token in self._controls if token not in self._tokens]
        return sorted(unnamed, key=lambda token: token not in likely)[:_MOST_SUSPECTS]

    async def _try_each(self, place: int, suspects: Sequence[int]) -> None:
        for token in suspects:
            if self._tokens[place] is None and token not in self._tokens:
                await self._try_silent(place, token)

    @cached_property
    def _controls(self) -> list[int]:
        return [token for token in dict.fromkeys(reversed(self._context)) if self._vocabulary.is_special(token)]

    async def _try_silent(self, place: int, token: int) -> None:
        if (found := self._neighbour(place)) is None:
            return
        neighbour, distance = found
        window = self._context[::-1].index(token) + 1
        # Where the penalty holds the neighbour too, it is the neighbour that moves.
        shift = -distance if self._tokens[neighbour] in self._context[-window:] else distance
        supposed = [token if at == place else known for at, known in enumerate(self._tokens)]
        trials = [_Trial(shift, window), _Trial(shift, window - 1)]
        ranks = [self._rank(supposed, neighbour, trial) for trial in trials]
        if abs(ranks[0] - ranks[1]) != 1:
            return
        lists = []
        for trial, rank in zip(trials, ranks, strict=True):
            drawn = await self._draw(of_rank(rank) | {"presence_penalty": -trial.shift, "repeat_last_n": trial.window})
            if drawn is None or drawn["token"] != self._listed[neighbour]["token"]:
                return
            lists.append(drawn.get("top_logprobs") or [])
        if self._only_it_can_have_crossed(place, neighbour, distance, lists):
            self._tokens[place] = token

    def _neighbour(self, place: int) -> tuple[int, float] | None:
        """A token that shows when drawn, and a shift that takes this place past it, but no other unnamed one."""
        values = [other["logprob"] for other in self._listed]
        blanks = [at for at, other in enumerate(self._listed) if not other["token"] and self._tokens[at] is None]
        seen = [at for at, other in enumerate(self._listed) if other["token"] and self._tokens[at] is not None]
        before, after = [at for at in seen if at < place], [at for at in seen if at > place]
        for neighbour in (*before[-1:], *after[:1]):
            if any(min(place, neighbour) < at < max(place, neighbour) for at in blanks):
                continue
            # Any token may lie just below the list.
            beyond = [at for at in (*blanks, len(values) - 1) if (at - place) * (place - neighbour) > 0]
            margin = min([_MARGIN, *(abs(values[at] - values[place]) / 2 for at in beyond)])
            if margin >= _SMALLEST_MARGIN and place < len(values) - 1:
                return neighbour, values[neighbour] - values[place] + (margin if neighbour < place else -margin)
        return None

    def _rank(self, tokens: Sequence[int | None], place: int, trial: _Trial) -> int:
        """Of the token at `place`, under the penalty."""
        moved = set(self._context[len(self._context) - trial.window :])
        pairs = zip(self._listed, tokens, strict=True)
        values = [other["logprob"] + trial.shift * (token in moved) for other, token in pairs]
        return sum(value > values[place] for value in values)

    def _only_it_can_have_crossed(self, place: int, neighbour: int, distance: float, lists: list[list[Json]]) -> bool:
        """By the lists of the two draws themselves, since noise may differ from call to call."""
        first, second = lists
        kept = max(place, neighbour) + 1
        if _spellings(first) != _spellings(second) or _spellings(first[:kept]) != _spellings(self._listed[:kept]):
            return False
        for shift in (distance, -distance):
            if _ahead(first, neighbour, shift) != _ahead(second, neighbour, shift):
                return False
        crossing = _ahead(first, neighbour, 0) ^ _ahead(first, neighbour, distance)
        named = {at for at in range(kept) if self._tokens[at] is not None}
        unnamed = {at for at in crossing - named if not first[at]["token"]}
        return unnamed == {place} and len(first) - 1 not in crossing


def _spellings(listed: Sequence[Json]) -> list[str]:
    return [other["token"] for other in listed]


def _ahead(listed: Sequence[Json], place: int, shift: float) -> set[int]:
    """The other places whose tokens would be ahead of this one, with `shift` added."""
    return {
        at for at, other in enumerate(listed) if at != place and other["logprob"] + shift > listed[place]["logprob"]
    }
