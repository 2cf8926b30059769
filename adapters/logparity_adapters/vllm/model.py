"""Generating and scoring on vLLM."""

from collections.abc import Mapping, Sequence
from typing import Any

from logparity_adapters.server import CHAT_PATH, COMPLETIONS_PATH, message_pieces, openai_pieces
from logparity_adapters.tokenizing.tokenizer import TokenizedModel, Tokenizer
from logparity_adapters.upstream import Upstream, expected_shape
from logparity_adapters.vllm import replies
from logparity_contract.backend import Caller, Detail, Job, Pieces
from logparity_contract.entries import Entry, Json, Piece, measured
from logparity_contract.influences import NEUTRAL_SAMPLING, TEMPLATE_FIELDS
from logparity_contract.profile import MAX_ALTERNATIVES
from logparity_contract.prompt import Prompt

_WHOLE_VOCABULARY = -1
_BY_ID = {"return_token_ids": True, "return_tokens_as_token_ids": True}


class VllmModel(TokenizedModel):
    def __init__(self, upstream: Upstream, tokenizer: Tokenizer, context_length: int) -> None:
        super().__init__(tokenizer)
        self.listed_at_most = MAX_ALTERNATIVES
        self.reports_logits = False
        self._upstream = upstream
        self._context_length = context_length

    async def encode_chat(self, fields: Mapping[str, Any], caller: Caller) -> Prompt:
        body = {name: value for name, value in fields.items() if name in TEMPLATE_FIELDS}
        reply = await self._upstream.post("/tokenize", _continuable(body) | {"model": caller.model}, caller)
        with expected_shape():
            return Prompt.from_ids(reply["tokens"], self.vocabulary)

    def generate(self, prompt: Prompt, job: Job, caller: Caller) -> Pieces:
        body = self._body(job, caller) | {"prompt": prompt.ids}
        if job.alternatives is not None:
            body["logprobs"] = job.alternatives

        def read(_reply: Json, choice: Json) -> Piece:
            return replies.completion_piece(choice, job, prompt.ids)

        return openai_pieces(self._upstream, COMPLETIONS_PATH, body, caller, read, stream=job.stream)

    def chat(self, job: Job, caller: Caller) -> Pieces:
        if job.detail is Detail.TEXT:
            return message_pieces(self._upstream, CHAT_PATH, _continuable(dict(job.fields)), caller, stream=job.stream)
        body = _continuable(self._body(job, caller))
        if job.alternatives is not None:
            # One more, because the picked token takes a place in the list.
            listed = min(job.alternatives + 1, self.listed_at_most) if job.alternatives else 0
            body |= {"logprobs": True, "top_logprobs": listed}

        def read(reply: Json, choice: Json) -> Piece:
            return replies.chat_piece(reply, choice, job)

        return openai_pieces(self._upstream, CHAT_PATH, body, caller, read, stream=job.stream)

    async def score(
        self, tokens: Sequence[int], positions: Sequence[int], alternatives: int, caller: Caller
    ) -> list[Entry]:
        if self.reports_logits:
            return [await self._score_from_logits(tokens, position, alternatives, caller) for position in positions]
        # Scoring generates one token, so the last place in the context is read from that token's list instead.
        scored = tokens[: min(positions[-1] + 1, self._context_length - 1)]
        options = {"prompt_logprobs": alternatives}
        if len(scored) <= positions[-1]:
            options["logprobs"] = min(self.listed_at_most, self.vocabulary.size)
        choice = await self.step(scored, options, caller)
        with expected_shape():
            entries = replies.prompt_entries(choice["prompt_logprobs"], scored, alternatives)
            if len(scored) <= positions[-1]:
                row, last = replies.values_by_id(choice["logprobs"]["top_logprobs"][0]), tokens[len(scored)]
                entries.append(measured(last, row.get(last), row.items(), alternatives))
            return [entries[position] for position in positions]

    async def step(self, tokens: Sequence[int], options: Mapping[str, Any], caller: Caller) -> Json:
        """One greedy token with nothing to bend it, so its values are raw in every launch mode."""
        job = Job(fields={**NEUTRAL_SAMPLING, **caller.identity, "temperature": 0, "max_tokens": 1, **options})
        reply = await self._upstream.post(COMPLETIONS_PATH, self._body(job, caller) | {"prompt": tokens}, caller)
        with expected_shape():
            return dict(reply["choices"][0])

    async def _score_from_logits(
        self, tokens: Sequence[int], position: int, alternatives: int, caller: Caller
    ) -> Entry:
        choice = await self.step(tokens[:position], {"logprobs": _WHOLE_VOCABULARY}, caller)
        with expected_shape():
            logits = replies.values_by_id(choice["logprobs"]["top_logprobs"][0])
            if len(logits) != self.vocabulary.size:
                raise ValueError("the logits do not cover the vocabulary")
            return replies.entry_from_logits(tokens[position], logits, alternatives)

    def _body(self, job: Job, caller: Caller) -> Json:
        body = {**job.fields, "model": caller.model, **_BY_ID}
        if job.prompt_alternatives is not None:
            body["prompt_logprobs"] = job.prompt_alternatives
        return body


def _continuable(body: Json) -> Json:
    """vLLM refuses to continue a message unless its default generation prompt is turned off too."""
    return {"add_generation_prompt": False} | body if body.get("continue_final_message") else body
