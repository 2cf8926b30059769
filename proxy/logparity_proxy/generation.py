"""One choice from start to finish: generate, end the text, and complete the entries."""

from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import replace

from logparity_contract.backend import Caller, Chunks, Detail, Job, Model
from logparity_contract.clauses import Clause, Repair
from logparity_contract.entries import Chunk
from logparity_contract.errors import Unsupported, UpstreamFault
from logparity_contract.influences import View
from logparity_contract.prompt import Prompt
from logparity_contract.rendering import message_as_delta
from logparity_contract.requests import GenerationRequest
from logparity_contract.transcript import Transcript
from logparity_proxy import rescoring
from logparity_proxy.emulation import emulate, shifted_seed
from logparity_proxy.invariants import check_chunk, check_entries
from logparity_proxy.planning import Plan
from logparity_proxy.prompt_scores import PromptScores


class Generation:
    """The choices of one prompt. On the server's chat route there is no `prompt`: the server makes it."""

    def __init__(
        self,
        request: GenerationRequest,
        plan: Plan,
        model: Model,
        caller: Caller,
        prompt: Prompt | None,
        scores: PromptScores,
    ) -> None:
        self._request = request
        self._plan = plan
        self._model = model
        self._caller = caller
        self._prompt = prompt
        self._scores = scores

    async def choice(self, number: int) -> Chunks:
        """The first chunk has the prompt's ids and entries, and the last the usage."""
        plan = self._plan
        rescorer = None if plan.alternatives is None else rescoring.Rescorer(self._model, plan, self._caller)
        async with aclosing(self._transcribe(number)) as chunks:
            async for chunk in chunks:
                for ready in [chunk] if rescorer is None else await rescorer.advance(chunk):
                    check_entries(ready.entries)
                    yield ready

    async def _transcribe(self, number: int) -> Chunks:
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
        async with aclosing(self._source(number)) as source:
            async for given in source:
                check_chunk(given, self._model.vocabulary.size)
                chunk = transcript.advance(given)
                if prompt_ids is None:
                    prompt_ids = await self._introduce(chunk)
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

    async def _introduce(self, first: Chunk) -> Sequence[int]:
        first.prompt_ids = self._prompt.ids if self._prompt else first.prompt_ids
        if first.prompt_ids is None:
            if self._request.return_token_ids or self._plan.prompt_alternatives is not None:
                clause = Clause.T3 if self._request.return_token_ids else Clause.C5
                self._caller.miss(Unsupported(clause, "The backend's prompt is unknown", "Send plain text"))
            return ()
        if self._scores.apart:
            first.prompt_entries = await self._scores.entries(first.prompt_ids)
        elif first.prompt_entries is not None:
            self._scores.checked(first.prompt_entries)
        return first.prompt_ids

    def _source(self, number: int) -> Chunks:
        plan, prompt = self._plan, self._prompt
        if self._request.max_tokens == 0:
            return _nothing()
        fields = dict(plan.fields)
        if "seed" in fields:  # as servers do for `n`; one seed for all would give equal choices
            fields["seed"] = shifted_seed(fields["seed"], number)
        job = Job(
            fields=fields,
            stream=plan.streams,
            detail=plan.detail,
            alternatives=None if plan.view is None else plan.alternatives,
            prompt_alternatives=None if self._scores.apart else plan.prompt_alternatives,
            view=plan.view or View(),
        )
        if prompt is None:
            return self._model.driver.chat(job, self._caller)
        if plan.emulated is not None:
            return emulate(self._model, prompt, job, plan.emulated, self._caller)
        scoring = self._model.profile.scoring
        if "max_tokens" not in fields and Repair.RESCORE in plan.repairs and scoring and scoring.longest:
            job = replace(job, fields=fields | {"max_tokens": max(1, scoring.longest - len(prompt.ids))})
        return self._model.driver.generate(prompt, job, self._caller)


async def _nothing() -> Chunks:
    yield Chunk(finish="length")
