"""Sums up a replay: is this the reference's model, and at what precision?"""

import math
from dataclasses import dataclass
from enum import StrEnum
from statistics import fmean

from logparity_conformance.entries import Entry
from logparity_conformance.gaps import values
from logparity_conformance.replay import Replay
from logparity_conformance.verdicts import CannotRun, Inconclusive

FEWEST_TOKENS = 64
# docs/checker.md has the measurements that these lie between.
_FULL_PRECISION_MEAN = 2e-3
_QUANTIZED_KL = 0.2
_DIFFERENT_KL = 0.23
_LEAST_MASS = 1e-6  # what is left of 1 after a list cannot be known more finely


class Match(StrEnum):
    SAME = "same"
    REDUCED = "reduced"
    DIFFERENT = "different"
    UNCLEAR = "unclear"

    @property
    def label(self) -> str:
        return {
            Match.SAME: "the same model at full precision",
            Match.REDUCED: "the same model at reduced precision or quantized",
            Match.DIFFERENT: "a different model or chat template",
            Match.UNCLEAR: "either heavily quantized or a different model",
        }[self]


@dataclass(frozen=True, slots=True)
class Point:
    token: str
    server: float
    reference: float
    picked: bool


@dataclass(frozen=True, slots=True)
class Comparison:
    reference: str
    match: Match
    tokens: int
    mean_difference: float
    largest_difference: float
    top1_agreement: float
    kl: float
    prompt_tokens: tuple[int | None, int]  # the server's count and the reference's
    points: list[Point]

    def __str__(self) -> str:
        text = (
            f"{self.match.label}: over {self.tokens} tokens, mean difference {self.mean_difference:.2g}, "
            f"largest {self.largest_difference:.2g}, top-1 agreement {self.top1_agreement:.0%}, KL {self.kl:.2g}"
        )
        theirs, ours = self.prompt_tokens
        return text if theirs in (None, ours) else f"{text}; its prompts have {theirs} tokens instead of {ours}"


def compare(name: str, replays: list[Replay]) -> Comparison:
    pairs = [pair for replay in replays for pair in replay.pairs]
    offered, first = sum(replay.offered for replay in replays), replays[0].reply
    if offered < FEWEST_TOKENS or not pairs:
        raise Inconclusive(
            f"Only {len(pairs)} of {offered} tokens could be replayed; {FEWEST_TOKENS} are needed.", first
        )
    if not all(math.isfinite(token.logprob) for pair in pairs for entry in pair for token in entry.tokens):
        raise CannotRun("Some values are not finite.", first, cause="V4.range")
    differences = [abs(ours.picked.logprob - theirs.picked.logprob) for ours, theirs in pairs]
    counts = [replay.reply.prompt_tokens for replay in replays]
    prompt_tokens = (sum(filter(None, counts)) if all(counts) else None, sum(r.prompt_tokens for r in replays))
    mean, kl = fmean(differences), fmean(_divergence(*pair) for pair in pairs)

    # A model seldom writes its text in other tokens than its tokenizer would, so few pairs mean another tokenizer.
    if mean <= _FULL_PRECISION_MEAN:
        match = Match.SAME
    elif kl > _DIFFERENT_KL or len(pairs) < offered / 4 or prompt_tokens[0] not in (None, prompt_tokens[1]):
        match = Match.DIFFERENT
    else:
        match = Match.REDUCED if kl <= _QUANTIZED_KL else Match.UNCLEAR
    agreement = fmean(_best(ours) == _best(theirs) for ours, theirs in pairs)
    points = [point for pair in pairs for point in _points(*pair)]
    return Comparison(name, match, len(pairs), mean, max(differences), agreement, kl, prompt_tokens, points)


def _best(entry: Entry) -> bytes:
    return max(entry.tokens, key=lambda token: token.logprob).key


def _points(ours: Entry, theirs: Entry) -> list[Point]:
    known = values(theirs)
    return [
        Point(key.decode(errors="replace"), value, known[key], key == ours.picked.key)
        for key, value in values(ours).items()
        if key in known
    ]


def _divergence(ours: Entry, theirs: Entry) -> float:
    """KL(server, reference) over the tokens that both list, with all others as one. Merging can only lower it."""
    points = _points(ours, theirs)
    shares = [(math.exp(min(point.server, 0)), math.exp(min(point.reference, 0))) for point in points]
    rest, their_rest = (max(1 - sum(share[side] for share in shares), _LEAST_MASS) for side in (0, 1))
    listed = sum(share * (point.server - point.reference) for (share, _), point in zip(shares, points, strict=True))
    return max(listed + rest * math.log(rest / their_rest), 0.0)
