"""`logparity choose`."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.text import Text

from logparity._cli import options as shared
from logparity._cli.reporting import Reports, failing_plainly
from logparity._client.clients import Client
from logparity._datasets.pictures import BadPicture, Pictures
from logparity._errors import CommandError, LogparityError
from logparity._files.reading import SAVE_AS_UTF8, UNDECODED, read_text
from logparity._labelling.flags import Flags
from logparity._labelling.preview import preview
from logparity._labelling.survey import USUAL_PRECISION
from logparity._labelling.task import Normalize
from logparity._reports.labels import ADVICE, EXPECTED_TOKENS, LITTLE_MASS, instead, print_options, print_summary
from logparity._reports.progress import say
from logparity._reports.text import percent, quoted, visible
from logparity._requests import background
from logparity._requests.address import DEFAULT_TIMEOUT, DEFAULT_URL
from logparity._requests.asking import Asker
from logparity._results import Choices

_LONGEST_PROMPT = 2**25
_FOR_ROWS = (
    *shared.FOR_ROWS,
    *("--task", "--messages", "--image-root", "--answer", "--answer-index", "--first-index", "--json", "--html"),
    *("--precision", "--calibration"),
)
_IN_A_TASK = (
    *("--option", "--prompt-file", "--chat", "--system", "--messages", "--image"),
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
    chat: Annotated[bool, typer.Option("--chat", help="Send the prompt as a user's message.")] = False,
    system: Annotated[str | None, typer.Option(help="A system message; implies --chat.")] = None,
    messages: Annotated[
        str | None, typer.Option(metavar="FIELD", help="It holds a row's conversation; a prompt follows it.")
    ] = None,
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
    precision: Annotated[
        float,
        typer.Option(metavar="SHARE", help="Find the probability above which this share of the choices is right."),
    ] = USUAL_PRECISION,
    calibration: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Apply this file from `logparity calibrate`.")
    ] = None,
    json: Annotated[Path | None, typer.Option("--json", metavar="FILE", help="Write the summary as JSON.")] = None,
    html: Annotated[Path | None, typer.Option("--html", metavar="FILE", help="Write the summary as a page.")] = None,
    encoding: shared.Encoding = None,
    sources: shared.Inputs = None,
    output: shared.Output = None,
    output_format: shared.Format = None,
    columns: shared.Columns = None,
    delimiter: shared.Delimiter = None,
    quoting: shared.Quotes = None,
    shard: shared.ShardOf = None,
    concurrency: shared.Concurrency = 8,
    dry_run: shared.DryRun = False,
    url: shared.Url = DEFAULT_URL,
    model: shared.Model = None,
    api_key: shared.ApiKey = None,
    tokenizer: shared.Tokenizer = None,
    engine: shared.Engine = None,
    device: shared.Device = None,
    dtype: shared.Dtype = None,
) -> None:
    with failing_plainly(" Run the same command to go on." if output else ""):
        client = shared.client_of(context, DEFAULT_TIMEOUT)
        if not sources and (flag := shared.first_given(context, _FOR_ROWS)):
            raise CommandError(f"{flag} needs --input.")
        if task and prompt is not None:
            raise CommandError(f"{prompt[:40]!r} cannot be given with --task. A pattern for --input needs quotes.")
        if task and (flag := shared.first_given(context, _IN_A_TASK)):
            raise CommandError(f"{flag} cannot be given with --task, whose file says what is asked.")
        if not (task or options):
            raise CommandError("Give the options, each with -o, or a --task.")
        typed = filter(None, (prompt, *(options or ()), *(images or ()), system, terminator, baseline_prompt))
        if UNDECODED.search(" ".join(typed)):
            raise CommandError("The prompt or an option is not UTF-8.")
        if prompt_file or not (task or messages):
            prompt = _prompt_text(prompt, prompt_file)
        asked: dict[str, Any] = {"prompt": prompt, "options": options, "chat": chat, "system": system, "images": images}
        asked |= {"terminator": terminator, "normalize": normalize, "baseline_prompt": baseline_prompt}
        if not sources:
            _choose_once(client, Flags(**asked), dry_run)
            return

        if not (images or task) and all(map(os.path.isdir, sources)):
            asked["images"] = ["{image}"]
        reports = Reports(json, html)
        rows = client.label(
            shared.data_of(sources, output, reports, task, prompt_file, calibration),
            task=task,
            messages=messages,
            image_root=image_root,
            answer=answer,
            answer_index=answer_index,
            first_index=first_index,
            precision=precision,
            calibration=calibration,
            **asked,
            **shared.run_options(context),
        )
        if dry_run:
            return
        reports.save(rows.summary, lambda: [rows.to_html()])
        print_summary(Console(stderr=True, highlight=False), rows.summary)
    raise typer.Exit(shared.SOME_BAD_ROWS if rows.summary["bad"] else 0)


def _choose_once(client: Client, flags: Flags, is_dry: bool) -> None:
    task = flags.literal_task()
    pictures = Pictures(root=Path(Path.cwd().anchor))  # the user has named these, and no row
    try:
        (body,), _ = pictures.attached([task.questions({})[0].body])
    except BadPicture as fault:
        raise CommandError(f"--image: {fault}.") from None
    if is_dry:
        typer.echo("\n".join(background.run(preview({}, task, Asker(client._connection()), pictures))))
        return
    prompt = body.pop("messages" if "messages" in body else "prompt")
    choices = client.choose(prompt, **body)
    _print_choices(Console(), choices)
    if choices.mass < LITTLE_MASS:
        warning = f"Warning: the options together hold {percent(choices.mass)} of the model's probability."
        with suppress(LogparityError):
            expected = client.choose(prompt, **body, top_logprobs=EXPECTED_TOKENS).top_logprobs
            listed = instead({"token": token.text, "logprob": token.logprob} for token in expected)
            warning += f" It expects {listed}." if listed else ""
        say(f"{warning} {ADVICE}.")


def _print_choices(console: Console, choices: Choices) -> None:
    print_options(
        console,
        ((one.text, one.probability, one.logprob, [token.text for token in one.tokens]) for one in choices.options),
    )
    if choices.healed:
        console.print(Text(f"The prompt's last {quoted(choices.healed)} is scored with each option."))
    if choices.inexact:
        console.print(Text(visible(f"Flagged as inexact: {', '.join(choices.inexact)}")))
    if uncounted := sum(option.uncounted for option in choices.options):
        more = f"other spellings of the terminator hold at most {percent(uncounted)} more"
        console.print(Text(f"counted: {percent(choices.mass)}; {more}"))


def _prompt_text(prompt: str | None, path: Path | None) -> str:
    if path is None and prompt is not None:
        return prompt
    if path is None or prompt is not None:
        raise CommandError("Give either a prompt or --prompt-file.")
    return read_text(path, None, _LONGEST_PROMPT, undecoded=SAVE_AS_UTF8)
