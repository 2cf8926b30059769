"""`logparity serve`."""

import inspect
import socket
from typing import Annotated, Any, Optional

import typer

from logparity._server.settings import ServeSettings, flag_of, variable_of
from logparity._server.workers import serve_on
from logparity_contract.errors import SetupError

_BACKLOG = 4096
# The headings of --help, each with its settings.
_GROUPS = {
    "Upstream": ("upstream", "backend", "model", "tokenizer", "alias", "pass_through"),
    "Listening": ("host", "port", "workers"),
    "Keys and TLS": ("api_key", "upstream_api_key", "upstream_ca"),
    "Logprobs": (
        "preset",
        "logprobs_mode",
        "on_inexact",
        "sampling_defaults",
        "logprobs_timing",
        "return_token_ids",
        "return_weight_version",
    ),
    "Self-checks": ("canary_interval", "audit_rate"),
    "Scoring": ("scoring", "steering", "find_ranks", "scorer", "scorer_model", "allow_logprob_token_ids"),
    "Decisions": ("calibration",),
    "Trajectories": ("trajectories", "trajectory_history", "trajectory_max_size", "trajectory_expiry", "trainer_key"),
    "Bundled engine": ("device", "dtype", "cache_tokens", "images", "checkpoints"),
    "Limits": (
        "max_memory",
        "max_in_flight",
        "max_queued",
        "max_body_bytes",
        "max_reply_bytes",
        "max_upstream_calls",
        "max_upstream_tokens",
    ),
    "Time-outs": (
        "connect_timeout",
        "first_byte_timeout",
        "idle_timeout",
        "upload_timeout",
        "queue_timeout",
        "send_timeout",
        "drain_timeout",
    ),
    "Log": ("log_format", "access_log"),
}


def serve(engine: str | None, **options: Any) -> None:
    try:
        if engine:
            if options["model"] or options["backend"]:
                raise SetupError("--engine names the model itself, so leave out --model and --backend.")
            options |= {"model": engine, "backend": "engine"}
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


def _option(name: str, group: str) -> inspect.Parameter:
    """Its default is None, so that `ServeSettings.load` can tell what was given."""
    setting, flag = ServeSettings.model_fields[name], flag_of(name)
    default = "" if setting.default is None else f"; default {setting.default}"
    option = typer.Option(
        f"{flag}/--no-{flag[2:]}" if setting.annotation is bool else flag,
        help=f"{setting.description} ({variable_of(name)}{default})",
        metavar=setting.title,
        show_default=False,
        rich_help_panel=group,
    )
    typed = str if setting.title == "SIZE" else setting.annotation  # the settings read its unit
    kind = Annotated[Optional[typed], option]  # type: ignore[valid-type]  # noqa: UP045
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)


_ENGINE = typer.Option(
    metavar="MODEL", help="Run this model; short for --backend engine --model MODEL.", rich_help_panel="Bundled engine"
)
_OPTIONS = [_option(name, group) for group, names in _GROUPS.items() for name in names]
_OPTIONS.append(
    inspect.Parameter("engine", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[str | None, _ENGINE])
)
serve.__signature__ = inspect.Signature(_OPTIONS)  # type: ignore[attr-defined]
serve.__annotations__ = {option.name: option.annotation for option in _OPTIONS}
