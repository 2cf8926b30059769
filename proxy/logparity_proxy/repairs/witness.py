"""Holds further calls against what the generating pass showed of the same positions (F6).

Temperature stretches the distances between tokens, and truncation and grammars drop tokens. None of them changes the
order. So apart from the tokens that a bias or a penalty moves, the distances must be those of the raw values.
"""

import statistics
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from itertools import islice

from logparity_contract.backend import Model
from logparity_contract.caller import Caller
from logparity_contract.entries import NOISE, Entry
from logparity_proxy.planning.plan import WITNESSES, Distortion

_POSITIONS, _TRIED = 16, 64  # of each window
_LISTED = 3
_UNDERFLOW = -60  # below it, a logarithm of float32 probabilities has lost its digits
_MEAN_GAP, _FOR_A_MEAN = 0.3, 8
# A mixture of experts can route a token otherwise in the second pass, which moves its values far, but seldom.
_SURE_GAP, _SURE_COUNT = 10, 3


class ClosingCheck:
    """For calls that show too little to be compared. After them, a choice's first tokens are scored again."""

    def __init__(
        self, model: Model, caller: Caller, distortion: Distortion, have_changed: Callable[[], Awaitable[bool]]
    ) -> None:
        self._model = model
        self._caller = caller
        self._distortion = distortion
        self._have_changed = have_changed
        self._shown: dict[int, Entry] = {}  # by position

    def see(self, entries: Sequence[Entry], first_position: int) -> None:
        for position, entry in enumerate(entries[: _SURE_COUNT - len(self._shown)], first_position):
            self._shown[position] = Entry(entry.id, entry.logprob, entry.top)

    async def run(self, tokens: Sequence[int]) -> None:
        scoring = self._model.profile.scoring
        longest = (scoring and scoring.longest) or len(tokens)
        if not (positions := [position for position in self._shown if position < longest]):
            return
        scored = await self._model.driver.rescore(tokens, positions, WITNESSES, self._caller)
        shown = [self._shown[position] for position in positions]
        if await shows_other_weights(shown, scored, self._distortion, tokens, positions, self._have_changed):
            self._caller.miss_one_model()


async def shows_other_weights(
    shown: Sequence[Entry],
    scored: Sequence[Entry],
    distortion: Distortion,
    tokens: Sequence[int],
    positions: Sequence[int],
    have_changed: Callable[[], Awaitable[bool]],
) -> bool:
    """The entries are for those positions. `have_changed` asks the server, where the values alone leave a doubt."""
    first_at = dict(zip(reversed(tokens), reversed(range(len(tokens))), strict=True)) if distortion.penalises else {}

    def is_unmoved(position: int, token: int) -> bool:
        return token not in distortion.biased and first_at.get(token, position) >= position

    # From the start: after an update in mid-reply, those are the ones from the old weights.
    found = (
        _gap(before, after, distortion, partial(is_unmoved, position))
        for before, after, position in islice(zip(shown, scored, positions, strict=True), _TRIED)
    )
    gaps = list(islice((gap for gap in found if gap is not None), _POSITIONS))
    large = [gap for gap in gaps if gap > NOISE]
    if not large and (len(gaps) < _FOR_A_MEAN or statistics.fmean(gaps) <= _MEAN_GAP):
        return False
    return max(gaps) > _SURE_GAP or len(large) >= max(_SURE_COUNT, len(gaps) / 2) or await have_changed()


def _gap(shown: Entry, raw: Entry, distortion: Distortion, is_unmoved: Callable[[int], bool]) -> float | None:
    """By how many nats the two contradict each other. None if they cannot be compared."""
    before = {token: value for token, value in shown.values.items() if value > _UNDERFLOW and is_unmoved(token)}
    after = raw.values
    anchor = next((token for token in before if token in after), None)
    if anchor is None:
        return None

    def as_raw(value: float) -> list[float]:
        """The least and the most that a shown value can stand for."""
        return sorted(after[anchor] + (value - before[anchor]) * stretch for stretch in distortion.stretch)

    gaps = []
    for token, value in before.items():
        least, most = as_raw(value)
        if token == anchor:
            continue
        if token in after:
            gaps += [least - after[token], after[token] - most]
        elif raw.top:
            gaps.append(least - raw.top.logprobs[-1])
    if shown.top and not distortion.masks:
        _, ceiling = as_raw(max(shown.top.logprobs[-1], _UNDERFLOW))
        gaps += [value - ceiling for token, value in raw.top[:_LISTED] if token not in before and is_unmoved(token)]
    return max(0.0, *gaps) if gaps else None
