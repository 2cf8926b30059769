"""Measures again the entries that generation gave without their raw values.

Each window is half of what came before it, so a stream costs a logarithmic number of calls and a linear number of
tokens. Where every call pays for the whole sequence, there is one call, at the end.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from logparity_contract.backend import Caller, Model
from logparity_contract.clauses import Clause
from logparity_contract.entries import Chunk, Entry
from logparity_contract.errors import Unsupported
from logparity_proxy.planning.plan import GeneratedValues

_FIRST_WINDOW = 4
# Text waits for its entries through a window this long. Past that it goes ahead, to keep the stream flowing.
_LONGEST_WAIT = 64


class Rescorer:
    """Follows one choice. Entries leave it in order, and complete."""

    def __init__(self, model: Model, values: GeneratedValues, caller: Caller, *, streams: bool) -> None:
        self._model = model
        self._values = values
        self._caller = caller
        self._needed = values.alternatives if values.full_lists else 0
        scoring = model.profile.scoring
        self._windowed = streams and (not values.can_rescore or (scoring is not None and scoring.reuses_prefix))
        # Where each token costs a call and few need one, waiting for a window saves nothing.
        self._at_once = streams and values.view is not None and scoring is not None and scoring.steps
        self._prompt: Sequence[int] | None = None
        self._done: list[int] = []
        self._waiting: list[Entry] = []
        self._held: list[Chunk] = []

    async def advance(self, chunk: Chunk) -> list[Chunk]:
        self._prompt = self._prompt or chunk.prompt_ids
        if not self._waiting and all(entry.is_complete(self._needed) for entry in chunk.entries):
            self._done += [entry.id for entry in chunk.entries]
            return [chunk]
        self._waiting += chunk.entries
        window = max(_FIRST_WINDOW, len(self._done) // 2) if self._windowed else math.inf
        window = 1 if self._at_once else window
        text_waits = window <= _LONGEST_WAIT
        if len(self._waiting) < window and not chunk.finish:
            if text_waits:
                self._held.append(chunk)
                return []
            return [replace(chunk, entries=[])]

        entries, self._waiting = self._waiting, []
        await self._complete(entries)
        self._done += [entry.id for entry in entries]
        held, self._held = self._held, []
        return [*held, chunk] if text_waits else [replace(chunk, entries=entries)]

    async def _complete(self, entries: list[Entry]) -> None:
        incomplete = {index: entry for index, entry in enumerate(entries) if not entry.is_complete(self._needed)}
        if incomplete and self._values.can_rescore and self._prompt is not None:
            tokens = [*self._prompt, *self._done, *(entry.id for entry in entries)]
            positions = [len(tokens) - len(entries) + index for index in incomplete]
            _check_length(self._model, positions, Clause.V1)
            scored = await self._model.driver.rescore(tokens, positions, self._values.alternatives, self._caller)
            for entry, measured in zip(incomplete.values(), scored, strict=True):
                entry.take(measured)
        check_complete(list(incomplete.values()), self._needed, self._model, self._caller, Clause.V3)


async def score(
    model: Model, tokens: Sequence[int], positions: Sequence[int], alternatives: int, caller: Caller, clause: Clause
) -> list[Entry]:
    if not positions:
        return []
    _check_length(model, positions, clause)
    return await model.driver.score(tokens, positions, alternatives, caller)


def _check_length(model: Model, positions: Sequence[int], clause: Clause) -> None:
    scoring = model.profile.scoring
    if scoring is not None and scoring.longest is not None and positions[-1] >= scoring.longest:
        raise Unsupported(clause, f"The backend scores at most {scoring.longest} tokens", "Shorten the sequence")


def check_complete(entries: Sequence[Entry], alternatives: int, model: Model, caller: Caller, clause: Clause) -> None:
    """`clause` is the one that promises the tokens' own values."""
    remedy = model.profile.remedy
    if any(entry.logprob is None for entry in entries):
        caller.miss(Unsupported(clause, "The backend gave no value for one of the tokens", remedy(clause)))
    if any(len(entry.top) < alternatives for entry in entries):
        caller.miss(Unsupported(Clause.V2, "The backend gave too few alternatives at one position", remedy(Clause.V2)))
