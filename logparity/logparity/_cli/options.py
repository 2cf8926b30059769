"""The options that several commands have."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from logparity._cli.reporting import Reports
from logparity._client.clients import Client
from logparity._client.rows import STANDARD_OUTPUT, RunOptions
from logparity._datasets.exports import OutputFormat
from logparity._datasets.inputs import expand
from logparity._errors import CommandError
from logparity._files.dialects import Quoting

SOME_BAD_ROWS = 1  # an exit status


def _option(panel: str, *flags: str, **details: Any) -> Any:
    return typer.Option(*flags, rich_help_panel=panel, **details)


Url = Annotated[str, _option("Model", envvar="LOGPARITY_URL", help="A server, bare or behind `logparity serve`.")]
ApiKey = Annotated[
    str | None, _option("Model", metavar="KEY", envvar="LOGPARITY_API_KEY", help="Sent as the bearer key.")
]
Model = Annotated[str | None, _option("Model", metavar="NAME", help="Default: the server's own.")]
Tokenizer = Annotated[
    str | None, _option("Model", metavar="NAME_OR_PATH", help="For a bare server whose model's name leads to none.")
]
Engine = Annotated[
    str | None, _option("Model", metavar="MODEL", help="Run this model on the bundled engine, in place of --url.")
]
Device = Annotated[str | None, _option("Model", metavar="NAME", help="The engine's: cpu (default), cuda or cuda:N.")]
Dtype = Annotated[str | None, _option("Model", metavar="NAME", help="The engine's: float32 (default), or 16 bits.")]

Inputs = Annotated[
    list[str] | None,
    _option("Data set", "--input", metavar="FILE", help="Rows: JSONL, CSV or Parquet, a pattern, or -. Repeatable."),
]
Output = Annotated[Path | None, _option("Data set", help="The file to write, or to resume. Default: stdout.")]
Format = Annotated[OutputFormat | None, _option("Data set", help="Default: by its name, or else JSONL.")]
Columns = Annotated[str | None, _option("Data set", metavar="A,B,...", help="The names for a CSV without a header.")]
Delimiter = Annotated[
    str | None, _option("Data set", metavar="CHARACTER", help="A CSV's, or `tab`. Default: detected.")
]
Quotes = Annotated[Quoting | None, _option("Data set", help="How a CSV writes a quote. Default: double.")]
ShardOf = Annotated[str | None, _option("Data set", metavar="I/N", help="Do only part I of N, counted from 0.")]
Concurrency = Annotated[int, _option("Data set", min=1, max=1024, help="Rows in flight, at most.")]
DryRun = Annotated[bool, _option("Data set", "--dry-run", help="Show the first rows as the model would read them.")]

JsonFile = Annotated[
    Path | None, typer.Option("--json", metavar="FILE", help="Write the result as JSON; - is standard output.")
]
HtmlFile = Annotated[Path | None, typer.Option("--html", metavar="FILE", help="Write the result as one web page.")]
Window = Annotated[
    int | None, typer.Option(metavar="N", min=2, help="Tokens read at once. Default: the context, less one.")
]
Encoding = Annotated[str | None, typer.Option(metavar="NAME", help="The file's encoding, if it is not UTF-8.")]

FOR_ROWS = ("--output", "--output-format", "--columns", "--shard")


def client_of(context: typer.Context, timeout: float) -> Client:
    """From the options of the panel `Model`. It closes with the command."""
    given = context.params
    if given["engine"]:
        if flag := first_given(context, ("--url", "--model")):
            raise CommandError(f"--engine names the model itself, so leave out {flag}.")
        # A GPU here may belong to a server.
        settings = {"device": given["device"] or "cpu", "dtype": given["dtype"], "tokenizer": given["tokenizer"]}
        return context.with_resource(Client._on_engine(given["engine"], settings))
    if flag := first_given(context, ("--device", "--dtype")):
        raise CommandError(f"{flag} needs --engine.")
    try:
        client = Client(
            given["url"], api_key=given["api_key"], model=given["model"], timeout=timeout, tokenizer=given["tokenizer"]
        )
    except ValueError as error:
        raise CommandError(f"Cannot connect: {error}.") from None
    return context.with_resource(client)


@dataclass(frozen=True, slots=True)
class _File(os.PathLike[str]):
    """`Path` would tidy the name, which results hold as it was typed."""

    name: str

    def __fspath__(self) -> str:
        return self.name


def data_of(sources: Sequence[str], output: Path | None, reports: Reports, *read: Path | None) -> list[_File]:
    """The inputs, once it is known that the run writes none of them, nor a file that it has `read`."""
    target = None if output == Path(STANDARD_OUTPUT) else output
    if target is None and Path(STANDARD_OUTPUT) in (reports.json, reports.html):
        raise CommandError("The results go to standard output, so the summary cannot. Give --output.")
    reports.check(target, *read)
    return list(map(_File, expand(sources, [path for path in (target, reports.json, reports.html) if path])))


def run_options(context: typer.Context) -> RunOptions:
    """From the options of the panel `Data set`."""
    given = context.params
    shard = re.fullmatch(r"(\d{1,9})/(\d{1,9})", (given["shard"] or "0/1").strip())
    if shard is None:
        raise CommandError(f"--shard {given['shard']} is not I/N. Three shards are 0/3, 1/3 and 2/3.")
    return RunOptions(
        output=given["output"] or STANDARD_OUTPUT,
        output_format=given["output_format"],
        concurrency=given["concurrency"],
        shard=(int(shard[1]), int(shard[2])),
        columns=[name.strip() for name in given["columns"].split(",")] if given["columns"] else (),
        encoding=given["encoding"],
        delimiter="\t" if given["delimiter"] in ("tab", "\\t") else given["delimiter"],
        quoting=given["quoting"],
        dry_run=given["dry_run"],
    )


def first_given(context: typer.Context, flags: Sequence[str]) -> str | None:
    for parameter in context.command.params:
        source = context.get_parameter_source(str(parameter.name))
        if parameter.opts[0] in flags and source is not None and source.name == "COMMANDLINE":
            return parameter.opts[0]
    return None
