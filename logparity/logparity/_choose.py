"""`logparity choose`."""

import asyncio
import json
from contextlib import aclosing
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Column, Table
from rich.text import Text

from logparity._client import DEFAULT_URL, AsyncClient, Normalize
from logparity._labelling.output import open_output, record
from logparity._labelling.rows import read_rows
from logparity._labelling.run import Question, label
from logparity._labelling.template import Template
from logparity._reading import CommandError
from logparity._results import Choices, LogparityError
from logparity_conformance.verdicts import printable

_BAR = 24
_SOME_BAD_ROWS, _FAILED, _INTERRUPTED = 1, 2, 130


def choose(
    options: Annotated[list[str], typer.Option("--option", "-o", help="One of the options; repeat it for each.")],
    prompt: Annotated[
        str | None, typer.Argument(help="The prompt. With --input it is a template, such as 'Review: {text} Mood:'.")
    ] = None,
    prompt_file: Annotated[Path | None, typer.Option(help="Read the prompt or template from this file.")] = None,
    source: Annotated[Path | None, typer.Option("--input", help="A JSONL or CSV file; each row is labelled.")] = None,
    output: Annotated[Path | None, typer.Option(help="The JSONL file to write, or to resume. Default: stdout.")] = None,
    encoding: Annotated[str | None, typer.Option(help="The input's encoding, if it is not UTF-8.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Send the prompt as a user's message.")] = False,
    system: Annotated[str | None, typer.Option(help="A system message; implies --chat.")] = None,
    terminator: Annotated[str | None, typer.Option(help="Text that is scored after each option.")] = None,
    normalize: Annotated[Normalize, typer.Option(help="How options of different lengths are compared.")] = "none",
    baseline_prompt: Annotated[str | None, typer.Option(help="For --normalize unconditional.")] = None,
    concurrency: Annotated[int, typer.Option(min=1, max=1024, help="Rows in flight.")] = 8,
    url: Annotated[str, typer.Option(envvar="LOGPARITY_URL", help="A running `logparity serve`.")] = DEFAULT_URL,
    model: Annotated[str | None, typer.Option(help="Default: the proxy's own.")] = None,
    api_key: Annotated[str | None, typer.Option(envvar="LOGPARITY_API_KEY", help="Sent as the bearer key.")] = None,
) -> None:
    """Give the probability of each option, for one prompt or for every row of a file."""
    question = Question(
        options=options,
        chat=chat,
        system=system,
        terminator=terminator,
        normalize=normalize,
        baseline_prompt=baseline_prompt,
    )

    async def main() -> int:
        text = _prompt_text(prompt, prompt_file)
        if source is None and output is not None:
            raise CommandError("--output needs --input.")
        async with AsyncClient(url, api_key=api_key, model=model) as client:
            if source is not None:
                return await _label_file(source, encoding, output, Template(text), question, client, concurrency)
            _print_table(await question.ask(client, text))
            return 0

    try:
        status = asyncio.run(main())
    except (CommandError, LogparityError, ValueError) as error:
        typer.echo(f"logparity: {printable(str(error))}", err=True)
        status = _FAILED
    except KeyboardInterrupt:
        typer.echo("logparity: interrupted." + (" Run the same command to go on." if output else ""), err=True)
        status = _INTERRUPTED
    raise typer.Exit(status)


def _prompt_text(prompt: str | None, path: Path | None) -> str:
    if path is None and prompt is not None:
        return prompt
    if path is None or prompt is not None:
        raise CommandError("Give either a prompt or --prompt-file.")
    try:
        return path.read_text("utf-8-sig").removesuffix("\n")  # editors add it
    except (OSError, UnicodeError) as error:
        raise CommandError(f"Cannot read {path} as UTF-8 text: {error}") from None


def _check_paths(source: Path, target: Path | None) -> None:
    if not source.is_file():
        raise CommandError(f"{source} is not a file.")
    if target is not None and target.exists() and target.samefile(source):
        raise CommandError("--output is the input file.")


async def _label_file(
    source: Path,
    encoding: str | None,
    target: Path | None,
    template: Template,
    question: Question,
    client: AsyncClient,
    concurrency: int,
) -> int:
    _check_paths(source, target)
    total = sum(1 for _ in read_rows(source, template.fields, encoding))  # and any fault of the whole file, up front
    rows, task, console = read_rows(source, template.fields, encoding), question.digest(template), Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    progress = Progress(*columns, console=console, redirect_stdout=False, disable=not console.is_terminal)
    with open_output(target) as output, progress:
        output.skip_finished(rows, task)
        resumed = output.rows
        bar = progress.add_task("Labelling", total=total, completed=resumed)
        async with aclosing(label(rows, template, question, client, concurrency)) as results:
            async for row, result in results:
                output.write(record(row, task, result))
                if isinstance(result, str):
                    console.print(Text(printable(f"{source}, line {row.line}: {result}")), soft_wrap=True)
                progress.advance(bar)
    summary = f"{output.rows - output.bad_rows} rows labelled, {output.bad_rows} bad"
    typer.echo(summary + (f"; {resumed} were done before." if resumed else "."), err=True)
    return _SOME_BAD_ROWS if output.bad_rows else 0


def _print_table(choices: Choices) -> None:
    table = Table(
        "option", Column("probability", justify="right"), "", Column("logprob", justify="right"), "tokens", box=None
    )
    for option in sorted(choices.options, key=lambda option: -option.probability):
        tokens = " ".join(_quoted(token.text) for token in option.tokens)
        cells = (f"{option.probability:.4f}", "█" * round(_BAR * option.probability), f"{option.logprob:.3f}", tokens)
        table.add_row(Text(printable(option.text)), *map(Text, cells))
    console = Console()
    console.print(table)
    if choices.healed:
        console.print(Text(f"healed: {_quoted(choices.healed)} is scored with each option"))
    if choices.inexact:
        console.print(Text(printable(f"inexact: {', '.join(choices.inexact)}")))


def _quoted(text: str) -> str:
    return printable(json.dumps(text, ensure_ascii=False))
