"""Sentences that every form of report shares."""

from logparity_conformance.noise import Noise, Sample
from logparity_conformance.reports.grouping import Group
from logparity_conformance.reports.symptoms import SYMPTOMS
from logparity_conformance.results import Result, Run
from logparity_conformance.verdicts import Verdict


def noise_figures(noise: Noise) -> dict[str, float | None]:
    samples = {"repeat": noise.repeat, "batch": noise.batch, "stepping": noise.stepping}
    sizes = {name: sample.gap.size if isinstance(sample, Sample) else None for name, sample in samples.items()}
    return sizes | {"grid": noise.grid, "tolerance": noise.tolerance}


def facts(run: Run) -> list[tuple[str, str]]:
    """About a whole run, each under a heading."""
    if run.problem:
        return [("problem", run.problem)]
    lines = [("model", run.model or ""), ("cases", run.tally)]
    if run.noise:
        figures = noise_figures(run.noise).items()
        lines.append(("noise", ", ".join(f"{name} {size:.2g}" for name, size in figures if size is not None)))
    if run.comparison:
        lines.append(("reference", f"Against {run.comparison.reference}, {run.comparison}"))
    return [*lines, ("load", f"{run.load.requests} requests, at most {run.load.tokens} generated tokens")]


def explanation(result: Result) -> list[tuple[str, str]]:
    """About one result, each under a heading."""
    commands = [("reproduce", command) for command in result.commands]
    if result.verdict is Verdict.WRONG:
        return [*commands, *contrast(result), ("remedy", result.case.remedy)]
    return [("reason", result.detail), *commands] if result.detail else commands


def contrast(result: Result) -> list[tuple[str, str]]:
    return [("expected", result.expected), ("actual", result.actual)]


def consequences(group: Group) -> list[tuple[str, str]]:
    """The cases that a group's first stands for."""
    lines = [("likewise", f"{SYMPTOMS[other.case.id]} ({other.case.id})") for other in group.others]
    return [*lines, ("blocks", ", ".join(result.case.id for result in group.blocked))] if group.blocked else lines
