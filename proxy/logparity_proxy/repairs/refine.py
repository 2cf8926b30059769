"""Turns complete raw entries into those that were asked for: with chosen alternatives, or at a temperature."""

from collections.abc import Awaitable, Callable, Sequence

from logparity_contract.backend import Model
from logparity_contract.caller import Caller
from logparity_contract.clauses import Clause
from logparity_contract.entries import Alternatives, Chunk, Entry
from logparity_contract.errors import Unsupported
from logparity_contract.offload import all_of
from logparity_proxy.planning.memory import cost_of_entries
from logparity_proxy.planning.plan import Distortion, Refinement
from logparity_proxy.repairs import lists
from logparity_proxy.repairs.rescore import check_length
from logparity_proxy.repairs.witness import ClosingCheck


class Refiner:
    """Follows one choice."""

    def __init__(
        self, model: Model, wanted: Refinement, caller: Caller, have_weights_changed: Callable[[], Awaitable[bool]]
    ) -> None:
        self._model = model
        self._wanted = wanted
        self._caller = caller
        self._tokens: list[int] = []
        self._check = ClosingCheck(model, caller, Distortion(), have_weights_changed)
        self._has_called = False

    async def advance(self, chunk: Chunk) -> None:
        self._tokens = self._tokens or list(chunk.prompt_ids or ())
        if chunk.entries:
            calls = self._caller.calls
            await self._refine_all(chunk.entries)
            self._has_called |= self._caller.calls > calls
        if chunk.finish and self._has_called:
            await self._check.run(self._tokens)

    async def _refine_all(self, entries: Sequence[Entry]) -> None:
        if not self._tokens:
            clause = Clause.V9 if self._wanted.chosen else Clause.V7
            raise Unsupported(clause, "The backend's prompt is unknown", "Send plain text", param="messages")
        await self._caller.memory.use(cost_of_entries(len(entries), len(self._wanted.chosen)))
        start = len(self._tokens)
        self._tokens += [entry.id for entry in entries]
        self._check.see(entries, start)
        work = (self._refine(entry, at) for at, entry in enumerate(entries, start))
        await all_of(work, lists.calls_at_once(self._model))

    async def _refine(self, entry: Entry, position: int) -> None:
        raw, prefix, temperature = entry.top, self._tokens[:position], self._wanted.temperature
        entry.top = await self._chosen(entry, prefix) if self._wanted.chosen else raw[: self._wanted.alternatives]
        if temperature is None or entry.logprob is None:
            return
        wanted = (entry.logprob, *entry.top.logprobs)
        values = await lists.tempered(wanted, self._model, prefix, raw, temperature, self._caller)
        entry.logprob, entry.top = values[0], Alternatives(entry.top.ids, values[1:])

    async def _chosen(self, entry: Entry, prefix: Sequence[int]) -> Alternatives:
        values = dict(entry.top) | {entry.id: entry.logprob}
        if missing := [token for token in self._wanted.chosen if token not in values]:
            check_length(self._model, [len(prefix)], Clause.V9)
            branches = await self._model.driver.score_branches(prefix, [[token] for token in missing], 0, self._caller)
            values |= {scored.id: scored.logprob for (scored,) in branches}
        listed = dict.fromkeys((entry.id, *self._wanted.chosen))
        known = [(token, value) for token in listed if (value := values[token]) is not None]
        if len(known) < len(listed):
            problem, remedy = "The backend gave no value for one of the tokens", self._model.profile.remedy(Clause.S1)
            self._caller.miss(Unsupported(Clause.V9, problem, remedy, param="logprob_token_ids"))
        return Alternatives.of(sorted(known, key=lambda pair: -pair[1]))
