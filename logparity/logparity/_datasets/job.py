"""One run of `logparity choose` over files."""

import asyncio
import itertools
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, aclosing, asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import typer

from logparity._cli.reporting import progress_bar
from logparity._datasets.exports import OutputFormat, exporting
from logparity._datasets.fields import Fields
from logparity._datasets.inputs import Input, Inputs, open_inputs
from logparity._datasets.journal import Journal, Work, open_journal
from logparity._datasets.pictures import Pictures
from logparity._datasets.resuming import Pending
from logparity._datasets.review import Ask, Review
from logparity._datasets.run_watch import RunWatch
from logparity._datasets.witnesses import Witness, for_checks
from logparity._files.dialects import TextFormat
from logparity._files.reading import CommandError
from logparity._labelling.preview import preview
from logparity._labelling.run import result_of
from logparity._labelling.survey import Description, check_pictures, survey
from logparity._labelling.tally import Counts, Tally
from logparity._labelling.task import KnownAnswer, Task
from logparity._reports.labels import low_mass_warning
from logparity._reports.text import visible
from logparity._requests.asking import Endpoint, connect
from logparity._requests.in_order import in_order
from logparity._requests.pacing import Pacer
from logparity._results import LogparityError
from logparity_contract.entries import Json

_PREVIEWED_ROWS = 3
_ROWS_BEFORE_A_WARNING = 50


@dataclass(frozen=True, slots=True)
class Shard:
    """A run of neighbouring rows, so that the shards' outputs in order are the whole's."""

    index: int = 0
    count: int = 1

    def of(self, rows: int) -> range:
        return range(rows * self.index // self.count, rows * (self.index + 1) // self.count)


@dataclass(frozen=True, slots=True)
class _Placed:
    inputs: Inputs

    def __iter__(self) -> Iterator[tuple[str, Fields | None]]:
        return ((file.place(row), row.fields) for file, row in self.inputs)


@dataclass(frozen=True, kw_only=True)
class Job:
    description: Description
    answer: KnownAnswer | None
    names: list[str]
    text_format: TextFormat
    shard: Shard
    endpoint: Endpoint
    concurrency: int
    image_root: Path | None = None
    first_index: int | None = None

    def show_first_rows(self) -> None:
        async def show(work: Work) -> None:
            async with connect(self.endpoint, Pacer(1)) as asker:
                for file, row in itertools.islice(work.rows(), _PREVIEWED_ROWS):
                    lines = await preview(row, work.task, asker, self._pictures(file))
                    typer.echo("\n".join([visible(f"--- {file.place(row)}"), *lines, ""]))

        with self._surveyed() as (work, _):
            asyncio.run(show(work))

    def label(self, output: Path | None, form: OutputFormat | None) -> Json:
        """Returns the summary. Only the requests run in an event loop, which would put off Ctrl-C during a reading."""
        try:
            with ExitStack() as stack:
                work, rows = stack.enter_context(self._surveyed())
                path = stack.enter_context(exporting(output, form, work.task.fixed_labels, _say))
                review = Review(
                    work=work,
                    named_model=self.endpoint.model,
                    concurrency=self.concurrency,
                    asking=partial(self._asking, for_checks(work.task)),
                    say=_say,
                )
                journal = stack.enter_context(open_journal(path, work, review.of))
                tally = Tally(work.task)
                for record in journal.finished:
                    tally.add(record, is_resumed=True)
                asyncio.run(self._fill(journal, work, rows, tally, RunWatch(journal, review.witnesses)))
                if tally.rows != rows:
                    raise CommandError(f"The input changed during the run: it had {rows} rows, and now {tally.rows}.")
        except BrokenPipeError:
            raise
        except OSError as error:
            raise CommandError(f"Cannot write {output or 'the results'}: {error.strerror or error}.") from None
        return tally.summary()

    @contextmanager
    def _surveyed(self) -> Iterator[tuple[Work, int]]:
        with open_inputs(self.names, self.description.header, self.text_format) as inputs:
            found = survey(self.description, _Placed(inputs), self.answer, self.first_index)
            if found.task.has_images:
                check_pictures(
                    found.task, ((file.place(row), row.fields, self._pictures(file)) for file, row in inputs)
                )
            for remark in (*inputs.notes(), *found.warnings):
                _say(remark)
            share = self.shard.of(found.rows)
            stop = None if share.stop == found.rows else share.stop  # so that rows added meanwhile are noticed
            rows = partial(itertools.islice, inputs, share.start, stop)
            yield Work(found.task, inputs, rows, self._pictures), len(share)

    def _pictures(self, file: Input) -> Pictures:
        return Pictures(start=file.folder or Path(), root=self.image_root or file.folder)

    @asynccontextmanager
    async def _asking(self, task: Task, is_patient: bool = True) -> AsyncIterator[Ask]:
        async with connect(self.endpoint, Pacer(self.concurrency, _say), is_patient=is_patient) as asker:
            yield lambda item: result_of(item.row.fields or {}, task, asker, self._pictures(item.file))

    async def _fill(self, journal: Journal, work: Work, rows: int, tally: Tally, watch: RunWatch) -> None:
        async def finish(item: Pending) -> tuple[Pending, Json]:
            try:
                return item, item.result or await ask(item)
            except LogparityError as error:
                raise CommandError(f"Stopped at {item.file.place(item.row)}: {error.message}") from None

        with progress_bar("Labelling") as on_progress:
            async with (
                self._asking(work.task) as ask,
                self._asking(for_checks(work.task)) as check,
                aclosing(in_order(journal.pending, finish, self.concurrency)) as results,
            ):
                async for item, result in results:
                    record = work.record(item, result)
                    journal.write(record)
                    tally.add(record, is_resumed=item.result is not None and not item.row.problem)
                    if "error" in result:
                        _say(f"{item.file.place(item.row)}: {result['error']}")
                    elif tally.rows < rows and _starts_badly(tally.counts):
                        _say(low_mass_warning(tally.summary()))  # while the run is still cheap to stop
                    if item.result is None and "error" not in result:
                        await watch.note(Witness(item.file.place(item.row), item, result), check)
                    on_progress(tally.rows, rows)
                await watch.check(check)


def _starts_badly(counts: Counts) -> bool:
    return counts.labelled == _ROWS_BEFORE_A_WARNING and counts.low_mass > counts.labelled / 2


def _say(text: str) -> None:
    print(visible(text), file=sys.stderr)  # which a progress bar moves above itself
