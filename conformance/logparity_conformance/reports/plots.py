"""Lays out the plots of a server against its reference, in the coordinates of the page's SVG."""

import math
from dataclasses import dataclass

from logparity_conformance.same_model import Comparison
from logparity_conformance.verdicts import quoted

SIDE = 300
_DEEPEST = 30  # a sentinel must not squeeze every real value into a corner
_DECADES = range(-6, 2)


@dataclass(frozen=True, slots=True)
class Dot:
    x: float
    y: float
    picked: bool
    title: str


@dataclass(frozen=True, slots=True)
class Plot:
    title: str
    x_label: str
    y_label: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    dots: list[Dot]
    diagonal: bool = False


def plots_of(comparison: Comparison) -> list[Plot]:
    points = sorted(comparison.points, key=lambda point: point.picked)  # picks are drawn last, on top
    lowest = min((min(point.server, point.reference) for point in points), default=0.0)
    depth = 5 * math.ceil(min(max(-lowest, 1), _DEEPEST) / 5)

    def across(value: float) -> float:
        return _place(value, -depth, 0)

    def up(decade: float) -> float:
        return SIDE - _place(decade, _DECADES[0], _DECADES[-1])

    values, differences = [], []
    for point in points:
        title = f"{quoted(point.token, 40)}: server {point.server:.5g}, reference {point.reference:.5g}"
        decade = math.log10(max(abs(point.server - point.reference), 1e-30))
        values.append(Dot(across(point.reference), SIDE - across(point.server), point.picked, title))
        differences.append(Dot(across(point.reference), up(decade), point.picked, title))
    ticks = [(across(value), str(value)) for value in range(-depth, 1, depth // 5)]
    decades = [(up(decade), f"{10.0**decade:g}") for decade in _DECADES]
    flipped = [(SIDE - place, label) for place, label in ticks]
    return [
        Plot("Server against reference", "reference logprob", "server logprob", ticks, flipped, values, diagonal=True),
        Plot("Size of the difference", "reference logprob", "difference in nats", ticks, decades, differences),
    ]


def _place(value: float, low: float, high: float) -> float:
    return SIDE * (min(max(value, low), high) - low) / (high - low)
