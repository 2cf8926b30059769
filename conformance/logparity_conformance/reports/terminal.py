"""The report for a terminal. Everything is printed as `Text`, in which brackets are not markup."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from logparity_conformance.cases.case import Basis, Case
from logparity_conformance.reports.grouping import sections, unexplained
from logparity_conformance.reports.wording import consequences, explanation, facts
from logparity_conformance.results import Outcome, Report, Result, Run
from logparity_conformance.verdicts import Verdict

_STYLES = {
    Verdict.PASS: "green",
    Verdict.WRONG: "bold red",
    Verdict.REFUSED: "cyan",
    Verdict.INCONCLUSIVE: "yellow",
    Verdict.ERROR: "magenta",
    Outcome.CONFORMANT: "bold green",
    Outcome.NOT_CONFORMANT: "bold red",
    Outcome.COULD_NOT_CHECK: "bold magenta",
}


def print_cases(console: Console, cases: Sequence[Case]) -> None:
    width = max(len(case.id) for case in cases)
    for case in cases:
        console.print(Text(f"{case.id:<{width}}  {case.basis:<8}  {case.claim}"), soft_wrap=True)


def print_report(console: Console, report: Report) -> None:
    """The details come first, so that the table and the outcome are what stays on the screen."""
    reached = [run for run in report.runs if not run.problem]
    for run in reached:
        _print_findings(console, report, run)
    if reached:
        console.print(_matrix(report))
        if any(report.excuse(result) for run in reached for result in run.results):
            console.print(
                Text("* does not fail the run: a known failure, or a difference by design without --strict\n", "dim")
            )
    for number, run in enumerate(report.runs, 1):
        outcome = report.outcome_of(run)
        label = f"[{number}] " if len(report.runs) > 1 else ""
        console.print(Text.assemble(f"{label}{run.url}: ", (outcome.label, _STYLES[outcome])), soft_wrap=True)
        _print_lines(console, facts(run))
    if report.now_passing:
        console.print(Text(f"Listed in --expect, but passing now: {', '.join(report.now_passing)}"), soft_wrap=True)


def _print_findings(console: Console, report: Report, run: Run) -> None:
    where = f": {run.url}" if len(report.runs) > 1 else ""
    for section in sections(run):
        title = (section.title + where, _style(section.groups[0].first))
        console.print(Text.assemble(title, "\n", (section.note, "dim"), "\n"), soft_wrap=True)
        for group in section.groups:
            notes = "; ".join(filter(None, [group.first.case.id, report.excuse(group.first)]))
            console.print(Text.assemble((group.sentence, "bold"), f" ({notes})"), soft_wrap=True)
            _print_lines(console, explanation(group.first) + consequences(group))
    for result in filter(report.fails, unexplained(run)):
        console.print(
            Text.assemble((result.case.id, "bold"), " ", (result.label, _style(result)), where), soft_wrap=True
        )
        _print_lines(console, [("claim", result.case.claim), *explanation(result)])


def _style(result: Result) -> str:
    return "blue" if result.verdict is Verdict.WRONG and result.case.basis is Basis.CHOICE else _STYLES[result.verdict]


def _print_lines(console: Console, lines: list[tuple[str, str]]) -> None:
    for heading, text in lines:
        # Not wrapped, so that a command can be copied.
        console.print(Text.assemble((f"  {heading:<10}", "dim"), text), soft_wrap=True)
    console.print()


def _matrix(report: Report) -> Table:
    alone = len(report.runs) == 1
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    table.add_column("case", no_wrap=True)
    for number in range(1, len(report.runs) + 1):
        table.add_column(Text("verdict" if alone else f"[{number}]"), no_wrap=alone)
    if alone:
        table.add_column("why it was not decided", overflow="fold")
    for row in report.rows:
        cells = [Text(each.label + " *" * bool(report.excuse(each)), _style(each)) for each in row]
        notes = [Text(row[0].detail, "dim")] if alone else []
        table.add_row(Text(row[0].case.id), *cells, *notes)
    return table
