"""`check`. The checker has its own HTTP client and parser, so that one bug cannot hide in both it and the proxy."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import httpx
import orjson

from logparity._client.connected import Connected
from logparity._client.engine_reference import EngineReference
from logparity._errors import as_public
from logparity._reports.notebook import framed
from logparity._reports.progress import progress_bar
from logparity._requests import background
from logparity._requests.asking import Asker
from logparity._requests.bridges import ROOT, Bridge
from logparity_conformance import runner
from logparity_conformance.cases import select
from logparity_conformance.cases.case import Case
from logparity_conformance.expectations import read_expectations
from logparity_conformance.reference import Reference
from logparity_conformance.reports.grouping import sections
from logparity_conformance.reports.json_file import as_json
from logparity_conformance.reports.junit import as_junit
from logparity_conformance.reports.markdown import as_markdown
from logparity_conformance.reports.page import as_html
from logparity_conformance.results import Outcome, Report, Run
from logparity_conformance.verdicts import UsageError, printable
from logparity_conformance.wire import Target
from logparity_contract.entries import Json

ForEach = str | Sequence[str] | None


@dataclass(frozen=True, repr=False)
class CheckReport:
    """What `check` found. A notebook shows the whole report."""

    _report: Report

    @property
    def passed(self) -> bool:
        """Whether every server is conformant."""
        return self._report.outcome is Outcome.CONFORMANT

    @property
    def verdicts(self) -> dict[str, str]:
        """For each server: `conformant`, `not_conformant` or `could_not_check`."""
        return {run.url: self._report.outcome_of(run).value for run in self._report.runs}

    @property
    def details(self) -> Json:
        """What the command's `--json` writes."""
        return dict(orjson.loads(as_json(self._report)))

    def to_html(self) -> str:
        """The report, as a page that loads nothing."""
        return as_html(self._report)

    def to_markdown(self) -> str:
        """The findings, for a server's bug tracker."""
        return as_markdown(self._report)

    def to_junit(self) -> str:
        """The cases, as JUnit XML."""
        return as_junit(self._report)

    def __repr__(self) -> str:
        lines = []
        for run in self._report.runs:
            lines.append(f"{run.url}: {self._report.outcome_of(run).label} ({run.problem or run.tally})")
            lines += [f"  {part.title}: {group.sentence}" for part in sections(run) for group in part.groups]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return framed(self.to_html())


@as_public(UsageError)
def check(
    *servers: Connected | str,
    model: ForEach = None,
    api_key: ForEach = None,
    reference: str | None = None,
    reference_model: str | None = None,
    reference_api_key: str | None = None,
    only: Sequence[str] = (),
    strict: bool = False,
    expect: str | os.PathLike[str] | None = None,
    seed: int = 0,
    timeout: float = 120,
    progress: bool = True,
) -> CheckReport:
    """Finds out whether each server's logprobs can be trusted.

    - `servers`: a URL is checked as it is, and a client with its repairs, as in `check(url, Client(url))`
    - `model`, `api_key`: for the URLs; one for all, or a list with one for each
    - `reference`: a model to run here, or a trusted server's URL, that each must agree with
    - `only`: the ids of the cases or clauses to run
    - `strict`: fail also where a server differs by design
    - `expect`: a file with the ids of known failures
    """
    cases = select([only] if isinstance(only, str) else list(only), with_reference=reference is not None)
    if not servers:
        raise UsageError("Give a server's URL, as in: logparity check http://localhost:8000")
    urls = [server for server in servers if isinstance(server, str)]
    settings = zip(urls, _for_each("--model", model, urls), _for_each("--api-key", api_key, urls), strict=True)
    targets = [Target.at(*next(settings), timeout) if isinstance(server, str) else server for server in servers]
    trusted: Target | str | None = reference
    if reference is not None and "://" in reference:
        trusted = Target.at(reference, reference_model, reference_api_key, timeout)
    elif reference_model:
        raise UsageError("--reference-model goes with --reference URL.")
    known = read_expectations(Path(expect)) if expect else frozenset()
    with progress_bar("cases", is_wanted=progress) as on_progress:
        runs = background.run(_run(targets, cases, trusted, seed, timeout, on_progress))
    return CheckReport(Report(runs, seed, strict, known))


def _for_each(flag: str, given: ForEach, urls: list[str]) -> list[str]:
    values = [given] if isinstance(given, str) else list(given or ())
    if len(values) not in (0, 1, len(urls)):
        raise UsageError(f"{flag} is given {len(values)} times for {len(urls)} URLs; give it once, or once for each.")
    return values if len(values) == len(urls) else (values or [""]) * len(urls)


async def _run(
    targets: list[Target | Connected],
    cases: Sequence[Case],
    trusted: Target | str | None,
    seed: int,
    seconds: float,
    on_progress: Callable[[int, int], None],
) -> list[Run]:
    runs: list[Run] = []
    reference: Reference | None = None

    def on_case(case: Case) -> None:
        on_progress(len(runs) * len(cases) + cases.index(case), len(targets) * len(cases))

    async with httpx.AsyncClient() as references_http:
        if isinstance(trusted, Target):
            reference = await runner.connect_reference(trusted, references_http, len(targets))
        elif trusted is not None:
            reference = await EngineReference.load(trusted)
        for given in targets:
            target, transport, name = await _way_to(given, seconds)
            # A client of its own, so that no cookie travels from one server to the next.
            async with httpx.AsyncClient(transport=transport) as http:
                run = await runner.check(target, cases, http, seed=seed, reference=reference, on_case=on_case)
            runs.append(replace(run, url=name))
    return runs


async def _way_to(given: Target | Connected, seconds: float) -> tuple[Target, Bridge | None, str]:
    if isinstance(given, Target):
        return given, None, given.url
    await Asker(given._connection()).reach()
    address = given._connection().address
    name = f"{address.name} through logparity" if address.is_url else f"{address.name} on the engine"
    return Target(ROOT, address.model, None, seconds), Bridge(given._connection), printable(name)
