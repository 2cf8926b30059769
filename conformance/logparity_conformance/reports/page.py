"""The report as one HTML page that loads nothing and runs nothing."""

from importlib.resources import files
from itertools import groupby

import jinja2

from logparity_conformance.clauses import CLAUSES
from logparity_conformance.reports.grouping import sections
from logparity_conformance.reports.plots import SIDE, plots_of
from logparity_conformance.reports.symptoms import SYMPTOMS
from logparity_conformance.reports.wording import explanation, facts
from logparity_conformance.results import Report


def as_html(report: Report) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = environment.from_string(files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    clauses = [
        (clause, CLAUSES[clause], list(rows)) for clause, rows in groupby(report.rows, lambda row: row[0].case.clause)
    ]
    helpers = {"facts": facts, "explanation": explanation, "sections": sections, "plots_of": plots_of}
    return template.render(report=report, clauses=clauses, symptoms=SYMPTOMS, side=SIDE, **helpers)
