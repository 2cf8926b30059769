"""The command line. Each command has a module that is thin over the library, and is imported only when it is run."""

import importlib
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

COMMANDS = {
    "serve": "Serve the OpenAI API with exact logprobs, in front of a server or from the bundled engine.",
    "choose": "Give the probability of each option, for one prompt or for every row of a data set.",
    "calibrate": "Fit the probabilities of `choose` to known answers, for `choose`, decisions and `serve` to apply.",
    "score": "Give each token's logprob and the perplexity, for one text or for every row of a data set.",
    "export": "Write the training samples of the trajectories that `serve` has kept, as JSONL or Parquet.",
    "check": "Find out whether a server's logprobs can be trusted. Exits 0 if so, 1 if not, 2 if it could not check.",
    "compare": "Measure how far two servers or models differ. Exits 1 above --max-kl, 2 if it could not.",
}
_PLAIN: dict[str, Any] = {"add_completion": False, "pretty_exceptions_enable": False}


def load_command(name: str) -> Any:
    alone = typer.Typer(**_PLAIN)
    alone.command(name, help=COMMANDS[name])(getattr(importlib.import_module(f"{__name__}.{name}"), name))
    return typer.main.get_command(alone)


class _Commands(TyperGroup):
    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        name, _, rest = super().resolve_command(ctx, args)
        return name, name and load_command(name), rest


app = typer.Typer(cls=_Commands, no_args_is_help=True, **_PLAIN)
for _name, _help in COMMANDS.items():
    app.command(_name, help=_help)(lambda: None)  # for the list in --help


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"logparity {version('logparity')}")
        raise typer.Exit


@app.callback()
def _main(
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Logprobs with one meaning on every LLM server: right, or refused."""
