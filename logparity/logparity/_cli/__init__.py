"""The command line. Each command has its own module."""

from importlib.metadata import version
from typing import Annotated

import typer

from logparity._cli.check import check
from logparity._cli.choose import choose
from logparity._cli.compare import compare
from logparity._cli.score import score
from logparity._cli.serve import serve

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(serve)
app.command()(check)
app.command()(choose)
app.command()(score)
app.command()(compare)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"logparity {version('logparity')}")
        raise typer.Exit


@app.callback()
def _main(
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Logprobs with one meaning on every LLM server: right, or refused."""
