"""How tokens and numbers are written, in every view."""

import json

from logparity_conformance.verdicts import printable
from logparity_contract.entries import Json

_LISTED_INPUTS = 3


def visible(text: object) -> str:
    return printable(str(text))


def quoted(text: str) -> str:
    return printable(json.dumps(text, ensure_ascii=False).replace("\\\\x", "\\x"))


def percent(share: float) -> str:
    return f"{share:.1%}" if share >= 0.001 or not share else f"{100 * share:.1g}%"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def side_line(side: Json) -> str:
    where = f" in {side['dtype']}" if side["dtype"] else f" at {side['source']}"
    inexact = f"; flagged as inexact in {', '.join(side['inexact'])}" if side["inexact"] else ""
    return visible(f"{side['model']} on {side['backend']}{where}{inexact}")


def closing_lines(summary: Json, verb: str) -> list[str]:
    """Whose results a data set's are, and how many."""
    names = summary["inputs"]
    data = ", ".join(names[:_LISTED_INPUTS]) + (
        f" and {len(names) - _LISTED_INPUTS:,} more" if names[_LISTED_INPUTS:] else ""
    )
    done = f"; {summary['resumed']} were done before" if summary["resumed"] else ""
    lines = [visible(f"{what}: {name}") for what, name in (("Data", data), ("Model", summary["model"])) if name]
    return [*lines, f"{summary[verb]} rows {verb}, {summary['bad']} bad, of {summary['rows']}{done}."]
