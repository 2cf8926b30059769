"""Follows one generated sequence, and says by which rule its next token is drawn."""

import hashlib
import math
import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch

from logparity_contract.entries import Chunk, Entry
from logparity_engine.grammar import Grammar
from logparity_kernels.rules import Rule, Sparse

Meaning = Literal["raw", "temperature", "sampling"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Sampling:
    max_tokens: int
    min_tokens: int = 0
    end_tokens: Collection[int] = ()
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = -1
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    grammar: Grammar | None = None


class Sampler:
    def __init__(self, sampling: Sampling, prompt: Sequence[int], alternatives: int, meaning: Meaning) -> None:
        self.sampling = sampling
        self.alternatives = alternatives
        self.meaning = meaning
        self.generated: list[int] = []
        self._seed = secrets.randbits(64) if sampling.seed is None else sampling.seed
        self._matcher = sampling.grammar and sampling.grammar.start(sampling.min_tokens)
        self._bias = _sparse(sampling.bias)
        self._early_bias = self._bias
        if sampling.min_tokens:
            self._early_bias = _sparse({**sampling.bias, **dict.fromkeys(sampling.end_tokens, -math.inf)})
        self._penalises = sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty
        self._counts = dict.fromkeys(prompt if sampling.repetition_penalty != 1 else (), 0.0)

    def rule(self) -> Rule:
        sampling, position = self.sampling, len(self.generated)
        # Random numbers come from the seed and the position alone, so neither the batch nor a restart changes them.
        key = hashlib.blake2b(b"%d:%d" % (self._seed, position), digest_size=8).digest()
        return Rule(
            key=int.from_bytes(key) >> 1,
            allowed=self._matcher.allowed() if self._matcher else None,
            bias=self._early_bias if position < sampling.min_tokens else self._bias,
            seen=_sparse(self._counts),
            repetition_penalty=sampling.repetition_penalty,
            presence_penalty=sampling.presence_penalty,
            frequency_penalty=sampling.frequency_penalty,
            temperature=sampling.temperature,
            top_k=sampling.top_k,
            top_p=sampling.top_p,
            min_p=sampling.min_p,
        )

    def accept(self, entry: Entry) -> Chunk:
        self.generated.append(entry.id)
        if entry.id in self.sampling.end_tokens:
            return Chunk([entry], finish="stop", end_token=True)
        if self._penalises:
            self._counts[entry.id] = self._counts.get(entry.id, 0) + 1
        if self._matcher:
            self._matcher.accept(entry.id)
        return Chunk([entry], finish="length" if len(self.generated) >= self.sampling.max_tokens else None)


def _sparse(values: Mapping[int, float]) -> Sparse | None:
    if not values:
        return None
    ids, numbers = np.fromiter(values, np.int64), np.fromiter(values.values(), np.float32)
    return Sparse(torch.from_numpy(ids), torch.from_numpy(numbers))
