"""The values of chosen ids at given positions, beside the entries' own alternatives."""

from collections.abc import Awaitable, Callable, Sequence

from logparity_contract.backend import Model
from logparity_contract.caller import Caller
from logparity_contract.clauses import Clause
from logparity_contract.entries import Alternatives, Chunk, Entry
from logparity_contract.errors import Unsupported
from logparity_proxy.planning.memory import cost_of_entries
from logparity_proxy.planning.plan import Distortion, Plan
from logparity_proxy.repairs.rescore import check_length
from logparity_proxy.repairs.witness import ClosingCheck

_PARAM = "token_ids_logprob"


class ChosenValues:
    """Follows one choice. It gives entries whose alternatives are the chosen ids, in their order."""

    def __init__(
        self,
        chosen: Sequence[int],
        plan: Plan,
        model: Model,
        caller: Caller,
        have_weights_changed: Callable[[], Awaitable[bool]],
    ) -> None:
        self._chosen = chosen
        self._model = model
        self._caller = caller
        self._tokens: list[int] = []
        self._temperature = 1.0
        if chosen and plan.mode != "raw":
            if plan.mode == "sampling" or "temperature" not in plan.fields:
                problem = f"The backend cannot give {plan.mode} values for chosen tokens"
                raise Unsupported(Clause.V9, problem, "Use the raw mode", param=_PARAM)
            self._temperature = plan.fields["temperature"] or 1.0
        distortion = Distortion(stretch=(self._temperature, self._temperature))
        self._check = ClosingCheck(model, caller, distortion, have_weights_changed)

    async def in_prompt(self, prompt: Sequence[int], count: int) -> list[Entry]:
        """For its last `count` tokens, the first of which has none."""
        self._tokens = list(prompt)
        if not (self._chosen and count):
            return []
        positions = range(len(prompt) - count + 1, len(prompt))
        rows = await self._rows(positions)
        return [Entry(prompt[-count]), *(Entry(prompt[at], top=row) for at, row in zip(positions, rows, strict=True))]

    async def at(self, chunk: Chunk) -> list[Entry]:
        if not self._chosen:
            return []
        listed = await self._at(chunk.entries) if chunk.entries else []
        if chunk.finish and chunk.finish != "abort":
            await self._check.run(self._tokens)
        return listed

    async def _at(self, entries: Sequence[Entry]) -> list[Entry]:
        self._check.see(entries, len(self._tokens))
        self._tokens += [entry.id for entry in entries]
        positions = range(len(self._tokens) - len(entries), len(self._tokens))
        rows = await self._rows(positions)
        if self._temperature != 1:
            picks = await self._model.driver.score(self._tokens, positions, 0, self._caller)
            rows = list(map(self._tempered, rows, entries, picks))
        return [Entry(entry.id, top=row) for entry, row in zip(entries, rows, strict=True)]

    def _tempered(self, row: Alternatives, pick: Entry, raw_pick: Entry) -> Alternatives:
        """Dividing logits scales each token's distance from the pick, whose tempered value is known."""
        if pick.logprob is None or raw_pick.logprob is None:
            raise _no_value()
        values = [min(0.0, pick.logprob + (value - raw_pick.logprob) / self._temperature) for value in row.logprobs]
        return Alternatives(row.ids, values)

    async def _rows(self, positions: range) -> list[Alternatives]:
        chosen = self._chosen
        if not positions:
            return []
        check_length(self._model, positions, Clause.V9)
        await self._caller.memory.use(cost_of_entries(len(positions), len(chosen)))
        rows = await self._model.driver.score_chosen(self._tokens, positions, chosen, self._caller)
        if any(len(row) < len(chosen) for row in rows):
            self._caller.miss(_no_value())
        self._caller.check_same_weights()
        return rows


def _no_value() -> Unsupported:
    return Unsupported(Clause.V9, "The backend gave no value for one of the tokens", "Use --scorer", param=_PARAM)
