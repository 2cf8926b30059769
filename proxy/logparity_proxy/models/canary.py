"""One tiny request whose answer shows what the values of generated tokens mean just now.

It asks for one token at a low temperature and a tiny `top_p`. If truncation shows, a single alternative is left. If
the temperature shows, the alternatives lie twice as far apart as the greedy ones, which are raw on every server.
Neither noise nor other weights can fake either sign.
"""

import math
import statistics
from contextlib import aclosing
from enum import Enum, auto
from typing import Self

from logparity_contract.backend import Detail, Job, Model
from logparity_contract.caller import Caller
from logparity_contract.entries import NO_ALTERNATIVES, Alternatives, check_entries
from logparity_contract.errors import ApiError
from logparity_contract.prompt import Prompt
from logparity_contract.sampling import NEUTRAL_SAMPLING, SamplingSetting

_TEXT = "The next word is"
_TEMPERATURE = 0.5
_FEWEST = 3  # alternatives; truncation leaves two where they tie
_STEADY = 0.15  # a spread that moves by a greater share is held against new greedy values
_COMPARED, _SAME_WEIGHTS = 5, 0.1  # the best tokens, and their mean difference; bfloat16 gives about half of it
# Without a disagreement among these many readings in a row, all replicas count as alike.
_AFTER_A_CHANGE, _AFTER_A_SPLIT = 16, 64


class Reading(Enum):
    RAW = auto()
    TEMPERED = auto()
    TRUNCATED = auto()
    REJECTED = auto()  # or answered with something that is no logprobs


class Canary:
    def __init__(self, model: Model, prompt: Prompt, greedy: Alternatives) -> None:
        self.greedy = greedy
        self._model = model
        self._prompt = prompt
        self._spread: float | None = None

    @classmethod
    async def prepare(cls, model: Model, caller: Caller) -> Self | None:
        """None where the server gives too few values to tell anything."""
        logprobs = model.profile.logprobs
        if not (logprobs.views and logprobs.max_alternatives >= _FEWEST and model.profile.routes.completes):
            return None
        try:
            prompt = await model.driver.encode(_TEXT, caller)
            greedy = await next_alternatives(model, prompt, {"temperature": 0}, caller)
        except ApiError as error:
            if error.is_inconclusive:
                raise
            return None
        return cls(model, prompt, greedy) if len(greedy) >= _FEWEST and _spread(greedy) > 0 else None

    async def read(self, caller: Caller) -> Reading | None:
        """None if the answer shows nothing, as when the server is busy."""
        try:
            top = await next_alternatives(
                self._model, self._prompt, {"temperature": _TEMPERATURE, "top_p": 1e-5}, caller
            )
            if len(top) < _FEWEST:
                return Reading.TRUNCATED
            if not math.isclose(_spread(top), self._spread or _spread(top), rel_tol=_STEADY):
                self.greedy = await self._greedy(caller) or self.greedy
        except ApiError as error:
            return (
                Reading.REJECTED if not error.is_inconclusive and (error.status == 400 or error.is_suspicious) else None
            )
        self._spread = _spread(top)
        return Reading.TEMPERED if self._spread > _spread(self.greedy) / math.sqrt(_TEMPERATURE) else Reading.RAW

    def fits_profile(self, reading: Reading) -> bool:
        view = self._model.profile.logprobs.views[0]
        if reading is Reading.REJECTED:
            return SamplingSetting.TOP_P in view.unsure
        shown = {SamplingSetting.TOP_P: reading is Reading.TRUNCATED}
        if reading is not Reading.TRUNCATED:
            shown[SamplingSetting.TEMPERATURE] = reading is Reading.TEMPERED
        return all(name in view.unsure or (name in view.shows) == is_so for name, is_so in shown.items())

    async def has_weights_of(self, greedy: Alternatives, caller: Caller) -> bool:
        self.greedy = (latest := await self._greedy(caller)) or self.greedy
        now = dict(latest)
        gaps = [abs(value - now.get(token, -math.inf)) for token, value in greedy[:_COMPARED]]
        return statistics.fmean(gaps) <= _SAME_WEIGHTS

    async def _greedy(self, caller: Caller) -> Alternatives:
        return await next_alternatives(self._model, self._prompt, {"temperature": 0}, caller)


class Agreement:
    """Follows the readings. One that differs may be the whole upstream's, or one replica's among several."""

    def __init__(self) -> None:
        self.last: Reading | None = None
        self.changes = 0
        self._streak = 0

    @property
    def is_split(self) -> bool:
        return self.changes > 1

    @property
    def is_reached(self) -> bool:
        return not self.changes or self._streak >= (_AFTER_A_SPLIT if self.is_split else _AFTER_A_CHANGE)

    def note(self, reading: Reading) -> None:
        if self.last not in (None, reading):
            self.changes += 1
            self._streak = 0
        self.last = reading
        self._streak += 1

    def split(self) -> None:
        self.changes += 2


async def next_alternatives(model: Model, prompt: Prompt, sampling: dict[str, float], caller: Caller) -> Alternatives:
    """Those of one generated token."""
    fields = {**NEUTRAL_SAMPLING, **caller.identity, **sampling, "max_tokens": 1}
    job = Job(fields=fields, alternatives=model.profile.logprobs.usual_alternatives, detail=Detail.TOKENS)
    async with aclosing(model.driver.generate(prompt, job, caller)) as chunks:
        entries = [entry async for chunk in chunks for entry in chunk.entries]
    check_entries(entries)
    return entries[0].top if entries else NO_ALTERNATIVES


def _spread(top: Alternatives) -> float:
    return top.logprobs[0] - top.logprobs[-1]
