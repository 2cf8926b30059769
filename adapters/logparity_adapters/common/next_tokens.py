"""Scoring on servers that only list the best next tokens: a greedy run is valid as far as it follows the tokens."""

from collections.abc import Awaitable, Callable, Sequence
from itertools import takewhile

from logparity_contract.entries import Entry, measured

# The best tokens at one position, best first. An id is None where the server does not tell which token it is.
Row = Sequence[tuple[int | None, float]]
# The rows of a greedy run after a prefix, for as long as the run agrees with the expected tokens, and one more.
# None where no text gives that prefix.
Run = Callable[[Sequence[int], Sequence[int]], Awaitable[list[Row] | None]]

_LONGEST_CHARACTER = 4


async def greedy_rows(tokens: Sequence[int], positions: Sequence[int], run: Run) -> dict[int, Row]:
    found: dict[int, Row] = {}
    wanted = set(positions)
    for position in positions:
        if position in found:
            continue
        end = position + 1
        while end in wanted:
            end += 1
        # A prefix that ends inside a character is no text, but a run from before it may pass through.
        for start in range(position, max(0, position - _LONGEST_CHARACTER), -1):
            if start < position and start in found:
                break
            if (rows := await run(tokens[:start], tokens[start:end])) is not None:
                found.update(enumerate(rows, start))
                break
    return found


def entry_in(row: Row, token: int, count: int, logprob: float | None = None) -> Entry:
    """The alternatives end before the first that is not known for certain, so that no list has a hole."""
    seen: set[int] = set()

    def is_certain(pair: tuple[int | None, float]) -> bool:
        if pair[0] is None or pair[0] in seen:
            return False
        seen.add(pair[0])
        return True

    certain = [(other, value) for other, value in takewhile(is_certain, row) if other is not None]
    if logprob is None:
        logprob = next((value for other, value in row if other == token), None)
    return measured(token, logprob, certain, count)
