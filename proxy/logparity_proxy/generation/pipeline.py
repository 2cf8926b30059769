"""The path of a request, in reading order: prepare it, and then for each choice generate, transcribe, repair, check."""

from collections.abc import Sequence
from contextlib import aclosing
from typing import NamedTuple

from logparity_contract.backend import Caller, Chunks, Detail, Job, Model
from logparity_contract.clauses import Clause, Repair
from logparity_contract.entries import Chunk, check_entries
from logparity_contract.errors import Unsupported, UpstreamFault
from logparity_contract.influences import IDENTITY_FIELDS, View
from logparity_contract.prompt import Prompt
from logparity_contract.rendering import message_as_delta
from logparity_contract.requests import GenerationRequest
from logparity_contract.transcript import Transcript
from logparity_proxy.config import Policy
from logparity_proxy.generation import prompts
from logparity_proxy.generation.invariants import check_chunk
from logparity_proxy.models.registry import ModelRegistry
from logparity_proxy.planning import budget
from logparity_proxy.planning.plan import Plan
from logparity_proxy.planning.planner import make_plan
from logparity_proxy.repairs.bias import emulate, shifted_seed
from logparity_proxy.repairs.prompt_scores import PromptScores, scores_for
from logparity_proxy.repairs.rescore import Rescorer


class Prepared(NamedTuple):
    """A request that has passed every check that can be made before generating."""

    request: GenerationRequest
    plan: Plan
    model: Model
    caller: Caller
    prompts: Sequence[Prompt]  # empty where the server makes the prompt


async def prepare(
    request: GenerationRequest, models: ModelRegistry, policy: Policy, caller: Caller, *, may_relay: bool = True
) -> Prepared:
    model = await models.model(request.model, caller)
    prompts.check_listed_ids(request, model)
    bias = await prompts.read_bias(request, model, caller)

    plan = make_plan(request, bias, model.profile, policy, may_relay=may_relay)
    for miss in plan.misses:
        caller.miss(miss)
    caller.identity = {name: value for name, value in plan.fields.items() if name in IDENTITY_FIELDS}

    encoded = await prompts.read_prompts(request, plan, model, caller)
    budget.check(request, plan, encoded, model.profile, policy)
    return Prepared(request, plan, model, caller, encoded)


def choices(prepared: Prepared) -> list[Chunks]:
    """The chunks of every choice, in the reply's order. Nothing is generated until they are read.

    A choice's first chunk has the prompt's ids and entries, and its last has the usage.
    """
    request = prepared.request
    encoded: Sequence[Prompt | None] = prepared.prompts or [None]
    scores = scores_for(request, prepared.plan, prepared.model, prepared.caller, encoded)
    return [
        _Choice(prepared, prompt, prompt_scores, number).chunks()
        for prompt, prompt_scores in zip(encoded, scores, strict=True)
        for number in range(request.n)
    ]


class _Choice:
    """One of a prompt's `n` choices. On the server's chat route there is no `prompt`: the server makes it."""

    def __init__(self, prepared: Prepared, prompt: Prompt | None, scores: PromptScores, number: int) -> None:
        self._request = prepared.request
        self._plan = prepared.plan
        self._model = prepared.model
        self._caller = prepared.caller
        self._prompt = prompt
        self._scores = scores
        self._number = number

    def _generate(self) -> Chunks:
        if self._request.max_tokens == 0:
            return _nothing()
        if self._prompt is None:
            return self._model.driver.chat(self._job(), self._caller)
        if self._plan.emulated is not None:
            return emulate(self._model, self._prompt, self._job(), self._plan.emulated, self._caller)
        return self._model.driver.generate(self._prompt, self._job(), self._caller)

    def _job(self) -> Job:
        plan, fields = self._plan, dict(self._plan.fields)
        if "seed" in fields:  # as servers do for `n`; one seed for all would give equal choices
            fields["seed"] = shifted_seed(fields["seed"], self._number)
        if (room := self._room_to_rescore()) is not None:
            fields.setdefault("max_tokens", room)
        view = plan.values.view if plan.values else None
        return Job(
            fields=fields,
            stream=plan.streams,
            detail=plan.detail,
            alternatives=plan.values.alternatives if plan.values and view is not None else None,
            prompt_alternatives=plan.prompt_values.alternatives
            if plan.prompt_values and not self._scores.apart
            else None,
            view=view or View(),
        )

    def _room_to_rescore(self) -> int | None:
        """How many tokens may follow the prompt, on a server that scores less than it can generate."""
        scoring = self._model.profile.scoring
        if self._prompt is None or self._plan.emulated is not None or Repair.RESCORE not in self._plan.repairs:
            return None
        return max(1, scoring.longest - len(self._prompt.ids)) if scoring and scoring.longest else None

    async def _transcribe(self) -> Chunks:
        """Gives the generated tokens their text, and ends it where the request says."""
        prompt = self._prompt
        if prompt is not None and self._scores.apart:
            await self._scores.entries(prompt.ids)  # before a stream is open: some servers score only when idle
        transcript = Transcript(
            self._model.vocabulary,
            self._plan.fields,
            every_token=self._plan.detail is Detail.EVERY_TOKEN,
            unfinished=prompt.unfinished if prompt else b"",
        )
        prompt_ids = None
        async with aclosing(self._generate()) as generated:
            async for given in generated:
                check_chunk(given, self._model.vocabulary.size)
                chunk = transcript.advance(given)
                if prompt_ids is None:
                    prompt_ids = await self._add_prompt(chunk)
                else:
                    chunk.prompt_ids = None
                if chunk.finish:
                    break
                yield chunk
            else:
                raise UpstreamFault("The upstream's reply ended without a finish reason.")
        chunk.usage = {"prompt_tokens": len(prompt_ids), "completion_tokens": transcript.generated} | chunk.usage
        if chunk.message is not None and self._request.stream and not self._plan.streams:
            chunk.message = message_as_delta(chunk.message)
        yield chunk

    async def _add_prompt(self, first: Chunk) -> Sequence[int]:
        first.prompt_ids = self._prompt.ids if self._prompt else first.prompt_ids
        if first.prompt_ids is None:
            if self._request.return_token_ids or self._plan.prompt_values is not None:
                clause = Clause.T3 if self._request.return_token_ids else Clause.C5
                self._caller.miss(Unsupported(clause, "The backend's prompt is unknown", "Send plain text"))
            return ()
        if self._scores.apart:
            first.prompt_entries = await self._scores.entries(first.prompt_ids)
        elif first.prompt_entries is not None:
            self._scores.checked(first.prompt_entries)
        return first.prompt_ids

    async def chunks(self) -> Chunks:
        """Repairs the entries that lack values, and checks every one before it leaves."""
        values = self._plan.values
        rescorer = values and Rescorer(self._model, values, self._caller, streams=self._plan.streams)
        async with aclosing(self._transcribe()) as transcribed:
            async for chunk in transcribed:
                for ready in await rescorer.advance(chunk) if rescorer else [chunk]:
                    check_entries(ready.entries)
                    yield ready


async def _nothing() -> Chunks:
    yield Chunk(finish="length")
