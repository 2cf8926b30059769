"""One run of a task over a data set."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, aclosing, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from logparity._datasets.exports import OutputFormat, exporting
from logparity._datasets.fields import BadRow, Fields
from logparity._datasets.inputs import Input, Inputs, open_inputs
from logparity._datasets.journal import Journal, Work, open_journal
from logparity._datasets.pictures import Pictures
from logparity._datasets.resuming import Pending
from logparity._datasets.review import Ask, Review
from logparity._datasets.run_watch import RunWatch
from logparity._datasets.task import Plan, RowTask, Tally
from logparity._datasets.witnesses import Witness
from logparity._errors import CommandError, LogparityError, at
from logparity._files.dialects import TextFormat
from logparity._files.reading import Row
from logparity._reports.progress import progress_bar, say
from logparity._reports.text import visible
from logparity._requests import background
from logparity._requests.asking import Asker
from logparity._requests.connection import Connection
from logparity._requests.in_order import in_order
from logparity._requests.pacing import Pacer
from logparity_contract.entries import Json

_PREVIEWED_ROWS = 3


@dataclass(frozen=True, slots=True)
class Shard:
    """A run of neighbouring rows, so that the shards' outputs in order are the whole's."""

    index: int = 0
    count: int = 1

    def __post_init__(self) -> None:
        if not 0 <= self.index < self.count:
            raise CommandError("A shard is I/N with I from 0 to N - 1. Three shards are 0/3, 1/3 and 2/3.")

    def of(self, rows: int) -> range:
        return range(rows * self.index // self.count, rows * (self.index + 1) // self.count)


@dataclass(frozen=True, kw_only=True)
class Job:
    plan: Plan
    data: list[str] | tuple[Row, ...]  # the names of files, or rows in memory
    text_format: TextFormat
    shard: Shard
    connection: Connection
    concurrency: int
    shows_progress: bool
    image_root: Path | None = None

    def first_rows(self) -> Iterator[str]:
        """As the model would read them."""
        with self._surveyed() as (work, _):
            for file, row in itertools.islice(work.rows(), _PREVIEWED_ROWS):
                try:
                    if row.fields is None or row.problem:
                        raise BadRow(row.problem)
                    lines = background.run(work.task.preview(row.fields, Asker(self.connection), self._pictures(file)))
                except BadRow as problem:
                    lines = [visible(f"A bad row: {problem}")]
                yield "\n".join([visible(f"--- {file.place(row)}"), *lines, ""])

    def run(self, output: Path | None, form: OutputFormat | None) -> tuple[Json, Path | None]:
        """Returns the summary, and the file that holds the results as JSONL. None stands for standard output.

        Only the requests run on the background loop, where a long reading would put off Ctrl-C.
        """
        try:
            with ExitStack() as stack:
                work, rows = stack.enter_context(self._surveyed())
                path = stack.enter_context(exporting(output, form, work.task, say))
                review = Review(
                    work=work,
                    named_model=self.connection.address.model,
                    concurrency=self.concurrency,
                    asking=lambda is_patient: self._asking(work.task, is_patient=is_patient, is_check=True),
                    say=say,
                )
                journal = stack.enter_context(open_journal(path, work, review.of))
                tally = work.task.tally()
                for record in journal.finished:
                    tally.add(record, is_resumed=True)
                background.run(self._fill(journal, work, rows, tally, RunWatch(work.task, journal, review.witnesses)))
                if tally.rows != rows:
                    raise CommandError(f"The input changed during the run: it had {rows} rows, and now {tally.rows}.")
        except BrokenPipeError:
            raise
        except OSError as error:
            raise CommandError(f"Cannot write {output or 'the results'}: {error.strerror or error}.") from None
        names = [file.name for file in work.inputs.files] if isinstance(self.data, list) else []
        return tally.summary() | {"inputs": names}, output and path

    @contextmanager
    def _surveyed(self) -> Iterator[tuple[Work, int]]:
        with open_inputs(self.data, self.plan.header, self.text_format) as inputs:
            found = self.plan.survey(_Placed(inputs, self._pictures))
            for remark in (*inputs.notes(), *found.warnings):
                say(remark)
            share = self.shard.of(found.rows)
            stop = None if share.stop == found.rows else share.stop  # so that rows added meanwhile are noticed
            rows = partial(itertools.islice, inputs, share.start, stop)
            yield Work(found.task, inputs, rows, self._pictures), len(share)

    def _pictures(self, file: Input) -> Pictures:
        return _pictures_in(file.folder, self.image_root)

    def _asking(self, task: RowTask, *, is_patient: bool = True, is_check: bool = False) -> Ask:
        asker = Asker(self.connection, Pacer(self.concurrency, say) if is_patient else None, is_check)
        return lambda item: task.result_of(item.row.fields or {}, asker, self._pictures(item.file))

    async def _fill(self, journal: Journal, work: Work, rows: int, tally: Tally, watch: RunWatch) -> None:
        ask, check = self._asking(work.task), self._asking(work.task, is_check=True)
        warning = partial(tally.warning, Asker(self.connection), self._pictures(work.inputs.files[0]))

        async def finish(item: Pending) -> tuple[Pending, Json]:
            try:
                return item, item.result or await ask(item)
            except LogparityError as error:
                raise at(f"Stopped at {item.file.place(item.row)}", error) from None

        with progress_bar("rows", is_wanted=self.shows_progress) as on_progress:
            on_progress(tally.rows, rows)
            async with aclosing(in_order(journal.pending, finish, self.concurrency)) as results:
                async for item, result in results:
                    record = work.record(item, result)
                    journal.write(record)
                    tally.add(record, is_resumed=item.result is not None and not item.row.problem)
                    if "error" in result:
                        say(f"{item.file.place(item.row)}: {result['error']}")
                    elif tally.rows < rows and tally.starts_badly:
                        say(await warning() or "")
                    if item.result is None and "error" not in result:
                        await watch.note(Witness(item.file.place(item.row), item, result), check)
                    on_progress(tally.rows, rows)
            await watch.check(check)
        await warning()


@cache
def _pictures_in(folder: Path | None, root: Path | None) -> Pictures:
    return Pictures(start=folder or Path(), root=root or folder)


@dataclass(frozen=True, slots=True)
class _Placed:
    inputs: Inputs
    pictures: Callable[[Input], Pictures]

    def __iter__(self) -> Iterator[tuple[str, Fields | None, Pictures]]:
        return ((file.place(row), row.fields, self.pictures(file)) for file, row in self.inputs)
