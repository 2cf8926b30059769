"""Says what a sampler's logprobs mean: the simplest of raw, tempered and truncated that fits, in place or shifted."""

import math
import random
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace

from logparity._measuring.samplers import Search, Settings, error_of
from logparity._measuring.side import Scored
from logparity_contract.entries import Json

_SURE = math.log(0.95)  # where the best token is likelier than this, all meanings give about the same
_FEWEST, _SAMPLE = 20, 500
_EXACT = 1e-3  # a mean error that float32 explains
_MOST_ERROR = 0.1  # bfloat16 stays well below it
_GAIN = 2  # how many times smaller a meaning's error must be than a simpler one's
_OUTLIER = 0.5


@dataclass(frozen=True, slots=True)
class _Token:
    scored: Scored
    reported: dict[int, float]  # by shift: the file's value so many places after the token's own


@dataclass(frozen=True, slots=True, kw_only=True)
class _Fit:
    meaning: str
    shift: int
    temperature: float | None = None
    temperature_range: tuple[float, float] | None = None
    error: float
    outlier_share: float
    settings: Settings

    def described(self) -> Json:
        return {name: value for name, value in asdict(self).items() if name != "settings"}


class Diagnosis:
    """Holds a fixed, even sample of the tokens that the model is not sure of."""

    def __init__(self, vocabulary_size: int) -> None:
        self._vocabulary_size = vocabulary_size
        self._sample: list[_Token] = []
        self._seen = 0
        self._chance = random.Random(0)

    def add(self, scored: Sequence[Scored], values: Sequence[float | None]) -> None:
        for at, token in enumerate(scored):
            if token.top[token.best] > _SURE:
                continue
            near = {shift: values[at + shift] for shift in (0, 1, -1) if 0 <= at + shift < len(values)}
            held = _Token(token, {shift: value for shift, value in near.items() if value is not None})
            self._seen += 1
            if len(self._sample) < _SAMPLE:
                self._sample.append(held)
            elif (place := self._chance.randrange(self._seen)) < _SAMPLE:
                self._sample[place] = held

    def describe(self) -> tuple[Json, Settings | None]:
        """With the sampler's settings, if the values are in their places and are not raw."""
        tried: list[_Fit] = []
        settings = None
        for shift in (0, 1, -1):
            pairs = [(token.scored, token.reported[shift]) for token in self._sample if shift in token.reported]
            if len(pairs) < _FEWEST:
                continue
            fits = self._fits(shift, pairs)
            chosen = _simplest(fits)
            tried += [chosen] if shift else fits
            if chosen.error <= _MOST_ERROR:
                settings = None if shift or chosen.meaning == "raw" else chosen.settings
                found = chosen.described() | {
                    "meaning": "shifted" if shift else chosen.meaning,
                    "unshifted": chosen.meaning,
                }
                break
        else:
            found = dict.fromkeys([*(field.name for field in fields(_Fit) if field.name != "settings"), "unshifted"])
            found["meaning"] = "unknown" if tried else "undecided"
        return found | {"tokens": len(self._sample), "fits": [fit.described() for fit in tried]}, settings

    def _fits(self, shift: int, pairs: list[tuple[Scored, float]]) -> list[_Fit]:
        """From the simplest meaning on, until one is exact."""
        search = Search(pairs, self._vocabulary_size)

        def fit(meaning: str, settings: Settings, ends: tuple[float, float] | None = None) -> _Fit:
            misses = [abs(value - one.logprob) for one, value in pairs] if meaning == "raw" else search.misses(settings)
            return _Fit(
                meaning=meaning,
                shift=shift,
                temperature=ends and _middle(ends),
                temperature_range=ends,
                error=error_of(misses),
                outlier_share=sum(miss > _OUTLIER for miss in misses) / len(misses),
                settings=settings,
            )

        fits = [fit("raw", Settings())]
        if fits[-1].error > _EXACT and (ends := search.temperatures(Settings())):
            fits.append(fit("tempered", Settings(_middle(ends)), ends))
        if fits[-1].error > _EXACT:
            cut = search.truncation()
            # Where only the best token was ever kept, no temperature shows.
            ends = None if all(value > -_EXACT for _, value in pairs) else search.temperatures(cut)
            fits.append(fit("truncated", replace(cut, temperature=_middle(ends)) if ends else cut, ends))
        return fits


def _middle(ends: tuple[float, float]) -> float:
    return round(sum(ends) / 2, 3)


def _simplest(fits: list[_Fit]) -> _Fit:
    chosen = fits[0]
    for fit in fits[1:]:
        if _GAIN * fit.error < chosen.error:
            chosen = fit
    return chosen
