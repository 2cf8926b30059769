"""From logits to the distribution that TGI samples and reports (utils/tokens.py, utils/logits_process.py)."""

import math
import re

import torch

from .errors import NotSimulated

LITERAL = r"(?:[^\\.^$*+?{}\[\]|()]|\\[^0-9A-Za-z])+"


def literals(grammar):
    """The texts that a grammar such as `yes|no` or `(1\\.5|2)` allows."""
    if grammar["type"] == "regex" and grammar["value"].isascii():
        pattern = re.sub(r"(?s)\A\((?:\?:)?(.*)\)\Z", r"\1", grammar["value"])
        if re.fullmatch(rf"{LITERAL}(?:\|{LITERAL})*", pattern):
            return [re.sub(r"(?s)\\(.)", r"\1", literal) for literal in re.findall(LITERAL, pattern)]
    raise NotSimulated("grammars other than a regex that is an alternation of ASCII literals")


def samples(p):
    return p["do_sample"] or p["temperature"] not in (None, 1) or any((p["top_k"], p["top_p"], p["typical_p"]))


def process(logits, ids, p, allowed, flash):
    """Penalties count the prompt too. `allowed` is the ids that a grammar leaves, or None."""
    scores = logits
    counts = torch.bincount(torch.tensor(ids), minlength=len(scores))
    if penalty := p["repetition_penalty"]:
        scores = torch.where(counts > 0, _weakened(scores, penalty), scores)
    if (penalty := p["frequency_penalty"]) and flash:
        scores = scores - counts / len(ids) * penalty
    elif penalty:  # the fallback has a formula of its own, which takes id 0 for padding
        counts[0] = 0
        scores = scores - counts * _weakened(scores, penalty)
    if allowed is not None:
        scores = scores + torch.full_like(scores, -math.inf).index_fill(0, torch.tensor(allowed), 0)
    scores = scores / (p["temperature"] or 1)
    if p["top_k"]:
        scores = scores.masked_fill(scores < _nth(scores, p["top_k"]), -math.inf)
    if p["top_p"]:
        rising, order = scores.sort()
        tail = rising.softmax(-1).cumsum(-1) <= 1 - torch.tensor(p["top_p"])
        scores = scores.index_fill(0, order[:-1][tail[:-1]], -math.inf)  # the best always stays
    if p["typical_p"]:
        logprobs = scores.log_softmax(-1)
        distance = (logprobs - (logprobs * logprobs.exp()).nansum()).abs()
        rising, order = distance.sort()
        last = int((scores[order].softmax(-1).cumsum(-1) < p["typical_p"]).sum())
        scores = scores.masked_fill(distance > rising[min(last, len(scores) - 1)], -math.inf)
    return scores


def without_float16_tail(scores):
    """A batch shares one top_p warper, and at 1 it removes the tokens whose probabilities round to 0."""
    return scores.masked_fill(scores.softmax(-1).half() == 0, -math.inf)


def pick(scores, generator):
    if generator is None:
        return int(scores.argmax())
    return int((scores.softmax(-1) / torch.empty_like(scores).exponential_(generator=generator)).argmax())


def top(logprobs, n):
    """Ties with the n-th value make the list longer, and masked tokens make it shorter."""
    values, ids = logprobs.topk(int(((logprobs >= _nth(logprobs, n)) & logprobs.isfinite()).sum()))
    return zip(ids.tolist(), values.tolist(), strict=True)


def _nth(values, n):
    return values.topk(min(n, len(values))).values[-1]


def _weakened(scores, penalty):
    return torch.where(scores < 0, scores * penalty, scores / penalty)
