"""Measures again the entries that generation gave without their raw values.

In a stream that is done in windows, and text waits for its entries (V8). Where that would cost too much the text goes
ahead, and the entries follow in a chunk of their own.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from logparity_contract.backend import Caller, Model
from logparity_contract.clauses import Clause
from logparity_contract.entries import Chunk, Entry, Json
from logparity_contract.errors import Unsupported
from logparity_contract.requests import Timing
from logparity_proxy.planning.plan import GeneratedValues

_FIRST_WINDOW, _LONGEST_WAIT = 4, 32  # tokens
# Where every call reads the whole sequence, the tokens that the windows of one choice may cost under `auto`.
_MOST_READ_AGAIN = 16_384


class Rescorer:
    """Follows one choice. Entries leave it in order, and complete.

    `timing` is None where all chunks come at once. Unless entries `may_trail`, a window that would cost too much is
    made longer, and its text still waits.
    """

    def __init__(
        self, model: Model, values: GeneratedValues, caller: Caller, *, timing: Timing | None, may_trail: bool
    ) -> None:
        self._model = model
        self._values = values
        self._caller = caller
        self._timing = timing
        self._may_trail = may_trail
        self._prompt: Sequence[int] | None = None
        self._done: list[int] = []
        self._waiting: list[Entry] = []
        self._held: list[Chunk] = []
        self._read_again = 0

    async def advance(self, chunk: Chunk) -> list[Chunk]:
        self._prompt = self._prompt or chunk.prompt_ids
        if not self._waiting and all(entry.is_complete(self._values.fewest) for entry in chunk.entries):
            self._done += [entry.id for entry in chunk.entries]
            return [chunk]
        self._waiting += chunk.entries
        window, text_waits = self._window()
        if len(self._waiting) < window and not chunk.finish:
            if text_waits:
                self._held.append(chunk)
                return []
            return [replace(chunk, entries=[])]

        entries, self._waiting = self._waiting, []
        await self._complete(entries)
        self._done += [entry.id for entry in entries]
        self._read_again += self._length
        held, self._held = self._held, []
        return [*held, chunk] if text_waits else _text_and_then(entries, chunk)

    @property
    def _length(self) -> int:
        return len(self._prompt or ()) + len(self._done)

    def _window(self) -> tuple[float, bool]:
        """How many entries are measured together, and whether text waits for them."""
        scoring = self._model.profile.scoring
        if self._timing is None:
            return math.inf, True
        # Where each token costs a call and few need one, waiting for a window saves nothing.
        if scoring is None or not self._values.can_rescore or (scoring.steps and self._values.view is not None):
            return 1, True
        # Growing by half, windows cost a logarithmic number of calls.
        growing = max(_FIRST_WINDOW, len(self._done) // 2)
        is_cheap = self._read_again + self._length <= _MOST_READ_AGAIN
        if self._timing == "with-text" or (self._timing == "auto" and is_cheap):
            return min(growing, _LONGEST_WAIT), True
        if not self._may_trail:
            return max(growing, _LONGEST_WAIT), True
        return growing if scoring.reuses_prefix else math.inf, False

    async def _complete(self, entries: list[Entry]) -> None:
        fewest = self._values.fewest
        incomplete = {index: entry for index, entry in enumerate(entries) if not entry.is_complete(fewest)}
        if incomplete and self._values.can_rescore and self._prompt is not None:
            tokens = [*self._prompt, *self._done, *(entry.id for entry in entries)]
            positions = [len(tokens) - len(entries) + index for index in incomplete]
            check_length(self._model, positions, Clause.V1)
            scored = await self._model.driver.rescore(tokens, positions, self._values.alternatives, self._caller)
            for entry, measured in zip(incomplete.values(), scored, strict=True):
                entry.take(measured)
        check_complete(list(incomplete.values()), fewest, self._model, self._caller, Clause.V3)


def _text_and_then(entries: list[Entry], chunk: Chunk) -> list[Chunk]:
    """Beside this chunk's text, entries of earlier text would be read as its own."""
    text = replace(chunk, entries=[], finish=None, choice_fields={}, reply_fields={})
    message: Json | None = None if chunk.message is None else {}
    return [text, replace(chunk, entries=entries, text="", message=message, prompt_ids=None, prompt_entries=None)]


def check_length(model: Model, positions: Sequence[int], clause: Clause) -> None:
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
