"""The report as Markdown, for a server's bug tracker."""

from collections.abc import Iterable, Iterator
from textwrap import indent

from logparity_conformance.reports.grouping import Group, sections, unexplained
from logparity_conformance.reports.symptoms import SYMPTOMS
from logparity_conformance.reports.wording import contrast, explanation, facts
from logparity_conformance.results import Report, Run


def as_markdown(report: Report) -> str:
    return "\n\n".join(block for run in report.runs for block in _server(report, run)) + "\n"


def _server(report: Report, run: Run) -> Iterator[str]:
    yield f"# logparity check: {report.outcome_of(run).label}"
    yield _verbatim([("server", run.url), *facts(run), ("seed", str(report.seed))])
    for section in sections(run):
        yield f"## {section.title}"
        yield section.note
        for group in section.groups:
            yield from _finding(group)
    if not run.problem and (failures := unexplained(run)):
        yield "## Could not be checked"
        for result in failures:
            yield f"Case `{result.case.id}`:"
            yield _verbatim(explanation(result))


def _finding(group: Group) -> Iterator[str]:
    yield f"### {group.sentence}"
    yield _fenced("sh", group.first.commands)
    yield _verbatim(contrast(group.first))
    yield f"This is case `{group.first.case.id}`."
    if group.others:
        yield "These probably have the same cause:"
    for other in group.others:
        yield f"- {SYMPTOMS[other.case.id]} (`{other.case.id}`)\n" + indent(_verbatim(contrast(other)), "  ")
    if group.blocked:
        yield f"It also keeps {', '.join(f'`{result.case.id}`' for result in group.blocked)} from being judged."


def _verbatim(lines: Iterable[tuple[str, str]]) -> str:
    return _fenced("text", (f"{heading:<10}{text}" for heading, text in lines))


def _fenced(language: str, lines: Iterable[str]) -> str:
    """A server's text has no line break and never starts a line, so it cannot close the fence."""
    return "\n".join([f"```{language}", *lines, "```"])
