"""Looks at an earlier run's results before a run goes on from them: whose they are, and which are to be asked again."""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import aclosing
from dataclasses import dataclass, field
from pathlib import Path

from logparity._datasets.journal import Work
from logparity._datasets.resuming import FRESH, Pending
from logparity._datasets.task import Redo
from logparity._datasets.witnesses import Spread, Witness, other_model
from logparity._errors import CommandError, LogparityError
from logparity._reports.text import counted
from logparity._requests import background
from logparity._requests.in_order import in_order
from logparity_contract.entries import Json

Ask = Callable[[Pending], Awaitable[Json]]

_WITNESSES = 16


@dataclass(kw_only=True)
class Review:
    work: Work
    named_model: str | None
    concurrency: int
    asking: Callable[[bool], Ask]  # takes whether failures are waited out
    say: Callable[[str], None]
    witnesses: list[Witness[Pending]] = field(default_factory=list)

    def of(self, path: Path, unfinished: Path | None) -> Redo:
        """`unfinished` is a rewriting of it that was interrupted."""
        spread: Spread[Pending] = Spread(_WITNESSES)
        model, is_finished = None, True
        stale: Counter[Redo] = Counter()
        for stored in filter(None, (path, unfinished)):
            for item in self.work.pending(stored, Redo.NOTHING):
                is_finished &= item.result is not None or stored != path
                if item.result is None or "error" in item.result:
                    continue
                model = model or item.result["model"]
                reasons = self.work.reasons_to_redo(item, Redo.OUTDATED | Redo.OTHER_PICTURES | Redo.OTHER_ORDERS)
                stale.update(reasons & ~Redo.MISREAD if stored == path else ())
                if not reasons & (Redo.MISREAD | Redo.OTHER_PICTURES):
                    spread.add(Witness(item.file.place(item.row), item, item.result))
        if model is not None and self.named_model not in (None, model):
            raise CommandError(f"{path} was {self.work.task.verb} by {model!r}, not by {self.named_model!r}. {FRESH}")
        self.witnesses = spread.witnesses()

        try:
            has_recovered = background.run(self._ask_again(path, model, is_patient=not is_finished))
        except LogparityError as error:
            if not is_finished:
                raise
            self.say(f"{path} is finished, and was not held against the model that is served now: {error.message}")
            for reason, rows in stale.items():
                self.say(f"Warning: {_explained(reason, rows)} Run this again with the model to put them right.")
            self.witnesses = []
            return Redo.NOTHING
        redo = Redo.ERRORS if has_recovered else Redo.NOTHING
        for reason, rows in stale.items():
            self.say(f"{_explained(reason, rows)} They are labelled again.")
            redo |= reason
        return redo

    async def _ask_again(self, path: Path, model: str | None, *, is_patient: bool) -> bool:
        """Whether a row that failed would now end otherwise, as after the server was given a longer context."""
        ask = self.asking(is_patient)
        if sign := await other_model(self.work.task, self.witnesses, ask):
            raise CommandError(f"{path} was {self.work.task.verb} by {model!r}, and {sign}. {FRESH}")

        async def has_changed(item: Pending) -> bool:
            return await ask(item) != item.result

        async with aclosing(in_order(self._failed(path), has_changed, self.concurrency)) as outcomes:
            async for is_other in outcomes:
                if is_other:
                    return True
        return False

    def _failed(self, path: Path) -> Iterator[Pending]:
        items = self.work.pending(path, Redo.NOTHING)
        return (item for item in items if item.result and "error" in item.result and not item.row.problem)


def _explained(reason: Redo, rows: int) -> str:
    if reason is Redo.OTHER_PICTURES:
        return f"The pictures of {counted(rows, 'row')} have changed."
    if reason is Redo.OTHER_ORDERS:
        return f"An earlier release put the orders of {counted(rows, 'row')} together in a way that leaves some bias."
    return (
        f"An earlier release labelled {counted(rows, 'row')} with options that overlap, a terminator, "
        "or text like a control token, and may have miscounted those."
    )
