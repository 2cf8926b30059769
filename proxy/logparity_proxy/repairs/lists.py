"""Finds what rests on more of a distribution than an entry holds: its sum at a temperature, and a token's rank.

Each asks for longer and longer lists of the best tokens, until one is enough.
"""

import math
from collections.abc import Iterator, Sequence

from logparity_contract.backend import Model
from logparity_contract.caller import Caller
from logparity_contract.clauses import Clause
from logparity_contract.entries import Alternatives, Entry
from logparity_contract.errors import Unsupported
from logparity_contract.offload import all_of, offload, size_of_entries

_LENGTHS = (1000, 10_000)
_AT_ONCE = 8  # a whole vocabulary takes tens of megabytes
_SUM_ERROR = 1e-3  # a float32 softmax may miss 1 by this
_UNSEEN_SHARE = 1e-5  # of a tempered sum, which is then the error in nats


def calls_at_once(model: Model) -> int:
    """A server that scores in steps has a prefix cached only for the call that follows."""
    return 1 if model.profile.scoring and model.profile.scoring.steps else _AT_ONCE


async def tempered(
    values: Sequence[float], model: Model, prefix: Sequence[int], raw: Alternatives, temperature: float, caller: Caller
) -> list[float]:
    """Dividing logits scales each token's distance from the best one, so only that one's new value is lacking."""
    best = await tempered_best(model, prefix, raw, temperature, caller) if raw else None
    if best is None:
        problem = "The backend hid the most likely token"
        raise Unsupported(Clause.V7, problem, "Ask for raw values", param="logprobs_mode")
    return [min(0.0, best + (value - raw.logprobs[0]) / temperature) for value in values]


async def tempered_best(
    model: Model, prefix: Sequence[int], raw: Alternatives, temperature: float, caller: Caller
) -> float | None:
    """The value at that temperature of the best token after `prefix`, whose best `raw` values are known."""
    scoring, size = model.profile.scoring, model.vocabulary.size
    assert scoring is not None
    if (best := _tempered_best_of(raw, temperature, is_whole=False)) is not None:
        return best
    if scoring.tempers and (top := await model.driver.next_best(prefix, 1, temperature, caller)):
        return top.logprobs[0]
    # Above temperature 1 the unlikely tokens count for more, so no shorter list is enough.
    for length in _lengths(size) if scoring.lists_all else ():
        if temperature < 1 or length == size:
            top = await model.driver.next_best(prefix, length, None, caller)
            best = await offload(size_of_entries(length) // 8, _tempered_best_of, top, temperature, length == size)
            if best is not None:
                return best
    return None


def _tempered_best_of(top: Alternatives, temperature: float, is_whole: bool) -> float | None:
    """None unless the tokens that are not listed are proven to add next to nothing."""
    if not top or not (is_whole or temperature < 1):
        return None
    peak, least = top.logprobs[0], top.logprobs[-1]
    total = math.fsum(math.exp((value - peak) / temperature) for value in top.logprobs)
    if not is_whole:
        # They add the most if each is as likely as the last listed one.
        unlisted = max(0.0, 1 - math.fsum(map(math.exp, top.logprobs))) + _SUM_ERROR
        if math.log(unlisted) - least + (least - peak) / temperature > math.log(_UNSEEN_SHARE * total):
            return None
    return -math.log(total)


async def find_ranks(model: Model, entries: Sequence[Entry], caller: Caller) -> None:
    """For the entries of a whole prompt. None is looked for if the request's budget of calls might not last."""
    tokens = [entry.id for entry in entries]
    unranked = [
        (at, entry) for at, entry in enumerate(entries) if entry.logprob is not None and entry.known_rank is None
    ]
    if caller.call_budget is not None and caller.calls + (len(_LENGTHS) + 1) * len(unranked) > caller.call_budget // 2:
        return

    async def find(position: int, entry: Entry) -> None:
        # No more than 1 / p tokens have a probability of p or more. Twice that allows for noise.
        enough = min(model.vocabulary.size, math.ceil(2 * math.exp(min(-(entry.logprob or 0), 20))))
        for length in _lengths(enough):
            top = await model.driver.next_best(tokens[:position], length, None, caller)
            if entry.id in top.ids:
                entry.rank = max(top.ids.index(entry.id), len(entry.top)) + 1
                return

    await all_of((find(*pair) for pair in unranked), calls_at_once(model))


def _lengths(longest: int) -> Iterator[int]:
    yield from (length for length in _LENGTHS if length < longest)
    yield longest
