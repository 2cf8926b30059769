"""Measures again the entries that generation gave without their raw values.

In a stream that is done in windows, and text waits for its entries (V8). Where that would cost too much the text goes
ahead, and the entries follow in a chunk of their own.
"""

import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from logparity_contract.backend import Model
from logparity_contract.caller import Caller
from logparity_contract.clauses import Clause
from logparity_contract.entries import NO_ALTERNATIVES, Chunk, Entry, Json
from logparity_contract.errors import Unsupported
from logparity_contract.requests import Timing
from logparity_proxy.planning.plan import WITNESSES, GeneratedValues
from logparity_proxy.repairs.witness import shows_other_weights

_FIRST_WINDOW, _LONGEST_WAIT = 4, 32  # tokens
# What the server may read again for one choice under `auto`: a share of the prompt, within bounds. That includes the
# last reading of the prompt, for the entries that trail.
_SHARE_READ_AGAIN, _LEAST_READ_AGAIN, _MOST_READ_AGAIN = 1.4, 2048, 16_384


class Rescorer:
    """Follows one choice. Entries leave it in order, and complete.

    `timing` is None where all chunks come at once. Unless entries `may_trail`, a window that would cost too much is
    made longer, and its text still waits.
    """

    def __init__(
        self,
        model: Model,
        values: GeneratedValues,
        caller: Caller,
        *,
        timing: Timing | None,
        may_trail: bool,
        have_weights_changed: Callable[[], Awaitable[bool]],
    ) -> None:
        self._have_weights_changed = have_weights_changed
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
        self._is_cheap = timing == "auto"

    async def advance(self, chunk: Chunk) -> list[Chunk]:
        self._prompt = self._prompt or chunk.prompt_ids
        if not self._waiting and not any(map(self._needs_rescoring, chunk.entries)):
            self._done += [entry.id for entry in chunk.entries]
            return [chunk]
        self._waiting += chunk.entries
        window, text_waits = self._window()
        if self._is_cheap and len(self._waiting) >= window and not (chunk.finish or self._pay_for_window()):
            self._is_cheap = False
            window, text_waits = self._window()
        if len(self._waiting) < window and not chunk.finish:
            self._held.append(chunk)
            if text_waits:
                return []
            held, self._held = self._held, []
            return [replace(part, entries=[]) for part in held]

        entries, self._waiting = self._waiting, []
        await self._complete(entries)
        self._done += [entry.id for entry in entries]
        held, self._held = self._held, []
        return [*held, chunk] if text_waits else _text_and_then(entries, chunk)

    def _needs_rescoring(self, entry: Entry) -> bool:
        return self._values.only_witness or not entry.is_complete(self._values.fewest)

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
        if self._timing == "with-text" or self._is_cheap:
            return min(growing, _LONGEST_WAIT), True
        if not self._may_trail:
            return max(growing, _LONGEST_WAIT), True
        return growing if scoring.reuses_prefix else math.inf, False

    def _pay_for_window(self) -> bool:
        """Whether measuring the waiting entries now stays within what `auto` allows."""
        prompt = len(self._prompt or ())
        waiting = enumerate(self._waiting, prompt + len(self._done))
        positions = [position for position, entry in waiting if self._needs_rescoring(entry)]
        cost = self._model.driver.cost_of_rescoring_early(positions, self._caller)
        self._read_again += cost
        allowed = min(max(_SHARE_READ_AGAIN * prompt, _LEAST_READ_AGAIN), _MOST_READ_AGAIN)
        return not cost or self._read_again + prompt <= allowed

    async def _complete(self, entries: list[Entry]) -> None:
        values = self._values
        incomplete = {index: entry for index, entry in enumerate(entries) if self._needs_rescoring(entry)}
        shown = [Entry(entry.id, entry.logprob, entry.top) for entry in incomplete.values()]
        for entry in entries if values.only_witness else ():
            entry.logprob, entry.top = None, NO_ALTERNATIVES
        if incomplete and values.can_rescore and self._prompt is not None:
            tokens = [*self._prompt, *self._done, *(entry.id for entry in entries)]
            positions = [len(tokens) - len(entries) + index for index in incomplete]
            check_length(self._model, positions, Clause.V1)
            distortion = values.distortion if any(entry.top for entry in shown) else None
            listed = max(values.alternatives, WITNESSES if values.only_witness else 0)
            scored = await self._model.driver.rescore(tokens, positions, listed, self._caller)
            if distortion and await shows_other_weights(
                shown, scored, distortion, tokens, positions, self._have_weights_changed
            ):
                self._caller.miss_one_model()
            for entry, measured in zip(incomplete.values(), scored, strict=True):
                entry.take(measured)
                entry.top = entry.top[: values.alternatives] if listed > values.alternatives else entry.top
        check_complete(list(incomplete.values()), values.fewest, self._model, self._caller, Clause.V3)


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
