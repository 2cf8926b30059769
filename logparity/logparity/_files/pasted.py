"""What comes along when a table is copied from a chat or a page: a Markdown fence, and prose around it."""

import re
from collections.abc import Iterable, Sequence

from logparity._errors import CommandError

_FENCE = re.compile(r"\s*(```+|~~~+)\s*([\w.+-]*)\s*")
_RULE = re.compile(r":?-{3,}:?|:-+:?|-+:")


def is_fence(line: str) -> bool:
    return _FENCE.fullmatch(line.lstrip("\ufeff")) is not None


def is_rule(cells: Sequence[str]) -> bool:
    """The line below the header of a Markdown table."""
    return any(cells) and all(_RULE.fullmatch(cell) for cell in cells if cell)


def fence_before_json(opening: Sequence[str]) -> int:
    """Its line among a file's first, or 0. One that follows an odd number of quotes is inside a CSV's cell."""
    quotes = 0
    for number, line in enumerate(opening, 1):
        if line.lstrip("\ufeff \t").startswith(("{", "[")):
            break
        following = next((later.strip() for later in opening[number:] if later.strip()), "")
        if is_fence(line) and not quotes % 2 and following.startswith(("{", "[")):
            return number
        quotes += line.count('"')
    return 0


def count_below(lines: Iterable[str], closing: int, name: str) -> int:
    """`lines` follow the fence that closes in line `closing`, which is counted too."""
    count = 1
    for number, line in enumerate(lines, closing + 1):
        if is_fence(line):
            raise CommandError(f"{name}, line {number}: a second fenced block begins. Keep only the one with the rows.")
        count += bool(line.strip())
    return count
