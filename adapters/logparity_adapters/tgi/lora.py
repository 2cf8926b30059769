"""Tells whether TGI has a LoRA adapter. It lists none, and answers an unknown name with the base model."""

from itertools import combinations, product

from logparity_adapters.client.reading import expected_shape
from logparity_adapters.client.upstream import Upstream
from logparity_contract.caller import Caller

_TEXT = "The committee met on Tuesday, and"
_TOKENS = 4
_LEAST_EFFECT = 0.01  # nats
_NOISE_FACTOR = 4


async def has_adapter(upstream: Upstream, name: str, caller: Caller) -> bool:
    """Whether the name moves greedy values by clearly more than they move from one run to the next."""
    named = await _values(upstream, name, caller)
    base = [await _values(upstream, None, caller) for _ in range(3)]
    if min(_gap(named, run) for run in base) <= _LEAST_EFFECT:
        return False
    noise = max(_gap(*pair) for pair in combinations(base, 2))
    again = await _values(upstream, name, caller)
    return min(_gap(*pair) for pair in product((named, again), base)) > max(_LEAST_EFFECT, _NOISE_FACTOR * noise)


async def _values(upstream: Upstream, name: str | None, caller: Caller) -> list[float]:
    options = {"max_new_tokens": _TOKENS, "details": True, "do_sample": False, "adapter_id": name}
    reply = await upstream.post("/generate", {"inputs": _TEXT, "parameters": options}, caller)
    with expected_shape():
        return [float(token["logprob"]) for token in reply["details"]["tokens"]]


def _gap(one: list[float], other: list[float]) -> float:
    return max((abs(first - second) for first, second in zip(one, other, strict=False)), default=0.0)
