"""Holds the logprobs in a file of rollouts against B's raw values for the same tokens."""

import statistics
from collections.abc import Callable, Iterable
from contextlib import aclosing
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from logparity._errors import CommandError, LogparityError, at
from logparity._measuring import intervals
from logparity._measuring.breakdown import Breakdown
from logparity._measuring.differences import with_intervals
from logparity._measuring.intervals import GROUPS
from logparity._measuring.meanings import Diagnosis
from logparity._measuring.ratios import Ratios, kl_estimate
from logparity._measuring.rollouts import Rollout
from logparity._measuring.samplers import Settings, log_ratio
from logparity._measuring.side import Scored, Side
from logparity._measuring.spool import Spool
from logparity._requests.in_order import in_order
from logparity_contract.entries import Json

FORMAT_VERSION = 1
_SHOWN_SAMPLES = 20


class Reported(NamedTuple):
    scored: Scored
    value: float


class RolloutComparison:
    def __init__(self, side: Side, source: str, kept: Spool[Reported], *, alternatives: int, concurrency: int) -> None:
        self._kept = kept
        self._side, self._source = side, source
        self._alternatives, self._concurrency = alternatives, concurrency
        self._of_tokens, self._of_rollouts = Ratios(), Ratios()
        self._diagnosis = Diagnosis(side.vocabulary.size)
        self._breakdown = Breakdown(side)
        self._tokens, self._kl = [0] * GROUPS, [0.0] * GROUPS
        self._rollouts = self._skipped = self._missing = self._masked = 0
        self._unknown_masks: set[str] = set()
        self._shown: list[Json] = []

    async def run(self, rollouts: Iterable[Rollout], count: int, on_progress: Callable[[int, int], None]) -> Json:
        on_progress(0, count)
        async with aclosing(in_order(rollouts, self._score, self._concurrency)) as results:
            async for rollout, scored in results:
                self._add(rollout, scored)
                on_progress(self._rollouts + self._skipped, count)
        if not self._rollouts:
            raise CommandError(f"{self._source} has no sampled token with a logprob.")
        diagnosis, settings = self._diagnosis.describe()
        kl = intervals.positive_mean(self._kl, self._tokens)
        return {
            "version": FORMAT_VERSION,
            "kind": "rollouts",
            **with_intervals({"kl": kl}),
            "kl_as_meant": kl.value if settings is None else self._kl_under(settings),
            "diagnosis": diagnosis,
            "token_ratios": self._of_tokens.figures(),
            "rollout_ratios": self._of_rollouts.figures(),
            "rollouts": self._rollouts,
            "tokens": sum(self._tokens),
            "skipped_rollouts": self._skipped,
            "skipped_tokens": self._missing,
            "masked_tokens": self._masked,
            "unknown_masks": sorted(self._unknown_masks),
            "alternatives": self._alternatives,
            "trajectory": self._shown,
            "b": self._side.describe(),
            **self._breakdown.describe(),
        }

    def _kl_under(self, settings: Settings) -> float:
        size = self._side.vocabulary.size
        return statistics.fmean(kl_estimate(log_ratio(*token, settings, size)) for token in self._kept)

    async def _score(self, rollout: Rollout) -> tuple[Rollout, list[Scored]]:
        """Never in windows, since the sampler read all of it."""
        if not rollout.values:
            return rollout, []
        try:
            return rollout, await self._side.score(rollout.ids, rollout.first, self._alternatives)
        except LogparityError as error:
            raise at(f"{self._source}, line {rollout.line}", error) from None

    def _show(self, rollout: Rollout) -> None:
        """The samples of the file's first trajectory, each as runs of text that is trained or not."""
        first = self._shown[0] if self._shown else rollout.about
        if (
            not rollout.about
            or rollout.about["trajectory"] != first["trajectory"]
            or len(self._shown) >= _SHOWN_SAMPLES
        ):
            return
        mask = [False] * rollout.first + [value is not None for value in rollout.values]
        runs = [
            {"trained": is_trained, "text": self._side.text_of([token for token, _ in run])}
            for is_trained, run in groupby(zip(rollout.ids, mask, strict=True), key=itemgetter(1))
        ]
        self._shown.append(rollout.about | {"runs": runs})

    def _add(self, rollout: Rollout, scored: list[Scored]) -> None:
        self._show(rollout)
        group, log_ratios = self._rollouts % GROUPS, []
        self._masked += rollout.masked
        self._missing -= rollout.masked
        self._unknown_masks.update(rollout.unknown_masks)
        pairs = zip(scored, rollout.values, strict=True)
        self._kept.extend([Reported(token, value) for token, value in pairs if value is not None])
        for position, (token, value) in enumerate(zip(scored, rollout.values, strict=True), rollout.first):
            if value is None:
                self._missing += 1
                continue
            log_ratios.append(token.logprob - value)
            kl = kl_estimate(log_ratios[-1])
            self._kl[group] += kl
            self._breakdown.add(rollout.line, rollout.ids, position, value, token.logprob, kl)
        if not log_ratios:
            self._skipped += 1
            return
        self._rollouts += 1
        self._tokens[group] += len(log_ratios)
        self._of_tokens.add(group, log_ratios)
        self._of_rollouts.add(group, [sum(log_ratios)])
        self._diagnosis.add(scored, rollout.values)
