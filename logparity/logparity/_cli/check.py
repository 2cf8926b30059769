"""`logparity check`."""

import asyncio
import os
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import httpx
import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from logparity._client.engine_reference import EngineReference
from logparity_conformance import runner
from logparity_conformance.cases import CASES, named, select
from logparity_conformance.cases.case import Case
from logparity_conformance.expectations import read_expectations
from logparity_conformance.reference import Reference
from logparity_conformance.reports.json_file import as_json
from logparity_conformance.reports.junit import as_junit
from logparity_conformance.reports.markdown import as_markdown
from logparity_conformance.reports.page import as_html
from logparity_conformance.reports.terminal import print_cases, print_report
from logparity_conformance.results import Outcome, Report, Run
from logparity_conformance.verdicts import UsageError, printable
from logparity_conformance.wire import KEY_VARIABLE, Target


def _option(flag: str, metavar: str, description: str, **details: Any) -> Any:
    return typer.Option(flag, metavar=metavar, help=description, **details)


def check(
    urls: Annotated[list[str] | None, typer.Argument(metavar="URL...", help="Servers, with or without /v1.")] = None,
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
    strict: Annotated[bool, typer.Option("--strict", help="Fail on logparity's own choices too.")] = False,
    expect: Annotated[Path | None, _option("--expect", "FILE", "Ids of known failures, one a line.")] = None,
    json: Annotated[Path | None, _option("--json", "FILE", "Write the report as JSON.")] = None,
    junit: Annotated[Path | None, _option("--junit", "FILE", "Write the report as JUnit XML.")] = None,
    html: Annotated[Path | None, _option("--html", "FILE", "Write the report as one web page.")] = None,
    markdown: Annotated[Path | None, _option("--markdown", "FILE", "Write the findings for a bug tracker.")] = None,
    seed: Annotated[int, _option("--seed", "N", "Varies the prompts and the sampling.", min=0, max=2**31 - 1)] = 0,
    timeout: Annotated[float, _option("--timeout", "SECONDS", "For each request.", min=0.001, max=86400)] = 120,
    list_cases: Annotated[bool, typer.Option("--list", help="List the cases, and send nothing.")] = False,
) -> None:
    """Find out whether a server's logprobs can be trusted. Exits 0 if so, 1 if not, 2 if it could not check."""
    console = Console(highlight=False)
    try:
        names = [name.strip() for given in only or () for name in given.split(",")]
        if list_cases:
            print_cases(console, [case for name in names for case in named(name)] or CASES)
            return
        cases = select(names, with_reference=reference is not None)
        targets = _targets(urls or [], model or [], api_key or [], timeout)
        trusted: Target | str | None = reference
        if reference is not None and "://" in reference:
            trusted = Target.at(reference, reference_model, reference_api_key, timeout)
        elif reference_model:
            raise UsageError("--reference-model goes with --reference URL.")
        known = read_expectations(expect) if expect else frozenset()
        outputs = _outputs({as_json: json, as_junit: junit, as_html: html, as_markdown: markdown}, expect)

        report = Report(asyncio.run(_run(targets, cases, trusted, seed)), seed, strict, known)
        for path, render in outputs.items():
            path.write_text(render(report), encoding="utf-8")
        print_report(console, report)
    except (UsageError, OSError) as error:
        typer.echo(f"logparity: {printable(str(error))}", err=True)
        raise typer.Exit(Outcome.COULD_NOT_CHECK.exit_status) from None
    except Exception:
        # Python's own status for a crash is 1, which here would condemn the server.
        typer.echo("\n".join(map(printable, traceback.format_exc().split("\n"))), err=True)
        raise typer.Exit(Outcome.COULD_NOT_CHECK.exit_status) from None
    raise typer.Exit(report.outcome.exit_status)


def _targets(urls: list[str], models: list[str], keys: list[str], timeout: float) -> list[Target]:
    if not urls:
        raise UsageError("Give a server's URL, as in: logparity check http://localhost:8000")

    def for_each(flag: str, given: list[str]) -> list[str]:
        if len(given) not in (0, 1, len(urls)):
            raise UsageError(
                f"{flag} is given {len(given)} times for {len(urls)} URLs; give it once, or once for each."
            )
        return given if len(given) == len(urls) else (given or [""]) * len(urls)

    settings = zip(urls, for_each("--model", models), for_each("--api-key", keys), strict=True)
    return [Target.at(url, model, key, timeout) for url, model, key in settings]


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


async def _run(targets: list[Target], cases: Sequence[Case], trusted: Target | str | None, seed: int) -> list[Run]:
    status, most = Console(stderr=True), runner.allowance(cases)
    status.print(
        f"Checking with at most {most.requests} requests and {most.tokens} generated tokens for each server.",
        highlight=False,
        soft_wrap=True,
    )
    columns = (BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}", markup=False))
    runs: list[Run] = []
    with Progress(*columns, console=status, transient=True, disable=not status.is_terminal) as progress:
        task = progress.add_task("loading the reference", total=len(targets) * len(cases))
        reference: Reference | None = None
        async with httpx.AsyncClient() as references_http:
            if isinstance(trusted, Target):
                reference = await runner.connect_reference(trusted, references_http, len(targets))
            elif trusted is not None:
                reference = await EngineReference.load(trusted)
            for target in targets:
                progress.update(task, description=target.url, completed=len(runs) * len(cases))

                def on_case(case: Case, url: str = target.url) -> None:
                    progress.update(task, description=f"{url} {case.id}", advance=1)

                # A client of its own, so that no cookie travels from one server to the next.
                async with httpx.AsyncClient() as http:
                    runs.append(
                        await runner.check(target, cases, http, seed=seed, reference=reference, on_case=on_case)
                    )
    return runs
