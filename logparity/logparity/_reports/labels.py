"""What `choose` shows: one prompt's options, or the summary of a data set."""

import math
from collections.abc import Iterable, Iterator

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from logparity._reports.judged import coverage, doubts, verdicts
from logparity._reports.pages import render
from logparity._reports.text import closing_lines, counted, percent, quoted, visible
from logparity_contract.entries import Json

LITTLE_MASS = 0.1  # of the model's probability, below which the options together draw a warning
_BAR = 24
_LARGEST_MATRIX, _LISTED_CONFUSIONS = 10, 15
EXPECTED_TOKENS = 5  # which that warning lists
ADVICE = "Unless the options are long, reword them or look at the prompt's end"
_WORST_IN_TERMINAL, _SHOWN_CHARACTERS = 5, 60


def print_options(console: Console, options: Iterable[tuple[str, float, float, Iterable[str]]]) -> None:
    """Each has its text, probability, logprob and tokens."""
    table = Table(
        "option", Column("probability", justify="right"), "", Column("logprob", justify="right"), "tokens", box=None
    )
    for text, probability, logprob, tokens in sorted(options, key=lambda option: -option[1]):
        cells = (percent(probability), "█" * round(_BAR * probability), f"{logprob:.3f}", " ".join(map(quoted, tokens)))
        table.add_row(Text(visible(text)), *map(Text, cells))
    console.print(table)


def instead(tokens: Iterable[Json]) -> str:
    """What the model would rather write."""
    return ", ".join(f"{quoted(token['token'])} {percent(math.exp(token['logprob']))}" for token in tokens)


def low_mass_warning(summary: Json) -> str:
    warning = (
        f"Warning: in {summary['low_mass']:,} of {counted(summary['labelled'], 'row')} the options together hold under "
        f"{LITTLE_MASS:.0%} of the model's probability (the mean of all is {percent(summary['mean_mass'])})."
    )
    if expected := summary["expected"]:
        where = f"In {_place(expected)}" if expected["line"] else "In one"
        warning += f" {where} it expects {instead(expected['tokens'])}."
    return f"{warning} {ADVICE}, with --dry-run."


def _place(row: Json) -> str:
    return visible(f"{row['input']}, line {row['line']}" if row["input"] else f"line {row['line']}")


def print_summary(console: Console, summary: Json) -> None:
    answers = summary["answers"]
    if answers and answers["judged"]:
        console.print(_table(*_confusion(answers)), "", _calibration_plot(answers), "", _table(*coverage(answers)), "")
    if worst := summary["worst_rows"][:_WORST_IN_TERMINAL]:
        heads, rows = _mistakes(worst, _SHOWN_CHARACTERS)
        table = Table(*(Column(head, overflow="fold") for head in heads), box=None)
        for row in rows:
            table.add_row(*map(Text, row))
        console.print(table, "")
    for line in summary_lines(summary):
        console.print(Text(line), soft_wrap=True)


def _table(heads: list[str], rows: list[list[str]]) -> Table:
    table = Table(*(Column(Text(head), justify="right") for head in heads), box=None)
    for row in rows:
        table.add_row(*map(Text, row))
    return table


def summary_lines(summary: Json) -> list[str]:
    prompt = summary["prompt"]
    shown = quoted(prompt if len(prompt) <= 2 * _SHOWN_CHARACTERS else prompt[: 2 * _SHOWN_CHARACTERS] + "…")
    return [*_warnings(summary), *verdicts(summary), f"Prompt: {shown}", *closing_lines(summary, "labelled")]


def _mistakes(worst: list[Json], characters: int | None = None) -> tuple[list[str], list[list[str]]]:
    rows = [
        [
            _place(row),
            *map(visible, (row["text"][:characters], row["choice"], row["answer"])),
            percent(row["answer_probability"]),
        ]
        for row in worst
    ]
    return ["most wrong", "row", "chosen", "answer", "its probability"], rows


def summary_page(summary: Json) -> Iterator[str]:
    answers = summary["answers"] if summary["answers"] and summary["answers"]["judged"] else None
    figures = {"rows": f"{summary['rows']:,}", "bad": f"{summary['bad']:,}"}
    if answers:
        figures |= {
            "accuracy": f"{answers['accuracy']:.1%}",
            "baseline": f"{answers['baseline']['accuracy']:.1%}",
            "calibration error": f"{answers['calibration_error']:.1%}",
        }
    return render(
        "choose.html",
        figures=figures,
        verdicts=verdicts(summary) + closing_lines(summary, "labelled"),
        prompt=summary["prompt"].split("\n"),
        mistakes=_mistakes(summary["worst_rows"]),
        warnings=_warnings(summary),
        answers=answers,
        confusion=answers and _confusion(answers),
        coverage=answers and coverage(answers),
    )


def _warnings(summary: Json) -> list[str]:
    answers = summary["answers"] or {"unanswered": 0, "unmatched": 0, "first_unmatched": None}
    example = quoted((answers["first_unmatched"] or "")[:60])
    counts = {
        "Rows shortened to fit the context": summary["shortened"],
        "Rows whose values the proxy flagged as inexact": summary["inexact"],
        "Rows in which a thought was cut short": summary["thoughts_cut"],
        "Rows left out of the accuracy for want of a known answer": answers["unanswered"],
        f"Rows left out of the accuracy since their answer is no label, such as {example}": answers["unmatched"],
    }
    lines = [f"{what}: {count:,}." for what, count in counts.items() if count]
    return [*lines, *([low_mass_warning(summary)] if summary["low_mass"] else []), *doubts(summary)]


def _confusion(answers: Json) -> tuple[list[str], list[list[str]]]:
    """A matrix, or with many labels the most frequent mistakes."""
    labels = list(map(visible, answers["labels"]))
    counts = {(cell["answer"], cell["choice"]): cell["rows"] for cell in answers["confusion"]}
    if len(labels) > _LARGEST_MATRIX:
        mistakes = sorted((pair for pair in counts if pair[0] != pair[1]), key=lambda pair: -counts[pair])
        rows = [[labels[answer], labels[choice], f"{counts[answer, choice]:,}"] for answer, choice in mistakes]
        return ["answer", "mistaken for", "rows"], rows[:_LISTED_CONFUSIONS]
    places = range(len(labels))
    rows = [[labels[answer], *(f"{counts.get((answer, choice), 0):,}" for choice in places)] for answer in places]
    return ["answer \\ choice", *labels], rows


def _calibration_plot(answers: Json) -> Table:
    heads = (Column(head, justify="right") for head in ("probability", "rows", "right"))
    table = Table(*heads, "│ is where the bar should end", box=None)
    for found in answers["calibration"]:
        bar = list(("█" * round(_BAR * found["accuracy"])).ljust(_BAR))
        bar.insert(round(_BAR * found["probability"]), "│")
        span = f"{found['from']:.0%} to {found['to']:.0%}"
        table.add_row(span, f"{found['rows']:,}", f"{found['accuracy']:.0%}", "".join(bar))
    return table
