"""Scores given tokens on vLLM. Prompt logprobs skip its prefix cache, so a few tokens are cheaper one call each."""

import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from logparity_adapters.client.reading import expected_shape
from logparity_adapters.vllm import replies
from logparity_contract.caller import Caller
from logparity_contract.entries import Alternatives, Entry, Json, measured
from logparity_contract.offload import all_of, offload, size_of_entries
from logparity_contract.profile import MAX_ALTERNATIVES, USUAL_ALTERNATIVES

Values = dict[int, float]
Meaning = Literal["raw", "processed", "logits"]

_WHOLE_VOCABULARY = -1
_MOST_CHOSEN_IDS = 128
_WORTH_A_LONG_LIST = 4  # tokens that a short one lacks
_CALL_COST = 8  # in tokens
# A reply waits for its rescoring, so there a further call counts for more, and their number is bounded.
_RESCORING_CALL_COST, _MOST_RESCORING_CALLS = 32, 128
# Each call holds its prefix as a list and as JSON, and gets it back in the reply.
_AT_ONCE, _TOKENS_AT_ONCE, _SENT_TOKEN_BYTES = 32, 2**19, 32
_FEW_ROWS = 256  # of logits: as many as a full batch of replies has


@dataclass(frozen=True, slots=True, kw_only=True)
class Launch:
    """What the probes found of the server's flags."""

    context_length: int
    listed_at_most: int = USUAL_ALTERNATIVES
    meaning: Meaning | None = None  # of generated values, if the probes could tell
    cache_block: int | None = None  # None without a prefix cache
    lists_chosen_ids: bool = False
    scores_prompts: bool = True  # under --kv-sharing-fast-prefill only a prompt's last position is right
    is_short_of_memory: bool = False  # a GPU sets none aside for the logits of a whole prompt

    @property
    def max_alternatives(self) -> int:
        return min(self.listed_at_most, MAX_ALTERNATIVES)

    @property
    def longest_unasked(self) -> int | None:
        """Where a long sequence cannot be scored in steps, and memory is short."""
        return _FEW_ROWS if self.is_short_of_memory and not (self.cache_block and self.meaning == "raw") else None


@dataclass(frozen=True, slots=True)
class Scorer:
    step: Callable[[Sequence[int], Mapping[str, Any], Caller], Awaitable[Json]]
    vocabulary_size: int
    launch: Launch

    def stepping_cost(self, positions: Sequence[int]) -> int:
        return self._read_in_steps(positions) + _CALL_COST * len(positions)

    def _read_in_steps(self, positions: Sequence[int]) -> int:
        """Each call reads again what lies past the last whole block of the cache."""
        if self.launch.cache_block is None or self.launch.meaning != "raw":
            return self.launch.context_length
        return sum((position - 1) % self.launch.cache_block + 1 for position in positions)

    async def score(
        self,
        tokens: Sequence[int],
        positions: Sequence[int],
        alternatives: int,
        caller: Caller,
        *,
        may_step: bool = True,
    ) -> list[Entry]:
        if self.launch.meaning == "logits" or not self.launch.scores_prompts:
            return [(await self.score_next(tokens[:at], [tokens[at]], alternatives, caller))[0] for at in positions]
        if may_step and self.stepping_cost(positions) < positions[-1]:
            return await self._in_steps(tokens, positions, alternatives, caller)
        # Scoring generates one token, so the last place in the context cannot be read as a prompt.
        scored = tokens[: min(positions[-1] + 1, self.launch.context_length - 1)]
        choice = await self.step(scored, {"prompt_logprobs": alternatives}, caller)
        within = positions if positions[-1] < len(scored) else positions[:-1]
        with expected_shape():
            size, rows = size_of_entries(len(within), alternatives), choice["prompt_logprobs"]
            entries = await offload(size, replies.entries_at, within, rows, scored, alternatives)
        if len(scored) <= positions[-1]:
            entries += await self.score_next(scored, [tokens[len(scored)]], alternatives, caller)
        return entries

    async def rescore(
        self, tokens: Sequence[int], positions: Sequence[int], alternatives: int, caller: Caller
    ) -> list[Entry]:
        if self._must_step(positions):
            return await self._in_steps(tokens, positions, alternatives, caller)
        if is_worth_steps := self._is_worth_steps(positions, caller):
            caller.spare_calls -= len(positions) - 1
        return await self.score(tokens, positions, alternatives, caller, may_step=is_worth_steps)

    def cost_of_rescoring_early(self, positions: Sequence[int], caller: Caller) -> int:
        if self._must_step(positions):
            return 0
        return self._read_in_steps(positions) if self._is_worth_steps(positions, caller) else positions[-1] + 1

    def _must_step(self, positions: Sequence[int]) -> bool:
        """The caller has not asked for the prompt's values, so their cost in memory must not end the server."""
        launch = self.launch
        can_step = launch.cache_block is not None and launch.meaning == "raw"
        return launch.is_short_of_memory and can_step and positions[-1] > _FEW_ROWS

    def _is_worth_steps(self, positions: Sequence[int], caller: Caller) -> bool:
        further = len(positions) - 1
        if further > min(caller.spare_calls, _MOST_RESCORING_CALLS - 1):
            return False
        return self._read_in_steps(positions) + _CALL_COST + _RESCORING_CALL_COST * further < positions[-1]

    async def _in_steps(
        self, tokens: Sequence[int], positions: Sequence[int], alternatives: int, caller: Caller
    ) -> list[Entry]:
        *earlier, end = positions
        last = await self._forced(tokens, end, alternatives, caller)  # first, to fill the cache
        at_once = max(1, min(_AT_ONCE, len(earlier), _TOKENS_AT_ONCE // end))
        async with caller.memory.using(_SENT_TOKEN_BYTES * end * at_once):
            return [*await all_of((self._forced(tokens, at, alternatives, caller) for at in earlier), at_once), last]

    async def score_next(
        self, prefix: Sequence[int], tokens: Sequence[int], alternatives: int, caller: Caller
    ) -> list[Entry]:
        if self.launch.meaning == "logits":
            logits = await self._values(prefix, {"logprobs": _WHOLE_VOCABULARY}, caller)
            with expected_shape():
                if len(logits) != self.vocabulary_size:
                    raise ValueError("the logits do not cover the vocabulary")
                return replies.entries_from_logits(tokens, logits, alternatives)
        if self.launch.lists_chosen_ids and alternatives <= 1:  # the greedy pick is listed too
            options = {"logprobs": 0, "logprob_token_ids": tokens[:_MOST_CHOSEN_IDS]}
        else:
            options = {"logprobs": min(self.launch.listed_at_most, _MOST_CHOSEN_IDS)}
        top = await self._values(prefix, options, caller)
        missing = [token for token in tokens if token not in top]
        longest = self.launch.max_alternatives
        if len(missing) >= _WORTH_A_LONG_LIST and longest > _MOST_CHOSEN_IDS and not self.launch.lists_chosen_ids:
            top = await self._values(prefix, {"logprobs": longest}, caller)
            missing = [token for token in tokens if token not in top]
        values = dict(top)
        for more in await all_of(self._reads(prefix, missing, top, caller), _AT_ONCE):
            values |= more
        return [measured(token, values.get(token), top.items(), alternatives) for token in tokens]

    async def best(self, prefix: Sequence[int], count: int, temperature: float | None, caller: Caller) -> Alternatives:
        """A token that is drawn at a temperature may take a better one's place in the list."""
        listed = min(count + 1, self.launch.listed_at_most)
        values = await self._values(prefix, {"logprobs": listed, "temperature": temperature or 0}, caller)
        return Alternatives.of(sorted(values.items(), key=lambda pair: -pair[1])[:count])

    def _reads(self, prefix: Sequence[int], missing: Sequence[int], top: Values, caller: Caller) -> list[Any]:
        def batches(size: int) -> list[Sequence[int]]:
            return [missing[start : start + size] for start in range(0, len(missing), size)]

        if self.launch.lists_chosen_ids:
            asks = [{"logprobs": 0, "logprob_token_ids": batch} for batch in batches(_MOST_CHOSEN_IDS)]
        elif self.launch.meaning == "raw":  # a mask changes the pick, not its value
            asks = [{"logprobs": 0, "allowed_token_ids": [token]} for token in missing]
        elif self.launch.meaning == "processed":
            size = min(self.launch.listed_at_most, _MOST_CHOSEN_IDS) - 1
            return [self._beside_the_best(prefix, batch, top, caller) for batch in batches(size)]
        else:
            asks = []
        return [self._values(prefix, ask, caller) for ask in asks]

    async def _beside_the_best(
        self, prefix: Sequence[int], tokens: Sequence[int], top: Values, caller: Caller
    ) -> Values:
        """Masked values are renormalised, but keep their distance from the best token, whose raw value is known."""
        best = max(top, key=top.__getitem__)
        masked = await self._values(prefix, {"logprobs": len(tokens) + 1, "allowed_token_ids": [best, *tokens]}, caller)
        return {token: masked.get(token, -math.inf) - masked.get(best, math.inf) + top[best] for token in tokens}

    async def _forced(self, tokens: Sequence[int], position: int, alternatives: int, caller: Caller) -> Entry:
        token = tokens[position]
        values = await self._values(tokens[:position], {"logprobs": alternatives, "allowed_token_ids": [token]}, caller)
        return measured(token, values.get(token), values.items(), alternatives)

    async def _values(self, prefix: Sequence[int], options: Mapping[str, Any], caller: Caller) -> Values:
        choice = await self.step(prefix, options, caller)
        with expected_shape():
            return replies.values_by_id(choice["logprobs"]["top_logprobs"][0])
