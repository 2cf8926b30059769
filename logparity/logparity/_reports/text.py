"""How tokens and numbers are written, in every view."""

import json
import math

from logparity_conformance.verdicts import printable
from logparity_contract.entries import Json


def visible(text: object) -> str:
    return printable(str(text))


def quoted(text: str) -> str:
    return printable(json.dumps(text, ensure_ascii=False).replace("\\\\x", "\\x"))


def chance(logprob: float) -> str:
    probability = math.exp(logprob)
    return f"{probability:.1%}" if probability >= 0.001 else f"{probability:.0e}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def side_line(side: Json) -> str:
    where = f" in {side['dtype']}" if side["dtype"] else f" at {side['source']}"
    inexact = f"; flagged as inexact in {', '.join(side['inexact'])}" if side["inexact"] else ""
    return visible(f"{side['model']} on {side['backend']}{where}{inexact}")
