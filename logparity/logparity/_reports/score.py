"""The views of a text's score."""

import bisect
import codecs
import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from logparity._reports.pages import render
from logparity._reports.text import closing_lines, counted, quoted, side_line, visible
from logparity_contract.entries import Json

_EDGES = (1, 2, 4, 7, 10)  # of minus the logprob, between the shades
_LEGEND = ("above -1", "to -2", "to -4", "to -7", "to -10", "below")
# Both colours are set, so that they can be read on any terminal's background.
SHADES = (*((shade, "#000000") for shade in ("#fff3c4", "#ffd98a", "#ffab5e", "#f7704a")), ("#b81d27", "#ffffff"))
_STYLES = ("", *(f"{text} on {shade}" for shade, text in SHADES))
_MOST_SURPRISING, _RUNS_AT_ONCE = 5, 1000


@dataclass(frozen=True, slots=True)
class Run:
    """A token, or the few that spell one character between them."""

    text: str
    tokens: list[Json]

    @property
    def is_counted(self) -> bool:
        return any(token["counted"] for token in self.tokens)

    @property
    def shade(self) -> int:
        return bisect.bisect(_EDGES, -sum(token["logprob"] or 0 for token in self.tokens if token["counted"]))

    @property
    def shown(self) -> str:
        """A line break gets a sign, so that it has something to colour."""
        lines = self.text.replace("\t", "    ").split("\n")
        return "↵\n".join(map(visible, lines))


def runs_of(tokens: Iterable[Json]) -> Iterator[Run]:
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    text, held = "", []
    for token in tokens:
        held.append(token)
        data = token["token"].encode() if token["bytes"] is None else bytes(token["bytes"])
        text += decoder.decode(data)
        if not decoder.getstate()[0]:
            yield Run(text, held)
            text, held = "", []
    if held:
        yield Run(text + decoder.decode(b"", final=True), held)


def _figures(score: Json) -> dict[str, str]:
    return {
        "logprob": f"{score['logprob']:,.3f}",
        "perplexity": f"{score['perplexity']:,.2f}",
        "bits per byte": f"{score['bits_per_byte']:.3f}",
    }


def _extent(score: Json) -> str:
    scored, windows = f"{counted(score['scored_tokens'], 'token')} scored", score["windows"]
    if windows["count"] == 1:
        return f"{scored}; the first has no value."
    return f"{scored} in {windows['count']:,} windows of {windows['size']:,}, with a stride of {windows['stride']:,}."


def print_score(console: Console, score: Json) -> None:
    runs = runs_of(score["tokens"])
    while some := list(islice(runs, _RUNS_AT_ONCE)):
        console.print(Text.assemble(*((run.shown, _STYLES[run.shade]) for run in some)), soft_wrap=True, end="")
    console.print("\n")
    if console.color_system and not console.no_color:
        shades = [(f" {name} ", style) for name, style in zip(_LEGEND, _STYLES, strict=True)]
        console.print(Text.assemble("logprob:", *shades), end="\n\n")

    table = Table("most surprising", Column("logprob", justify="right"), "the model expected", box=None, pad_edge=False)
    counting = (token for token in score["tokens"] if token["counted"])
    for token in heapq.nsmallest(_MOST_SURPRISING, counting, key=lambda token: token["logprob"]):
        expected = ", ".join(f"{quoted(best['token'])} {best['logprob']:.2f}" for best in token["top_logprobs"][:3])
        table.add_row(Text(quoted(token["token"])), f"{token['logprob']:.3f}", Text(expected))
    console.print(table)
    console.print()
    console.print(Text("   ".join(f"{name} {value}" for name, value in _figures(score).items()), "bold"))
    console.print(Text(f"{_extent(score)}\n{side_line(score)}"), soft_wrap=True)


def score_page(score: Json) -> Iterator[str]:
    runs = runs_of(score["tokens"])
    return render("score.html", score=score, runs=runs, figures=_figures(score), extent=_extent(score), legend=_LEGEND)


def rows_lines(summary: Json) -> list[str]:
    """The summary of a data set."""
    counts = {
        "Rows whose values were flagged as inexact": summary["inexact"],
        "Rows with a control token's name, which was read as plain text; see --control-tokens": summary["literal"],
    }
    lines = [f"{what}: {count:,}." for what, count in counts.items() if count]
    if summary["scored"]:
        totals = ", ".join(f"{name} {value}" for name, value in _figures(summary).items())
        lines.append(f"Over {counted(summary['scored_tokens'], 'token')}: {totals}.")
    return lines + closing_lines(summary, "scored")


def rows_page(summary: Json) -> Iterator[str]:
    return render("rows.html", lines=rows_lines(summary), figures=_figures(summary) if summary["scored"] else {})
