"""Picks tokens: bias, penalties, temperature, top-k, top-p and min-p, in that order."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import torch

# Below this, dividing float32 logits overflows and the pick is the best token anyway.
_GREEDY_BELOW = 1e-6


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


@dataclass(frozen=True, slots=True)
class Pick:
    token: int
    tempered: torch.Tensor  # the model's logits over the temperature
    drawn_from: torch.Tensor  # the logits that the token was drawn from


class Sampler:
    """Serves one sequence. It has its own generator, so a seed does not depend on other requests."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int]) -> None:
        self._sampling = sampling
        self._seen = set(prompt)
        self._generated: Counter[int] = Counter()
        self._generator = torch.Generator()
        if sampling.seed is None:
            self._generator.seed()
        else:
            self._generator.manual_seed(sampling.seed)

    def pick(self, logits: torch.Tensor) -> Pick:
        adjusted = self._adjust(logits.clone())
        temperature = self._sampling.temperature
        if temperature < _GREEDY_BELOW:
            pick = Pick(int(adjusted.argmax()), logits, adjusted)
        else:
            kept = self._truncate((adjusted - adjusted.max()) / temperature)
            token = int(torch.multinomial(kept.softmax(-1).cpu(), 1, generator=self._generator))
            pick = Pick(token, (logits - logits.max()) / temperature, kept)
        self._seen.add(pick.token)
        self._generated[pick.token] += 1
        return pick

    def _adjust(self, logits: torch.Tensor) -> torch.Tensor:
        sampling = self._sampling
        if sampling.bias:
            logits[list(sampling.bias)] += logits.new_tensor(list(sampling.bias.values()))
        if sampling.repetition_penalty != 1:
            seen = list(self._seen)
            values, penalty = logits[seen], sampling.repetition_penalty
            logits[seen] = torch.where(values > 0, values / penalty, values * penalty).nan_to_num()
        if self._generated and (sampling.presence_penalty or sampling.frequency_penalty):
            counts = logits.new_tensor(list(self._generated.values()))
            logits[list(self._generated)] -= sampling.presence_penalty + sampling.frequency_penalty * counts
        if self._generated.total() < sampling.min_tokens:
            logits[list(sampling.end_tokens)] = -math.inf
        return logits

    def _truncate(self, logits: torch.Tensor) -> torch.Tensor:
        sampling = self._sampling
        if 0 < sampling.top_k < len(logits):
            logits = logits.masked_fill(logits < logits.topk(sampling.top_k).values[-1], -math.inf)
        if sampling.top_p < 1:
            probabilities, order = logits.double().softmax(-1).sort(descending=True, stable=True)
            mass_before = probabilities.cumsum(-1) - probabilities
            logits = logits.index_fill(0, order[mass_before >= sampling.top_p], -math.inf)
        if sampling.min_p > 0:
            logits = logits.masked_fill(logits < logits.max() + math.log(sampling.min_p), -math.inf)
        return logits
