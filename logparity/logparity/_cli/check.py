"""`logparity check`."""

import os
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from logparity._client import checking
from logparity._client.clients import Client
from logparity._errors import LogparityError
from logparity._reports.progress import say
from logparity_conformance import runner
from logparity_conformance.cases import CASES, named, select
from logparity_conformance.reports.json_file import as_json
from logparity_conformance.reports.junit import as_junit
from logparity_conformance.reports.markdown import as_markdown
from logparity_conformance.reports.page import as_html
from logparity_conformance.reports.terminal import print_cases, print_report
from logparity_conformance.results import Outcome, Report
from logparity_conformance.verdicts import UsageError, printable
from logparity_conformance.wire import KEY_VARIABLE


def _option(flag: str, metavar: str, description: str, **details: Any) -> Any:
    return typer.Option(flag, metavar=metavar, help=description, **details)


def check(
    context: typer.Context,
    urls: Annotated[list[str] | None, typer.Argument(metavar="URL...", help="Servers, with or without /v1.")] = None,
    engine: Annotated[str | None, _option("--engine", "MODEL", "Check this model on the bundled engine.")] = None,
    model: Annotated[
        list[str] | None, _option("--model", "NAME", "Needed if a server lists several. Once, or once for each URL.")
    ] = None,
    api_key: Annotated[
        list[str] | None, _option("--api-key", "KEY", "Once, or once for each URL.", envvar=KEY_VARIABLE)
    ] = None,
    reference: Annotated[
        str | None, _option("--reference", "MODEL|URL", "Compare with a model run here, or with a trusted server.")
    ] = None,
    reference_model: Annotated[str | None, _option("--reference-model", "NAME", "For a reference URL.")] = None,
    reference_api_key: Annotated[
        str | None,
        _option("--reference-api-key", "KEY", "For a reference URL.", envvar="LOGPARITY_CHECK_REFERENCE_API_KEY"),
    ] = None,
    only: Annotated[
        list[str] | None, _option("--only", "ID", "Run this case or clause alone. May be repeated.")
    ] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Fail also where a server differs by design.")] = False,
    expect: Annotated[Path | None, _option("--expect", "FILE", "Ids of known failures, one a line.")] = None,
    json: Annotated[Path | None, _option("--json", "FILE", "Write the report as JSON.")] = None,
    junit: Annotated[Path | None, _option("--junit", "FILE", "Write the report as JUnit XML.")] = None,
    html: Annotated[Path | None, _option("--html", "FILE", "Write the report as one web page.")] = None,
    markdown: Annotated[Path | None, _option("--markdown", "FILE", "Write the findings for a bug tracker.")] = None,
    seed: Annotated[int, _option("--seed", "N", "Varies the prompts and the sampling.", min=0, max=2**31 - 1)] = 0,
    timeout: Annotated[float, _option("--timeout", "SECONDS", "For each request.", min=0.001, max=86400)] = 120,
    list_cases: Annotated[bool, typer.Option("--list", help="List the cases, and send nothing.")] = False,
) -> None:
    console = Console(highlight=False)
    try:
        names = [name.strip() for given in only or () for name in given.split(",")]
        if list_cases:
            print_cases(console, [case for name in names for case in named(name)] or CASES)
            return
        outputs = _outputs({as_json: json, as_junit: junit, as_html: html, as_markdown: markdown}, expect)
        most = runner.allowance(select(names, with_reference=reference is not None))
        servers: list[Client | str] = list(urls or ())
        if engine:
            servers.append(context.with_resource(Client._on_engine(engine, {"device": "cpu"})))
        if servers:
            say(f"Checking with at most {most.requests} requests and {most.tokens} generated tokens for each server.")
        report = checking.check(
            *servers,
            model=model,
            api_key=api_key,
            reference=reference,
            reference_model=reference_model,
            reference_api_key=reference_api_key,
            only=names,
            strict=strict,
            expect=expect,
            seed=seed,
            timeout=timeout,
        )._report
        for path, render in outputs.items():
            path.write_text(render(report), encoding="utf-8")
        print_report(console, report)
    except (UsageError, LogparityError, OSError) as error:
        typer.echo(f"logparity: {printable(str(error))}", err=True)
        raise typer.Exit(Outcome.COULD_NOT_CHECK.exit_status) from None
    except Exception:
        # Python's own status for a crash is 1, which here would condemn the server.
        typer.echo("\n".join(map(printable, traceback.format_exc().split("\n"))), err=True)
        raise typer.Exit(Outcome.COULD_NOT_CHECK.exit_status) from None
    raise typer.Exit(report.outcome.exit_status)


Render = Callable[[Report], str]


def _outputs(asked: dict[Render, Path | None], expect: Path | None) -> dict[Path, Render]:
    """Checked before the run, so that a typing error does not cost one."""
    outputs: dict[Path, Render] = {}
    for render, path in asked.items():
        if path is None:
            continue
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise UsageError(f"Cannot write {path}: it must be a file in a folder that exists and is writable.")
        if path in outputs or path == expect:
            raise UsageError(f"{path} is named twice; each report needs a file of its own.")
        outputs[path] = render
    return outputs
