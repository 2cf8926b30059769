"""Adds up the ways in which a model may write a terminator (S7).

A tokenizer gives `"` one spelling, but the model mostly writes it as the start of `",` or `"}`. The lists of
alternatives show which such tokens matter. What they do not show is bounded, and reported.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from logparity_contract.backend import Model
from logparity_contract.caller import Caller
from logparity_contract.entries import Entry, check_entries, log_of_sum
from logparity_contract.vocabulary import Vocabulary

# A token that spells only the terminator's start is followed with a call, if it could add this share.
_WORTH_A_CALL, _MOST_CALLS = math.log(0.01), 4


@dataclass(frozen=True, slots=True)
class Ending:
    """Given the option's tokens before `start`."""

    start: int
    logprob: float = 0.0
    uncounted: float = 0.0  # a probability, which bounds that of the spellings that were not seen


@dataclass(frozen=True, slots=True)
class _Spelling:
    logprob: float
    tokens: Sequence[int]  # after the context
    lacking: bytes


class _Count:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.whole: list[float] = []
        self.begun: list[_Spelling] = []
        self.unlisted = 0.0
        self._vocabulary = vocabulary

    def add_next(self, so_far: _Spelling, entry: Entry, *, with_own: bool) -> None:
        """`entry` was scored after `so_far`."""
        values = entry.values
        self.unlisted += math.exp(so_far.logprob) * max(0.0, 1 - math.fsum(map(math.exp, values.values())))
        for token, value in values.items():
            piece = self._vocabulary.own_bytes(token)
            if not piece or (token == entry.id and not with_own):
                continue
            if piece.startswith(so_far.lacking):
                self.whole.append(so_far.logprob + value)
            elif so_far.lacking.startswith(piece):
                lacking = so_far.lacking.removeprefix(piece)
                self.begun.append(_Spelling(so_far.logprob + value, [*so_far.tokens, token], lacking))


async def count_ending(
    terminator: bytes, context: Sequence[int], entries: Sequence[Entry], model: Model, caller: Caller
) -> Ending:
    """`entries` are an option's, with those of the terminator as the tokenizer spells it."""
    vocabulary, tokens = model.vocabulary, [entry.id for entry in entries]
    pieces = list(map(vocabulary.literal, tokens))
    if not terminator or not b"".join(pieces).endswith(terminator):
        return Ending(len(entries))
    lengths = accumulate(map(len, reversed(pieces)))
    start = len(pieces) - next(count for count, length in enumerate(lengths, 1) if length >= len(terminator))

    count, logprob = _Count(vocabulary), 0.0
    # A special token has no other spelling.
    first_open = max([start, *(at + 1 for at, token in enumerate(tokens) if vocabulary.is_special(token))])
    for at in range(start, len(entries)):
        if at >= first_open:
            count.add_next(_Spelling(logprob, tokens[:at], b"".join(pieces[at:])), entries[at], with_own=False)
        logprob += entries[at].logprob or 0.0
    count.whole.append(logprob)

    for _ in range(_MOST_CALLS):
        best = max(count.begun, key=lambda spelling: spelling.logprob, default=None)
        if best is None or best.logprob < log_of_sum(count.whole) + _WORTH_A_CALL:
            break
        if (entry := await _next_of(best, context, model, caller)) is None:
            break
        count.begun.remove(best)
        count.add_next(best, entry, with_own=True)
    unfollowed = math.fsum(math.exp(spelling.logprob) for spelling in count.begun)
    return Ending(start, log_of_sum(count.whole), count.unlisted + unfollowed)


async def _next_of(begun: _Spelling, context: Sequence[int], model: Model, caller: Caller) -> Entry | None:
    vocabulary, profile = model.vocabulary, model.profile
    lengths = range(min(len(begun.lacking), vocabulary.longest), 0, -1)
    candidates = (vocabulary.find(begun.lacking[:length]) for length in lengths)
    token = next((token for token in candidates if token is not None), None)
    place = len(context) + len(begun.tokens)
    longest = (profile.scoring and profile.scoring.longest) or profile.context_length - 1
    if token is None or place >= longest:
        return None
    entries = await model.driver.score(
        [*context, *begun.tokens, token], [place], profile.logprobs.usual_alternatives, caller
    )
    check_entries(entries)
    return entries[0]
