"""Foresees the memory that a request will need, from its bytes, tokens, choices and alternatives."""

from collections.abc import Sequence

import orjson

from logparity_contract.offload import SMALL, size_of_entries
from logparity_contract.prompt import Prompt
from logparity_contract.requests import GenerationRequest
from logparity_proxy.planning.plan import Plan

# Enough to fill a server's batch, and few enough that one request cannot crowd out the others.
CHOICES_AT_ONCE = 32

_CHOICE = 4096  # its renderer, its generator and its last chunk
_CALL = 2**15  # a connection's buffers
_PROMPT_TOKEN = 60  # its offset, and its copies on the way out
# Most replies end long before `max_tokens`. One that goes on asks for more as its tokens arrive.
_USUAL_LENGTH = 256


def cost_of_entries(count: int, alternatives: int | None) -> int:
    return count * (300 + 36 * (alternatives or 0))


def _size_of_fields(plan: Plan, body_bytes: int) -> int:
    return body_bytes if body_bytes < SMALL else len(orjson.dumps(plan.fields))


def foresee(request: GenerationRequest, plan: Plan, prompts: Sequence[Prompt], body_bytes: int) -> int:
    lengths = sorted((len(prompt.ids) for prompt in prompts), reverse=True)
    at_once = min(request.sequences, CHOICES_AT_ONCE) if request.max_tokens != 0 else 1
    sent = 2 * (8 * lengths[0] + _size_of_fields(plan, body_bytes) if lengths else body_bytes)  # each call's own body
    cost = _CHOICE * request.sequences + _PROMPT_TOKEN * sum(lengths) + (at_once - 1) * (_CALL + sent)

    if plan.prompt_values is not None:
        count = plan.prompt_values.alternatives
        replies = size_of_entries(sum(lengths[:CHOICES_AT_ONCE]), count)
        cost += cost_of_entries(sum(lengths), count) + 3 * replies // 2
    if not (plan.streams and request.stream):
        longest = request.max_tokens if request.max_tokens is not None else _USUAL_LENGTH
        length = longest if request.ignore_eos else min(longest, max(request.min_tokens, _USUAL_LENGTH))
        count = plan.values.alternatives if plan.values else 0
        replies = size_of_entries(at_once * length, count)
        cost += cost_of_entries(request.sequences * length, count) + 3 * replies // 2
    return cost
