"""`compare` and `compare_rollouts`."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from logparity._client.calls import patient_asker
from logparity._client.clients import Client
from logparity._client.connected import Connected
from logparity._client.rows import Data
from logparity._datasets import extras
from logparity._errors import CommandError, as_public
from logparity._files.objects import rows_in
from logparity._files.reading import Row
from logparity._measuring.comparison import Method, PromptComparison
from logparity._measuring.prompts import DEFAULT_PROMPTS, prompts_in, read_prompts
from logparity._measuring.rollout_comparison import Reported, RolloutComparison
from logparity._measuring.rollouts import Rollout, read_rollouts, rollouts_in
from logparity._measuring.side import Side
from logparity._measuring.spool import spooling
from logparity._measuring.windows import Windows
from logparity._reports.comparison import comparison_report
from logparity._reports.notebook import framed
from logparity._reports.progress import progress_bar
from logparity._reports.report import Report, report_page
from logparity._reports.rollouts import rollouts_report
from logparity._requests import background
from logparity_contract.entries import Json

Item = TypeVar("Item")

MEASURING_TIMEOUT = 3600  # seconds; a server that takes a call for each token is long over a whole context


@dataclass(frozen=True, repr=False)
class Comparison:
    """How far two sides differ. `details` is what the command's `--json` writes. A notebook shows the whole report."""

    details: Json = field(repr=False)

    @property
    def kl(self) -> float:
        """The mean KL divergence for a token, in nats. For rollouts it takes their temperature into account."""
        return float(self.details["kl_as_meant" if self.details["kind"] == "rollouts" else "kl"])

    @property
    def verdict(self) -> str:
        """In words: whether they differ, and whether that is little or much."""
        return self._report.verdict

    def why_it_fails(self, max_kl: float) -> str | None:
        """None if it passes. Other templates or tokenizers fail too, since no KL shows them."""
        result = self.details
        if not self.kl <= max_kl:
            return f"the KL is {self.kl:.3g}, which is above the limit of {max_kl:g}"
        if kinds := [mismatch["kind"].replace("_", " ") for mismatch in result.get("mismatches", ())]:
            return f"the sides differ in their {' and '.join(kinds)}, which no KL on the same tokens shows"
        if result.get("diagnosis", {}).get("meaning") == "shifted":
            return "the file's values are shifted by one place"
        if any(result[side]["inexact"] for side in "ab" if side in result):
            return "a side's values are flagged as inexact, so their KL shows nothing"
        return None

    def to_html(self) -> str:
        """The report, as a page that loads nothing."""
        return "".join(report_page(self._report))

    @property
    def _report(self) -> Report:
        return (rollouts_report if self.details["kind"] == "rollouts" else comparison_report)(self.details)

    def __repr__(self) -> str:
        return "\n".join([self.verdict, *self._report.warnings])

    def _repr_html_(self) -> str:
        return framed(self.to_html())


@as_public()
def compare(
    a: Connected | str,
    b: Connected | str,
    prompts: Data | None = None,
    *,
    generate: bool = False,
    max_tokens: int = 64,
    alternatives: int = 20,
    window: int | None = None,
    concurrency: int = 4,
    encoding: str | None = None,
    progress: bool = True,
) -> Comparison:
    """Has two models score the same tokens.

    - `a`, `b`: each a client, a server's URL, or a model to run here on the CPU; `a` is the one that you trust
    - `prompts`: texts or lists of messages, or a file of them; by default 16 short texts
    - `generate`: score `a`'s reply to each text, of up to `max_tokens`, in place of the text
    - `alternatives`: the length of the lists that the KL is worked out from
    """
    _check_counts(alternatives, concurrency, max_tokens)
    source, read, count = _source(DEFAULT_PROMPTS if prompts is None else prompts, encoding, read_prompts, prompts_in)

    async def measure(on_progress: Callable[[int, int], None]) -> Json:
        sides = await _meet(one, concurrency), await _meet(other, concurrency)
        method = Method(
            windows=Windows.within(sides, window),
            alternatives=alternatives,
            generates=generate,
            max_tokens=max_tokens,
            concurrency=concurrency,
        )
        return await PromptComparison(*sides, method, source).run(read(), count, on_progress)

    with client_for(a) as one, client_for(b) as other, progress_bar("prompts", is_wanted=progress) as on_progress:
        return Comparison(background.run(measure(on_progress)))


@as_public()
def compare_rollouts(
    rollouts: Data,
    b: Connected | str,
    *,
    alternatives: int = 20,
    concurrency: int = 4,
    encoding: str | None = None,
    progress: bool = True,
) -> Comparison:
    """Holds the logprobs that a sampler reported against a model's own, and says what they mean.

    - `rollouts`: dictionaries with `prompt_token_ids`, `token_ids` and `logprobs`, or a trajectory's samples; or a
      JSONL or Parquet file of either
    """
    _check_counts(alternatives, concurrency)
    source, read, count = _source(rollouts, encoding, _rollouts_in_file, rollouts_in)

    async def measure(on_progress: Callable[[int, int], None]) -> Json:
        side = await _meet(client, concurrency)
        comparison = RolloutComparison(side, source, kept, alternatives=alternatives, concurrency=concurrency)
        return await comparison.run(read(), count, on_progress)

    with client_for(b) as client, spooling(Reported) as kept, progress_bar("rollouts", is_wanted=progress) as shown:
        return Comparison(background.run(measure(shown)))


def _rollouts_in_file(path: Path, encoding: str | None) -> Iterator[Rollout]:
    if path.suffix.lower() == ".parquet":
        return rollouts_in(extras.parquet().ParquetRows(path, str(path)), str(path))
    return read_rollouts(path, encoding)


def is_url(side: str) -> bool:
    """Also `localhost:8000`, which is then told what a URL looks like. No model's name has a colon."""
    return ":" in side and not Path(side).exists()


def measuring_client(side: str, *, model: str | None = None, api_key: str = "", **settings: Any) -> Client:
    """No key is taken from the environment, since it is for one server. A GPU here may be that server's."""
    if not is_url(side):
        return Client._on_engine(side, settings | {"device": settings.get("device") or "cpu"})
    try:
        return Client(
            side, model=model, api_key=api_key, timeout=MEASURING_TIMEOUT, tokenizer=settings.get("tokenizer")
        )
    except ValueError as error:
        raise CommandError(f"Cannot connect: {error}.") from None


@contextmanager
def client_for(side: Connected | str) -> Iterator[Connected]:
    if isinstance(side, Connected):
        yield side
        return
    with measuring_client(os.fspath(side)) as client:
        yield client


async def _meet(client: Connected, concurrency: int) -> Side:
    return await Side.meet(await patient_asker(client, concurrency), afresh=True)


def _check_counts(*counts: int) -> None:
    if min(counts) < 1:
        raise CommandError("alternatives, concurrency and max_tokens must be at least 1.")


def _source(
    given: Data,
    encoding: str | None,
    from_file: Callable[[Path, str | None], Iterator[Item]],
    from_rows: Callable[[Iterable[Row], str], Iterator[Item]],
) -> tuple[str, Callable[[], Iterator[Item]], int]:
    """Its name, how to read it, and its length. Reading it whole first finds a bad line before any server works."""
    if isinstance(given, str | os.PathLike):
        if not Path(given).is_file():
            raise CommandError(f"{os.fspath(given)} is not a file.")
        name, read = os.fspath(given), partial(from_file, Path(given), encoding)
    else:
        name, read = "the data", partial(from_rows, rows_in(given, "prompt"), "the data")
    if not (count := sum(1 for _ in read())):
        raise CommandError(f"{name} is empty.")
    return name, read, count
