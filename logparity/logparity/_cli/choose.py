"""`logparity choose`."""

import asyncio
import os
import re
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from logparity._cli.reporting import Encoding, Reports, failing_plainly
from logparity._client.clients import DEFAULT_URL, Normalize
from logparity._datasets.exports import OutputFormat
from logparity._datasets.inputs import expand
from logparity._datasets.job import Job, Shard
from logparity._datasets.pictures import BadPicture, Pictures
from logparity._files.dialects import Quoting, TextFormat
from logparity._files.reading import SAVE_AS_UTF8, UNDECODED, CommandError, Row, read_text
from logparity._labelling.flags import Flags
from logparity._labelling.preview import preview
from logparity._labelling.survey import answer_in
from logparity._labelling.task import KnownAnswer
from logparity._labelling.task_file import TaskFile
from logparity._reports.labels import print_choices, print_summary, summary_page
from logparity._requests.asking import Endpoint, connect
from logparity._requests.pacing import Pacer
from logparity._results import read_choices
from logparity_contract import paths

_SOME_BAD_ROWS = 1
_LONGEST_PROMPT = 2**25
_FOR_ROWS = (
    *("--task", "--output", "--output-format", "--shard", "--image-root"),
    *("--answer", "--answer-index", "--first-index", "--json", "--html"),
)
_IN_A_TASK = (
    *("--option", "--prompt-file", "--chat", "--system", "--image"),
    *("--terminator", "--normalize", "--baseline-prompt"),
)


def choose(
    context: typer.Context,
    prompt: Annotated[
        str | None, typer.Argument(help="The prompt. With --input it is a template, such as 'Review: {text} Mood:'.")
    ] = None,
    options: Annotated[
        list[str] | None, typer.Option("--option", "-o", help="One of the options; repeat it for each.")
    ] = None,
    prompt_file: Annotated[Path | None, typer.Option(help="Read the prompt or template from this file.")] = None,
    task: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A task in YAML, in place of the prompt and its options.")
    ] = None,
    sources: Annotated[
        list[str] | None,
        typer.Option(
            "--input",
            metavar="FILE",
            help="Rows to label: JSONL, CSV or Parquet, a pattern, -, or a folder of pictures. Repeatable.",
        ),
    ] = None,
    output: Annotated[Path | None, typer.Option(help="The file to write, or to resume. Default: stdout.")] = None,
    output_format: Annotated[OutputFormat | None, typer.Option(help="Default: by its name, or else JSONL.")] = None,
    encoding: Encoding = None,
    delimiter: Annotated[
        str | None, typer.Option(metavar="CHARACTER", help="A CSV's, or `tab`. Default: detected.")
    ] = None,
    quoting: Annotated[Quoting | None, typer.Option(help="How a CSV writes a quote. Default: detected.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Send the prompt as a user's message.")] = False,
    system: Annotated[str | None, typer.Option(help="A system message; implies --chat.")] = None,
    images: Annotated[
        list[str] | None,
        typer.Option(
            "--image", help="A picture's path or URL; with --input a template, such as '{photo}'. Repeatable."
        ),
    ] = None,
    image_root: Annotated[
        Path | None,
        typer.Option(
            exists=True, file_okay=False, help="The folder that rows' pictures must be in. Default: the data's."
        ),
    ] = None,
    terminator: Annotated[str | None, typer.Option(help="Text that is scored after each option.")] = None,
    normalize: Annotated[Normalize, typer.Option(help="How options of different lengths are compared.")] = "none",
    baseline_prompt: Annotated[str | None, typer.Option(help="For --normalize unconditional.")] = None,
    answer: Annotated[str | None, typer.Option(metavar="FIELD", help="It holds the right option.")] = None,
    answer_index: Annotated[
        str | None, typer.Option(metavar="FIELD", help="It holds the right option's place, from 0.")
    ] = None,
    first_index: Annotated[
        int | None, typer.Option(min=0, max=1, help="1 if known answers count the options from 1.")
    ] = None,
    json: Annotated[Path | None, typer.Option("--json", metavar="FILE", help="Write the summary as JSON.")] = None,
    html: Annotated[Path | None, typer.Option("--html", metavar="FILE", help="Write the summary as a page.")] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the first rows as the model would read them.")
    ] = False,
    shard: Annotated[str | None, typer.Option(metavar="I/N", help="Label only part I of N, counted from 0.")] = None,
    concurrency: Annotated[int, typer.Option(min=1, max=1024, help="Rows in flight, at most.")] = 8,
    url: Annotated[str, typer.Option(envvar="LOGPARITY_URL", help="A running `logparity serve`.")] = DEFAULT_URL,
    model: Annotated[str | None, typer.Option(help="Default: the proxy's own.")] = None,
    api_key: Annotated[str | None, typer.Option(envvar="LOGPARITY_API_KEY", help="Sent as the bearer key.")] = None,
) -> None:
    """Give the probability of each option, for one prompt or for every row of a data set."""

    def flags() -> Flags:
        if not options:
            raise CommandError("Give the options, each with -o, or a --task.")
        if UNDECODED.search(
            " ".join(filter(None, (prompt, *options, *(images or ()), system, terminator, baseline_prompt)))
        ):
            raise CommandError("The prompt or an option is not UTF-8.")
        return Flags(
            prompt=_prompt_text(prompt, prompt_file),
            options=options,
            chat=chat,
            system=system,
            terminator=terminator,
            normalize=normalize,
            baseline_prompt=baseline_prompt,
            images=images or (["{image}"] if sources and all(map(os.path.isdir, sources)) else None),
        )

    with failing_plainly(" Run the same command to go on." if output else ""):
        endpoint = _endpoint(url, api_key, model)
        if not sources:
            if flag := _first_given(context, _FOR_ROWS):
                raise CommandError(f"{flag} needs --input.")
            asyncio.run(_choose_once(flags(), endpoint, dry_run))
            return

        if task and prompt is not None:
            raise CommandError(f"{prompt[:40]!r} cannot be given with --task. A pattern for --input needs quotes.")
        if task and (flag := _first_given(context, _IN_A_TASK)):
            raise CommandError(f"{flag} cannot be given with --task, whose file says what is asked.")
        target = None if output == Path("-") else output
        if target is None and Path("-") in (json, html):
            raise CommandError("The results go to standard output, so the summary cannot. Give --output.")
        reports = Reports(json, html)
        reports.check(target, task, prompt_file)
        job = Job(
            description=TaskFile.read(task) if task else flags(),
            answer=_known_answer(answer, answer_index),
            names=expand(sources, [path for path in (target, json, html) if path]),
            text_format=TextFormat(encoding, _delimiter(delimiter), quoting),
            shard=_shard(shard),
            endpoint=endpoint,
            concurrency=concurrency,
            image_root=image_root,
            first_index=first_index,
        )
        if dry_run:
            job.show_first_rows()
            return
        summary = job.label(target, output_format)
        reports.save(summary, lambda: summary_page(summary))
        print_summary(Console(stderr=True, highlight=False), summary)
    raise typer.Exit(_SOME_BAD_ROWS if summary["bad"] else 0)


async def _choose_once(flags: Flags, endpoint: Endpoint, is_dry: bool) -> None:
    task = flags.literal_task()
    pictures = Pictures(root=Path(Path.cwd().anchor))  # the user has named these, and no row
    try:
        (body,), _ = pictures.attached([task.questions({})[0].body])
    except BadPicture as fault:
        raise CommandError(f"--image: {fault}.") from None
    async with connect(endpoint, Pacer(1)) as asker:
        if is_dry:
            typer.echo("\n".join(await preview(Row(1, {}), task, asker, pictures)))
        else:
            print_choices(Console(), read_choices(await asker.ask_once(paths.CHOICES, body)))


def _first_given(context: typer.Context, flags: tuple[str, ...]) -> str | None:
    for parameter in context.command.params:
        source = context.get_parameter_source(str(parameter.name))
        if parameter.opts[0] in flags and source is not None and source.name == "COMMANDLINE":
            return parameter.opts[0]
    return None


def _endpoint(url: str, api_key: str | None, model: str | None) -> Endpoint:
    try:
        return Endpoint.of(url, api_key, model)
    except ValueError as error:
        raise CommandError(f"Cannot connect: {error}.") from None


def _prompt_text(prompt: str | None, path: Path | None) -> str:
    if path is None and prompt is not None:
        return prompt
    if path is None or prompt is not None:
        raise CommandError("Give either a prompt or --prompt-file.")
    return read_text(path, None, _LONGEST_PROMPT, undecoded=SAVE_AS_UTF8)


def _known_answer(label: str | None, index: str | None) -> KnownAnswer | None:
    if label and index:
        raise CommandError("Give --answer or --answer-index, not both.")
    return answer_in(field, is_index=bool(index)) if (field := label or index) else None


def _delimiter(given: str | None) -> str | None:
    delimiter = "\t" if given in ("tab", "\\t") else given
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\\ \r\n'):
        raise CommandError("--delimiter is `tab`, or one character other than a quote, a backslash or a space.")
    return delimiter


def _shard(given: str | None) -> Shard:
    if given is None:
        return Shard()
    found = re.fullmatch(r"(\d{1,9})/(\d{1,9})", given.strip())
    if not found or int(found[1]) >= int(found[2]):
        raise CommandError(f"--shard {given} is not I/N with I from 0 to N - 1. Three shards are 0/3, 1/3 and 2/3.")
    return Shard(int(found[1]), int(found[2]))
