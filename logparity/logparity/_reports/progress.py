"""What a long run shows meanwhile, on standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Never

from tqdm import tqdm

from logparity._reports.text import visible


@contextmanager
def progress_bar(unit: str, *, is_wanted: bool = True) -> Iterator[Callable[[int, int], None]]:
    """Yields a function that takes how much is done, and of how much. Only a terminal or a notebook shows it."""
    if not (is_wanted and (sys.stderr.isatty() or "ipykernel" in sys.modules)):
        yield lambda done, total: None
        return
    with ExitStack() as stack:
        bars: list[tqdm[Never]] = []

        def show(done: int, total: int) -> None:
            if not bars:  # what was done before is left out of the rate
                bars.append(stack.enter_context(tqdm(initial=done, total=total, unit=f" {unit}", leave=False)))
            bars[0].update(done - bars[0].n)

        yield show


def say(text: str) -> None:
    tqdm.write(visible(text), file=sys.stderr)  # above any bar
