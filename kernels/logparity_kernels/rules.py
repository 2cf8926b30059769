"""What the sampler is told about each row, and what it answers."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from logparity_kernels.uploading import Arrays

# A draw is two races: among blocks of this many tokens by their mass, then within the winner. That needs few random
# numbers and, unlike one number against a running sum, noise in the logits seldom changes what a seed picks.
BLOCK = 256
# SplitMix64 turns a row's key and a runner's number into that runner's random number.
MIX = (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
HIGHEST = torch.finfo(torch.float32).max
# Anything smaller is 0 in float32, or overflows it as a divisor.
_SMALLEST_DIVISOR = 1e-30


class Sparse(NamedTuple):
    """Distinct int64 ids, each with a float32 value."""

    ids: Tensor
    values: Tensor


@dataclass(frozen=True, slots=True, kw_only=True)
class Rule:
    """In order: mask, bias, penalties, temperature, top-k, top-p, min-p. A cut keeps all that tie at it."""

    key: int  # 63 random bits, which alone decide the row's random numbers
    allowed: Tensor | None = None  # int32 words with one bit for each token, the lowest first
    bias: Sparse | None = None
    seen: Sparse | None = None  # how often each token was generated; 0 for one that is only in the prompt
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    temperature: float = 1.0  # 0 picks the best token, and gives values as for 1 without any cut
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    @property
    def adjusts(self) -> bool:
        return self.allowed is not None or self.bias is not None or self.seen is not None


class Settings(NamedTuple):
    """A rule's numbers as both samplers use them. Each fits a float32."""

    repetition: float
    presence: float
    frequency: float
    greedy: float
    temperature: float
    top_k: float  # 0 for none
    top_p: float
    log_min_p: float

    @classmethod
    def of(cls, rule: Rule, size: int) -> "Settings":
        penalties = max(rule.repetition_penalty, _SMALLEST_DIVISOR), rule.presence_penalty, rule.frequency_penalty
        if rule.temperature == 0:
            return cls(*penalties, 1, 1, 0, 1, -math.inf)
        return cls(
            *penalties,
            greedy=0,
            temperature=max(rule.temperature, _SMALLEST_DIVISOR),
            top_k=rule.top_k if 0 < rule.top_k < size else 0,
            top_p=max(rule.top_p, _SMALLEST_DIVISOR),
            log_min_p=math.log(rule.min_p) if rule.min_p else -math.inf,
        )

    @property
    def cuts(self) -> bool:
        return bool(self.top_k) or self.top_p < 1 or self.log_min_p > -math.inf


class Draw(NamedTuple):
    token: Tensor  # -1 where the rule leaves no token, and then the row's scores mean nothing
    scores: Tensor  # the logits that it was drawn from, the best at 0; minus infinity for a token that cannot be drawn


def rule_tables(rules: Sequence[Rule], size: int) -> Arrays:
    """As a GPU's sampler reads them. The first has each rule's `Settings`."""
    masks = [rule.allowed.numpy() for rule in rules if rule.allowed is not None]
    numbers = itertools.count()
    return [
        np.array([Settings.of(rule, size) for rule in rules], np.float32),
        np.array([rule.key for rule in rules], np.int64),
        np.array([-1 if rule.allowed is None else next(numbers) for rule in rules], np.int64),
        np.stack(masks) if masks else np.zeros(1, np.int32),
        *_end_to_end([rule.bias for rule in rules]),
        *_end_to_end([rule.seen for rule in rules]),
    ]


def _end_to_end(rows: Sequence[Sparse | None]) -> Arrays:
    """Where each row starts, then all ids and all values. A last filler keeps the arrays from being empty."""
    starts = itertools.accumulate((0 if row is None else len(row.ids) for row in rows), initial=0)
    given = [row for row in rows if row is not None]
    return [
        np.fromiter(starts, np.int64),
        np.concatenate([*(row.ids.numpy() for row in given), np.zeros(1, np.int64)]),
        np.concatenate([*(row.values.numpy() for row in given), np.zeros(1, np.float32)]),
    ]


def check_rules(logits: Tensor, rules: Sequence[Rule]) -> None:
    if logits.dtype != torch.float32 or logits.ndim != 2 or not rules or len(logits) != len(rules):
        raise ValueError(f"{len(rules)} rules need as many rows of float32, not {logits.dtype} {tuple(logits.shape)}")
    size = logits.shape[1]
    for rule in rules:
        if rule.allowed is not None and len(rule.allowed) != math.ceil(size / 32):
            raise ValueError(f"a mask for {size} tokens has {math.ceil(size / 32)} words, not {len(rule.allowed)}")
        for sparse in (rule.bias, rule.seen):
            if sparse is not None and not 0 <= sparse.ids.numpy().min() <= sparse.ids.numpy().max() < size:
                raise ValueError(f"a biased or seen id is outside the vocabulary, which has {size} tokens")
