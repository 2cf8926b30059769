"""What `choose` shows: one prompt's options, or the summary of a data set."""

import math
from collections.abc import Iterator

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from logparity._reports.pages import render
from logparity._reports.text import chance, counted, quoted, visible
from logparity._results import Choices
from logparity_contract.entries import Json

LITTLE_MASS = 0.1  # of the model's probability, below which the options together draw a warning
_BAR = 24
_LARGEST_MATRIX, _LISTED_CONFUSIONS = 10, 15
_CAUSES = "Unless the options are long, the model expects something else there: look at the prompt's end"


def print_choices(console: Console, choices: Choices) -> None:
    table = Table(
        "option", Column("probability", justify="right"), "", Column("logprob", justify="right"), "tokens", box=None
    )
    for option in sorted(choices.options, key=lambda option: -option.probability):
        tokens = " ".join(quoted(token.text) for token in option.tokens)
        cells = (f"{option.probability:.4f}", "█" * round(_BAR * option.probability), f"{option.logprob:.3f}", tokens)
        table.add_row(Text(visible(option.text)), *map(Text, cells))
    console.print(table)
    if choices.healed:
        console.print(Text(f"healed: {quoted(choices.healed)} is scored with each option"))
    if choices.inexact:
        console.print(Text(visible(f"inexact: {', '.join(choices.inexact)}")))
    mass = sum(math.exp(option.counted_logprob) for option in choices.options)
    if uncounted := sum(option.uncounted for option in choices.options):
        console.print(
            Text(
                f"counted: {_percent(mass)}; other spellings of the terminator hold at most {_percent(uncounted)} more"
            )
        )
    if mass < LITTLE_MASS:
        warning = f"Warning: the options together hold {_percent(mass)} of the model's probability. {_CAUSES}."
        Console(stderr=True).print(Text(warning), soft_wrap=True)


def low_mass_warning(summary: Json) -> str:
    return (
        f"Warning: in {summary['low_mass']:,} of {counted(summary['labelled'], 'row')} the options together hold under "
        f"{LITTLE_MASS:.0%} of the model's probability (the mean of all is {_percent(summary['mean_mass'])}). "
        f"{_CAUSES} with --dry-run."
    )


def print_summary(console: Console, summary: Json) -> None:
    answers = summary["answers"]
    if answers and answers["judged"]:
        heads, rows = _confusion(answers)
        table = Table(*(Column(Text(head), justify="right") for head in heads), box=None)
        for row in rows:
            table.add_row(*map(Text, row))
        console.print(table, "", _calibration_plot(answers), "")
    for line in (*_warnings(summary), *_verdicts(summary)):
        console.print(Text(line), soft_wrap=True)


def summary_page(summary: Json) -> Iterator[str]:
    answers = summary["answers"] if summary["answers"] and summary["answers"]["judged"] else None
    figures = {"rows": f"{summary['rows']:,}", "bad": f"{summary['bad']:,}"}
    if answers:
        figures |= {
            "accuracy": f"{answers['accuracy']:.1%}",
            "calibration error": f"{answers['calibration_error']:.3f}",
        }
    return render(
        "choose.html",
        figures=figures,
        verdicts=_verdicts(summary),
        warnings=_warnings(summary),
        answers=answers,
        confusion=answers and _confusion(answers),
    )


def _percent(share: float) -> str:
    return chance(math.log(share)) if share else "0%"


def _verdicts(summary: Json) -> list[str]:
    lines, answers = [], summary["answers"]
    if answers and answers["judged"]:
        low, high = answers["accuracy_interval"]
        lines.append(
            f"Accuracy {answers['accuracy']:.1%} ({low:.1%} to {high:.1%}): {answers['correct']:,} of "
            f"{counted(answers['judged'], 'row')}. Calibration error {answers['calibration_error']:.3f}."
        )
    done = f"; {summary['resumed']} were done before" if summary["resumed"] else ""
    lines += [visible(f"Model: {summary['model']}")] if summary["model"] else []
    return [*lines, f"{summary['labelled']} rows labelled, {summary['bad']} bad, of {summary['rows']}{done}."]


def _warnings(summary: Json) -> list[str]:
    answers = summary["answers"] or {"unanswered": 0, "unmatched": 0, "first_unmatched": None}
    example = quoted((answers["first_unmatched"] or "")[:60])
    counts = {
        "Rows shortened to fit the context": summary["shortened"],
        "Rows whose values the proxy flagged as inexact": summary["inexact"],
        "Rows left out of the accuracy for want of a known answer": answers["unanswered"],
        f"Rows left out of the accuracy since their answer is no label, such as {example}": answers["unmatched"],
    }
    lines = [f"{what}: {count:,}." for what, count in counts.items() if count]
    return [*lines, low_mass_warning(summary)] if summary["low_mass"] else lines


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
        span = f"{found['from']:.1f} to {found['to']:.1f}"
        table.add_row(span, f"{found['rows']:,}", f"{found['accuracy']:.0%}", "".join(bar))
    return table
