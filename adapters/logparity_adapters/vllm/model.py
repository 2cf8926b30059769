"""Generating and scoring on vLLM."""

from collections.abc import Mapping, Sequence
from typing import Any

from logparity_adapters.client.reading import expected_shape, token_ids
from logparity_adapters.client.upstream import Upstream
from logparity_adapters.common.server import CHAT_PATH, COMPLETIONS_PATH, message_chunks, openai_chunks
from logparity_adapters.tokenizing.tokenizer import TokenizedModel, Tokenizer
from logparity_adapters.vllm import replies
from logparity_adapters.vllm.scoring import Scorer
from logparity_contract.backend import Caller, Chunks, Detail, Job
from logparity_contract.entries import Chunk, Entry, Json
from logparity_contract.influences import NEUTRAL_SAMPLING, TEMPLATE_FIELDS
from logparity_contract.prompt import Prompt

_BY_ID = {"return_token_ids": True, "return_tokens_as_token_ids": True}


class VllmModel(TokenizedModel):
    def __init__(self, upstream: Upstream, tokenizer: Tokenizer, context_length: int) -> None:
        super().__init__(tokenizer)
        self.scorer = Scorer(self.step, self.vocabulary.size, context_length)
        self._upstream = upstream

    async def encode_chat(self, fields: Mapping[str, Any], caller: Caller) -> Prompt:
        body = {name: value for name, value in fields.items() if name in TEMPLATE_FIELDS}
        reply = await self._upstream.post("/tokenize", _continuable(body) | {"model": caller.model}, caller)
        with expected_shape():
            return Prompt.from_ids(token_ids(reply["tokens"]), self.vocabulary)

    def generate(self, prompt: Prompt, job: Job, caller: Caller) -> Chunks:
        body = self._body(job, caller) | {"prompt": prompt.ids}
        if job.alternatives is not None:
            body["logprobs"] = job.alternatives

        def read(_reply: Json, choice: Json) -> Chunk:
            return replies.completion_chunk(choice, job, prompt.ids)

        return openai_chunks(
            self._upstream, COMPLETIONS_PATH, body, caller, read, stream=job.stream, counts_entries=True
        )

    def chat(self, job: Job, caller: Caller) -> Chunks:
        if job.detail is Detail.TEXT:
            return message_chunks(self._upstream, CHAT_PATH, _continuable(dict(job.fields)), caller, stream=job.stream)
        body = _continuable(self._body(job, caller))
        if job.alternatives is not None:
            # One more, because the picked token takes a place in the list.
            listed = min(job.alternatives + 1, self.scorer.listed_at_most) if job.alternatives else 0
            body |= {"logprobs": True, "top_logprobs": listed}

        def read(reply: Json, choice: Json) -> Chunk:
            return replies.chat_chunk(reply, choice, job)

        return openai_chunks(self._upstream, CHAT_PATH, body, caller, read, stream=job.stream, counts_entries=True)

    async def score(
        self, tokens: Sequence[int], positions: Sequence[int], alternatives: int, caller: Caller
    ) -> list[Entry]:
        return await self.scorer.score(tokens, positions, alternatives, caller)

    async def score_next(
        self, prefix: Sequence[int], tokens: Sequence[int], alternatives: int, caller: Caller
    ) -> list[Entry]:
        if self.scorer.meaning is None:
            return await super().score_next(prefix, tokens, alternatives, caller)
        return await self.scorer.score_next(prefix, tokens, alternatives, caller)

    def scoring_cost(self, length: int, first: int) -> int:
        return min(length, self.scorer.stepping_cost(range(first, length)))

    async def step(self, tokens: Sequence[int], options: Mapping[str, Any], caller: Caller) -> Json:
        """One greedy token with nothing to distort it but `options`."""
        job = Job(fields={**NEUTRAL_SAMPLING, **caller.identity, "temperature": 0, "max_tokens": 1, **options})
        reply = await self._upstream.post(COMPLETIONS_PATH, self._body(job, caller) | {"prompt": tokens}, caller)
        with expected_shape():
            return dict(reply["choices"][0])

    def _body(self, job: Job, caller: Caller) -> Json:
        body = {**job.fields, "model": caller.model, **_BY_ID}
        if "regex" in body:  # as `/generate` clients name it
            body["structured_outputs"] = {"regex": body.pop("regex")}
        if job.prompt_alternatives is not None:
            body["prompt_logprobs"] = job.prompt_alternatives
        return body


def _continuable(body: Json) -> Json:
    """vLLM refuses to continue a message unless its default generation prompt is turned off too."""
    return {"add_generation_prompt": False} | body if body.get("continue_final_message") else body
