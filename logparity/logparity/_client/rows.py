"""The clients' methods for data sets. They read files in the caller's thread, and block."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from html import escape
from pathlib import Path
from typing import Any, TypedDict, Unpack, overload

from logparity._client.calls import Options, wordings_of
from logparity._client.connected import Connected
from logparity._datasets.exports import OutputFormat
from logparity._datasets.inputs import expand
from logparity._datasets.job import Job, Shard
from logparity._datasets.journal import records_in
from logparity._datasets.scoring import ScoringPlan
from logparity._datasets.task import Plan
from logparity._errors import CommandError, as_public
from logparity._files.dialects import Quoting, TextFormat
from logparity._files.objects import rows_in
from logparity._files.reading import Row
from logparity._labelling.calibrated import CalibrationSource, read_calibration
from logparity._labelling.flags import Flags
from logparity._labelling.survey import USUAL_PRECISION, LabellingPlan
from logparity._labelling.task import Normalize
from logparity._labelling.task_file import TaskFile
from logparity._measuring.text_score import Method
from logparity._reports.labels import summary_lines, summary_page
from logparity._reports.notebook import framed
from logparity._reports.score import rows_lines, rows_page
from logparity_contract.entries import Json

FilePath = str | os.PathLike[str]
Data = FilePath | Iterable[Any]
STANDARD_OUTPUT = "-"


class RunOptions(TypedDict, total=False):
    """What `label` and `score_rows` both take. Each is the commands' flag of that name.

    - `output`: a JSONL, CSV or Parquet file. The same call resumes it after an interruption; without one, work is lost.
    - `output_format`: if the name does not say it
    - `concurrency`: rows in flight, 8 by default
    - `shard`: `(i, n)` does only part `i` of `n`, counted from 0
    - `columns`: the names for a CSV without a header
    - `encoding`, `delimiter`, `quoting`: of input files
    - `progress`: False hides the progress bar
    - `dry_run`: print the first rows as the model would read them, and do nothing else
    """

    output: FilePath | None
    output_format: OutputFormat | None
    concurrency: int
    shard: tuple[int, int]
    columns: Sequence[str]
    encoding: str | None
    delimiter: str | None
    quoting: Quoting | None
    progress: bool
    dry_run: bool


class Rows(Sequence[Json]):
    """A result for each row, in order: a dictionary with the keys of the JSONL output.

    `pandas.DataFrame(rows)` reads them. `summary` is what the command's `--json` writes.
    """

    def __init__(self, summary: Json, journal: Path | None, index: Any = None) -> None:
        self.summary = summary
        self._journal, self._index = journal and journal.resolve(), index

    def to_pandas(self) -> Any:
        """With columns such as `row.text`, `choice` and `probabilities.yes`, and the index of a data frame given."""
        import pandas

        frame = pandas.json_normalize(self._records, max_level=1)
        return frame if self._index is None else frame.set_axis(self._index)

    def to_html(self) -> str:
        """The summary, as a page that loads nothing."""
        return (
            "".join((summary_page if "labelled" in self.summary else rows_page)(self.summary)) if self.summary else ""
        )

    @cached_property
    def _records(self) -> list[Json]:
        """Read only when they are wanted, since a file may be larger than the memory."""
        return list(records_in(self._journal)) if self._journal else []

    @overload
    def __getitem__(self, place: int) -> Json: ...
    @overload
    def __getitem__(self, place: slice) -> list[Json]: ...
    def __getitem__(self, place: int | slice) -> Json | list[Json]:
        return self._records[place]

    def __len__(self) -> int:
        return len(self._records)

    def __iter__(self) -> Iterator[Json]:
        return iter(self._records)

    def __repr__(self) -> str:
        lines = summary_lines if "labelled" in self.summary else rows_lines
        return "\n".join(lines(self.summary)) if self.summary else "No row was run."

    def _repr_html_(self) -> str:
        return framed(self.to_html()) if self.summary.get("answers") else f"<pre>{escape(repr(self))}</pre>"


@as_public()
def label(
    self: Connected,
    rows: Data,
    prompt: str | None = None,
    options: Options | None = None,
    *,
    task: FilePath | None = None,
    chat: bool = False,
    system: str | None = None,
    messages: str | None = None,
    images: Sequence[str] | None = None,
    image_root: FilePath | None = None,
    terminator: str | None = None,
    normalize: Normalize = "none",
    baseline_prompt: str | None = None,
    answer: str | None = None,
    answer_index: str | None = None,
    first_index: int | None = None,
    precision: float = USUAL_PRECISION,
    calibration: CalibrationSource | None = None,
    **run: Unpack[RunOptions],
) -> Rows:
    """`choose` for every row. A row that cannot be labelled gets an `error`, and the others go on.

    - `rows`: dictionaries, strings (as the field `text`), a data frame, or a file's path or pattern
    - `prompt`, `options`: as for `choose`, with `{field}` filled in from the row
    - `task`: a task file, in place of those and of all down to `baseline_prompt`
    - `chat`, `system`: send the prompt as a user's message, after this system message
    - `messages`: the field that holds a conversation; a prompt, if any, follows it as the user's
    - `images`: templates of paths or URLs, such as `"{photo}"`; files must lie in `image_root`, or beside a data file
    - `answer`: the field with the right label, for the summary's accuracy
    - `answer_index`: or the field with its place among the options, counted from `first_index`
    - `precision`: the summary has the least probability above which this share of the choices is right
    - `calibration`: a file from `calibrate`, or what that returned
    """
    asked = (prompt, options, chat, system, messages, images, terminator, normalize != "none", baseline_prompt)
    if task is not None and any(asked):
        raise CommandError("A task file says what is asked, so give no prompt, options or settings beside it.")
    description: Flags | TaskFile
    if task is not None:
        description = TaskFile.read(Path(task))
    elif options is None or (prompt is None and messages is None):
        raise CommandError("Give a prompt and its options, or a task file.")
    else:
        labels = wordings_of(options)
        if not (names := list(map(str, options))):
            raise CommandError("Give at least one option.")
        description = Flags(
            prompt=prompt or "",
            options=names,
            wordings=list(labels.values()) if labels else None,
            chat=chat,
            system=system,
            messages=messages,
            images=[images] if isinstance(images, str) else list(images or ()) or None,
            terminator=terminator,
            normalize=normalize,
            baseline_prompt=baseline_prompt,
        )
    fitted = None if calibration is None else read_calibration(calibration)
    plan = LabellingPlan(description, answer, answer_index, first_index, fitted, precision)
    return _run(self, plan, rows, image_root, run)


@as_public()
def score_rows(
    self: Connected,
    rows: Data,
    template: str | None = None,
    *,
    messages: str | None = None,
    assistant_only: bool = False,
    token_ids: bool = False,
    alternatives: int = 0,
    window: int | None = None,
    stride: int | None = None,
    control_tokens: bool = False,
    **run: Unpack[RunOptions],
) -> Rows:
    """`score` for every row's `text` or `messages`. A row that cannot be scored gets an `error`, and the others go on.

    - `rows`: as for `label`
    - `template`: the text, with `{field}` filled in from the row
    - `messages`: the field that holds a conversation, if it has another name
    - `token_ids`: give each token's id, logprob and place in the mask; `alternatives` does so too
    - `control_tokens`: read names such as `<|im_end|>` in a row as control tokens, and not as text
    """
    plan = ScoringPlan(
        method=Method(alternatives=alternatives, assistant_only=assistant_only, window=window, stride=stride),
        template=template,
        messages=messages,
        lists_tokens=token_ids,
        reads_control_tokens=control_tokens,
    )
    return _run(self, plan, rows, None, run)


def _run(client: Connected, plan: Plan, rows: Data, image_root: FilePath | None, run: RunOptions) -> Rows:
    if unknown := run.keys() - RunOptions.__optional_keys__:
        raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")
    if (concurrency := run.get("concurrency", 8)) < 1:
        raise CommandError("concurrency must be at least 1.")
    output = run.get("output")
    target = None if output is None or os.fspath(output) == STANDARD_OUTPUT else Path(output)
    job = Job(
        plan=plan,
        data=_data(rows, target),
        text_format=TextFormat(run.get("encoding"), run.get("delimiter"), run.get("quoting"), run.get("columns", ())),
        shard=Shard(*run.get("shard", ())),
        connection=client._connection(),
        concurrency=concurrency,
        shows_progress=run.get("progress", True),
        image_root=None if image_root is None else Path(image_root),
    )
    if run.get("dry_run"):
        print(*job.first_rows(), sep="\n")
        return Rows({}, None)
    index: Any = getattr(rows, "index", None) if hasattr(rows, "iloc") else None  # pandas's
    if index is not None:
        share = job.shard.of(len(index))
        index = index[share.start : share.stop]
    if output is not None:
        return Rows(*job.run(target, run.get("output_format")), index)
    with tempfile.TemporaryDirectory(prefix="logparity-") as folder:
        results = Rows(*job.run(Path(folder, "results.jsonl"), None), index)
        len(results)  # reads them, before their file goes
        return results


def _data(rows: Data, output: Path | None) -> list[str] | tuple[Row, ...]:
    if isinstance(rows, str | os.PathLike):
        return expand([os.fspath(rows)], [output] if output else [])
    if isinstance(rows, list) and rows and all(isinstance(item, os.PathLike) for item in rows):
        return expand(list(map(os.fspath, rows)), [output] if output else [])
    return rows_in(rows, "text")
