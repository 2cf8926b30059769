"""Holds a choice's message against its tokens (C7), and gives each part of the text its entries."""

from collections.abc import Callable, Sequence

from logparity_contract.backend import Detail
from logparity_contract.caller import Caller
from logparity_contract.clauses import Clause
from logparity_contract.entries import Chunk
from logparity_contract.vocabulary import Vocabulary
from logparity_proxy.generation.invariants import SpellingWitness
from logparity_proxy.planning.plan import Plan
from logparity_proxy.reading.slices import Slicer, as_written, joined
from logparity_proxy.reading.spans import Reader


class Aligner:
    """Follows one choice. `reader_after` takes the prompt's ids. Without `in_slices` each chunk stays one."""

    def __init__(
        self,
        plan: Plan,
        vocabulary: Vocabulary,
        caller: Caller,
        reader_after: Callable[[Sequence[int]], Reader],
        *,
        in_slices: bool,
    ) -> None:
        self.is_aligned = True
        self._vocabulary = vocabulary
        self._caller = caller
        self._reader_after = reader_after
        self._in_slices = in_slices
        self._every_token = plan.detail is Detail.EVERY_TOKEN
        self._witness = SpellingWitness(vocabulary, plan.fields)
        self._slicer: Slicer | None = None

    def advance(self, chunk: Chunk) -> list[Chunk]:
        if self._slicer is None:
            is_whole = chunk.finish and not self._in_slices
            if is_whole and (plain := as_written(chunk, self._vocabulary, every_token=self._every_token)):
                return [plain]
            self._slicer = Slicer(self._reader_after(chunk.prompt_ids or ()), every_token=self._every_token)
            self._witness.see_prompt(chunk.prompt_ids or ())
        slices = self._slicer.advance(chunk)
        if not self._slicer.is_aligned:
            self.is_aligned = False
            self._witness.check(slices, is_plain=self._slicer.is_plain)
            self._caller.mark(Clause.C7)
        return slices if self._in_slices else [joined(chunk, slices)]
