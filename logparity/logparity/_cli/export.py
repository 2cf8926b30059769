"""`logparity export`."""

from pathlib import Path
from typing import Annotated

import typer

from logparity._cli.reporting import failing_plainly
from logparity._client import exporting
from logparity._client.clients import Client
from logparity._client.comparing import is_url
from logparity._errors import CommandError
from logparity._reports.text import counted


def export(
    context: typer.Context,
    source: Annotated[str, typer.Argument(help="The file of `serve --trajectories`, or the proxy's URL.")],
    output: Annotated[Path, typer.Option(metavar="FILE", help="A new .jsonl or .parquet file, with a sample a row.")],
    ids: Annotated[list[str] | None, typer.Option("--id", metavar="ID", help="Only this one. Repeatable.")] = None,
    api_key: Annotated[
        str | None, typer.Option(metavar="KEY", envvar="LOGPARITY_TRAINER_KEY", help="The trainer's, for a URL.")
    ] = None,
) -> None:
    with failing_plainly():
        try:
            origin = context.with_resource(Client(source, api_key=api_key)) if is_url(source) else Path(source)
        except ValueError as error:
            raise CommandError(f"Cannot connect: {error}.") from None
        counts = exporting.export(origin, output, ids or ())
    written = f"{counted(counts['samples'], 'sample')} with {counted(counts['tokens'], 'trained token')}"
    whole = f"{counts['trajectories']:,} {'trajectory' if counts['trajectories'] == 1 else 'trajectories'}"
    typer.echo(f"Wrote {written}, of {whole}, to {output}.")
    if counts["unfinished"]:
        typer.echo(f"Not finished, and so without a reward: {counts['unfinished']:,}.", err=True)
    if counts["incomplete"]:
        typer.echo(f"Not complete, as their rows say: {counts['incomplete']:,}.", err=True)
