"""Scores given tokens one call at a time, on the server's prompt cache. Values are raw whatever is forced."""

import math
from collections.abc import Awaitable, Callable, Sequence

from logparity_adapters.client.reading import expected_shape
from logparity_adapters.llamacpp.replies import ends_unfinished, read_entry
from logparity_contract.caller import Caller
from logparity_contract.entries import Alternatives, Entry, Json, measured
from logparity_contract.errors import UpstreamFault
from logparity_contract.offload import offload, size_of_entries
from logparity_contract.vocabulary import Vocabulary

Complete = Callable[[Json, Caller], Awaitable[Json]]

_FORCE = 1000
_LIFT = 100  # puts the token and the anchor above all others
# The anchor leads by at least this, so that it is the one sampled. Float32 odds then reach down to about -57.
_LEAD = 30
_DEPTHS = (0, 50, 100)
# A list this long costs no more than a short one, and the whole vocabulary about as much as this many calls.
_LONG_LIST, _STEPS_PER_WHOLE_LIST = 1000, 12


class Stepper:
    def __init__(self, complete: Complete, vocabulary: Vocabulary, anchor: int) -> None:
        self._complete = complete
        self._vocabulary = vocabulary
        self._anchor = anchor

    async def score(self, prefix: Sequence[int], token: int, alternatives: int, caller: Caller) -> Entry:
        piece = self._vocabulary.own_bytes(token) or b""
        if not ends_unfinished(piece) and piece == piece.decode(errors="ignore").encode():
            return await self.force(prefix, token, alternatives, caller)
        anchor = await self.force(prefix, self._anchor, max(alternatives, 20), caller)
        value = dict(anchor.top).get(token)
        if value is None and anchor.logprob is not None:
            value = await self._by_odds(prefix, token, anchor.logprob, caller)
        return measured(token, value, anchor.top, alternatives)

    async def score_siblings(
        self, prefix: Sequence[int], tokens: Sequence[int], alternatives: int, caller: Caller
    ) -> list[Entry]:
        top = await self.best(prefix, _LONG_LIST, caller)
        if len(set(tokens) - dict(top).keys()) > _STEPS_PER_WHOLE_LIST:
            top = await self.best(prefix, self._vocabulary.size, caller)
        values: dict[int, float | None] = dict(top)
        for token in tokens:
            if token not in values:
                values[token] = (await self.score(prefix, token, 0, caller)).logprob
        return [measured(token, values[token], top[:alternatives], alternatives) for token in tokens]

    async def best(self, prefix: Sequence[int], count: int, caller: Caller) -> Alternatives:
        return (await self.force(prefix, self._anchor, count, caller)).top

    async def tempered_best(
        self, prefix: Sequence[int], count: int, temperature: float, caller: Caller
    ) -> Alternatives:
        """From the sampler itself. Empty if it picks a piece of a character, which gets no entry."""
        options = {"temperature": temperature, "dynatemp_range": 0, "n_probs": count, "post_sampling_probs": True}
        step = {"prompt": prefix, "max_tokens": 1, "samplers": ["temperature"], "mirostat": 0}
        reply = await self._complete(step | options | {"logit_bias": [[self._anchor, 0]]}, caller)  # not the launch's
        with expected_shape():
            rows = [listed["top_probs"] for listed in reply.get("completion_probabilities") or ()]
            return Alternatives.of([(other["id"], math.log(other["prob"])) for row in rows for other in row])

    async def force(self, prefix: Sequence[int], token: int, alternatives: int, caller: Caller) -> Entry:
        options = {"temperature": 0, "n_probs": max(alternatives, 1), "logit_bias": [[token, _FORCE]]}
        with expected_shape():
            listed = await self._step(prefix, token, options, caller)
            return await offload(size_of_entries(1, alternatives) // 8, read_entry, listed, alternatives)

    async def _by_odds(self, prefix: Sequence[int], token: int, anchor_value: float, caller: Caller) -> float | None:
        """A piece of a character gets no entry, so its odds against the anchor are read from the sampler."""
        for depth in _DEPTHS:
            bias = [[self._anchor, _LIFT + _LEAD - anchor_value], [token, _LIFT + depth]]
            options = {"temperature": 1, "top_k": 2, "n_probs": 2, "post_sampling_probs": True, "logit_bias": bias}
            listed = await self._step(prefix, self._anchor, options, caller)
            with expected_shape():
                odds = {other["id"]: other["prob"] for other in listed["top_probs"]}
                if odds.get(token, 0) > 1e-37:  # smaller floats lose digits
                    return _LEAD - depth + math.log(odds[token] / odds[self._anchor])
        return None

    async def _step(self, prefix: Sequence[int], expected: int, options: Json, caller: Caller) -> Json:
        samplers = ["top_k"] if options["temperature"] else ["temperature"]
        step = {"prompt": prefix, "max_tokens": 1, "samplers": samplers, "mirostat": 0}
        reply = await self._complete(step | options, caller)
        with expected_shape():
            (listed,) = reply["completion_probabilities"]
            if listed["id"] != expected:
                raise UpstreamFault("The upstream did not take the token that was forced.")
            return dict(listed)
