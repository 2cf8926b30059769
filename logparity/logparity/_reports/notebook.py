"""How results show themselves in a notebook. Styles are inline, since they would otherwise reach the whole page."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from itertools import islice

from logparity._reports.pages import render
from logparity._reports.score import SHADES, runs_of
from logparity_contract.entries import Json

_MOST_TOKENS = 2000


def bars(probabilities: Mapping[str, float], mass: float, model: str, inexact: Sequence[str]) -> str:
    ranked = sorted(probabilities.items(), key=lambda pair: -pair[1])
    return "".join(render("bars.html", ranked=ranked, mass=mass, model=model, inexact=inexact))


def tokens(described: Iterable[Json], count: int, figures: Json) -> str:
    runs = runs_of(islice(described, _MOST_TOKENS))
    return "".join(render("tokens.html", runs=runs, shades=SHADES, hidden=max(0, count - _MOST_TOKENS), **figures))


def framed(page: str) -> str:
    """A whole report."""
    return f'<iframe sandbox srcdoc="{escape(page)}" style="width: 100%; height: 40rem; border: 0"></iframe>'
