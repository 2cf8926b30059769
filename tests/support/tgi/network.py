"""The model as a function from ids to logits. Its caches only save time: they move values by float32 rounding."""

import functools

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KEPT_TOKENS = 8192  # about 400 MB of keys and values with the default model
CHUNK = 256  # rows of logits held at once


def load(name=DEFAULT_MODEL):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), AutoTokenizer.from_pretrained(name)


def _common_length(a, b):
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


class Network:
    """For one thread only."""

    def __init__(self, model):
        self._model = model.eval()
        self._kept = {}  # KV caches by their ids, oldest first
        # A suite asks about the same few prompts again and again. Callers must not write to the row.
        self.next_logits = functools.lru_cache(512)(lambda ids: self._logits(ids, rows=1)[0])

    def score(self, ids):
        """The raw logprob of each token after the first."""
        values = []
        for start in range(1, len(ids), CHUNK):
            targets = torch.tensor(ids[start : start + CHUNK])
            logits = self._logits(ids[: start + len(targets) - 1], rows=len(targets))
            values += logits.log_softmax(-1).gather(1, targets[:, None])[:, 0].tolist()
        return values

    @torch.no_grad()
    def _logits(self, ids, rows):
        shared = {kept: _common_length(kept, ids[:-rows]) for kept in self._kept}
        best = max(shared, key=lambda kept: (shared[kept], -len(kept)), default=None)
        reused = shared.get(best, 0)
        if not reused:
            cache = DynamicCache()
        elif reused == len(best):
            cache = self._kept.pop(best)
        else:
            cache = DynamicCache((k[..., :reused, :], v[..., :reused, :]) for k, v, _ in self._kept[best])
        output = self._model(input_ids=torch.tensor([ids[reused:]]), cache=cache, use_cache=True, logits_to_keep=rows)
        self._kept[ids] = output.cache
        while len(self._kept) > 1 and sum(map(len, self._kept)) > KEPT_TOKENS:
            del self._kept[next(iter(self._kept))]
        return output.logits[0].float()
