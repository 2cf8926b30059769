"""`logparity serve`."""

import inspect
import socket
from typing import Annotated, Any, Optional

import typer

from logparity._settings import ServeSettings, flag_of, variable_of
from logparity._workers import serve_on
from logparity_contract.errors import SetupError

_BACKLOG = 4096
_LISTED_FIRST = ("upstream", "backend", "model", "tokenizer", "host", "port")


def serve(**options: Any) -> None:
    """Serve the OpenAI API with exact logprobs, in front of a server or from the bundled engine."""
    try:
        settings = ServeSettings.load(**options)
        with _listen(settings.host, settings.port) as listener:
            raise typer.Exit(serve_on(settings, listener))
    except SetupError as error:
        typer.echo(f"logparity: {error.message}", err=True)
        raise typer.Exit(2) from None


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        raise SetupError(f"Cannot listen on {host} port {port}: {error.strerror}. Check --host and --port.") from None


def _option(name: str) -> inspect.Parameter:
    """Its default is None, so that `ServeSettings.load` can tell what was given."""
    setting, flag = ServeSettings.model_fields[name], flag_of(name)
    default = "" if setting.default is None else f"; default {setting.default}"
    option = typer.Option(
        f"{flag}/--no-{flag[2:]}" if setting.annotation is bool else flag,
        help=f"{setting.description} ({variable_of(name)}{default})",
        metavar=setting.title,
        show_default=False,
    )
    kind = Annotated[Optional[setting.annotation], option]  # type: ignore[name-defined]  # noqa: UP045
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)


_OPTIONS = [_option(name) for name in dict.fromkeys([*_LISTED_FIRST, *ServeSettings.model_fields])]
serve.__signature__ = inspect.Signature(_OPTIONS)  # type: ignore[attr-defined]
serve.__annotations__ = {option.name: option.annotation for option in _OPTIONS}
