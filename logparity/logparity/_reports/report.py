"""A comparison as plain text and numbers, which the terminal and the page lay out each in its own way."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rich.bar import Bar
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from logparity._reports.pages import render
from logparity._reports.text import quoted
from logparity_contract.entries import Json

_BAR_WIDTH, _WORST_IN_TERMINAL = 32, 5


@dataclass(frozen=True, slots=True)
class Cell:
    text: str
    interval: str = ""


@dataclass(frozen=True, slots=True)
class Figures:
    heads: list[str]
    rows: dict[str, list[Cell]]
    note: str


@dataclass(frozen=True, slots=True)
class Step:
    label: str
    value: float
    tokens: int


@dataclass(frozen=True, slots=True)
class Plot:
    title: str
    steps: list[Step]

    @property
    def most(self) -> float:
        return max(step.value for step in self.steps) or 1.0


@dataclass(frozen=True, kw_only=True)
class Report:
    """Its texts are safe to print."""

    sides: dict[str, str]
    verdict: str
    warnings: list[str]
    headline: dict[str, str]
    tables: list[Figures]
    plots: list[Plot]
    worst: list[Json]
    names: tuple[str, str]  # of those who gave the worst tokens' `a` and `b`
    trajectory: Sequence[Json] = ()  # the samples of one, for the page alone


def cell(figures: Json | None, name: str, form: str) -> Cell:
    if figures is None:
        return Cell("")
    interval = figures["intervals"].get(name)
    ends = [format(end, form) for end in interval or ()]
    return Cell(format(figures[name], form), " to ".join(ends) if len(set(ends)) > 1 else "")


def plots_of(result: Json, whose: str) -> list[Plot]:
    def steps(buckets: list[Json], form: str) -> list[Step]:
        return [
            Step(
                " to ".join(dict.fromkeys(format(bucket[end], form) for end in ("from", "to"))),
                bucket["mean_absolute_difference"],
                bucket["tokens"],
            )
            for bucket in buckets
        ]

    return [
        Plot("Mean |difference| by position", steps(result["by_position"], ",")),
        Plot(f"Mean |difference| by {whose} probability", steps(result["by_probability"], "g")),
    ]


def report_page(report: Report) -> Iterator[str]:
    return render("compare.html", report=report, figures=report.headline)


def print_report(console: Console, report: Report) -> None:
    for name, side in report.sides.items():
        console.print(Text.assemble((f"{name}  ", "bold"), side), soft_wrap=True)
    console.print(Text(f"\n{report.verdict}", "bold"), soft_wrap=True)
    for warning in report.warnings:
        console.print(Text(warning, "yellow"), soft_wrap=True)

    for figures in report.tables:
        table = Table(*(Column(head, overflow="fold") for head in figures.heads), box=None, pad_edge=False)
        for name, cells in figures.rows.items():
            # There is room for the first column's intervals alone.
            first = Text.assemble(cells[0].text, (f" ({cells[0].interval})" if cells[0].interval else "", "dim"))
            table.add_row(name, first, *(other.text for other in cells[1:]))
        console.print("", table, Text(figures.note, "dim"))

    for plot in report.plots if report.worst else ():
        table = Table.grid(Column(justify="right"), "", "", Column(justify="right", style="dim"), padding=(0, 2))
        for step in plot.steps:
            bar = Bar(plot.most, 0, step.value, width=_BAR_WIDTH, color="blue")
            table.add_row(step.label, bar, f"{step.value:.2g}", f"n={step.tokens:,}")
        console.print(Text(f"\n{plot.title}", "bold"), table)

    if report.worst:
        numbers = (Column(head, justify="right") for head in ("line", *report.names))
        table = Table(*numbers, Column("worst tokens, after their context", overflow="fold"), box=None, pad_edge=False)
        for token in report.worst[:_WORST_IN_TERMINAL]:
            text = Text.assemble((quoted(token["context"][-32:]), "dim"), " ", (quoted(token["token"]), "bold"))
            table.add_row(str(token["line"]), f"{token['a']:.3f}", f"{token['b']:.3f}", text)
        console.print("", table)
