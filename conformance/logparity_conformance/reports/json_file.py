"""The report as JSON. Within one version, fields are only ever added."""

import json
import math

from logparity_conformance.reports.grouping import Group, sections
from logparity_conformance.reports.wording import noise_figures
from logparity_conformance.results import Report, Result, Run
from logparity_conformance.same_model import Comparison
from logparity_conformance.verdicts import Verdict
from logparity_conformance.wire import Json

VERSION = 1


def as_json(report: Report) -> str:
    document = {
        "version": VERSION,
        "outcome": report.outcome,
        "strict": report.strict,
        "seed": report.seed,
        "servers": [_server(report, run) for run in report.runs],
        "cases": [_case(report, run, result) for run in report.runs for result in run.results],
    }
    return json.dumps(document, indent=2, allow_nan=False) + "\n"


def _server(report: Report, run: Run) -> Json:
    return {
        "url": run.url,
        "model": run.model,
        "outcome": report.outcome_of(run),
        "problem": run.problem,
        "requests": run.load.requests,
        "max_generated_tokens": run.load.tokens,
        "noise": run.noise and _finite(noise_figures(run.noise)),
        "reference": run.comparison and _comparison(run.comparison),
        "findings": [_finding(group) for section in sections(run) for group in section.groups],
    }


def _finding(group: Group) -> Json:
    return {
        "sentence": group.sentence,
        "basis": group.first.case.basis,
        "cases": [result.case.id for result in (group.first, *group.others)],
        "blocked": [result.case.id for result in group.blocked],
    }


def _comparison(comparison: Comparison) -> Json:
    figures = ("mean_difference", "largest_difference", "top1_agreement", "kl")
    return {
        "name": comparison.reference,
        "verdict": comparison.match,
        "tokens": comparison.tokens,
        **_finite({name: getattr(comparison, name) for name in figures}),
        "prompt_tokens": dict(zip(("server", "reference"), comparison.prompt_tokens, strict=True)),
    }


def _case(report: Report, run: Run, result: Result) -> Json:
    return {
        "id": result.case.id,
        "clause": result.case.clause,
        "verdict": result.verdict,
        "url": run.url,
        "basis": result.case.basis,
        "claim": result.case.claim,
        "fails_run": report.fails(result),
        "reason": result.detail or None,
        "expected": result.expected or None,
        "actual": result.actual or None,
        "remedy": result.case.remedy if result.verdict is Verdict.WRONG else None,
        "curl": result.commands,
    }


def _finite(figures: dict[str, float | None]) -> Json:
    return {name: size if size is not None and math.isfinite(size) else None for name, size in figures.items()}
