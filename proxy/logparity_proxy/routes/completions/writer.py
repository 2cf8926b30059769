"""Puts the choices of one request together, as one document or as a stream of events."""

import os
import time
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from dataclasses import replace

from logparity_contract.backend import Chunks
from logparity_contract.entries import Chunk, Json, add_fields
from logparity_contract.offload import LARGE, SMALL, offload, size_of_entries, take_turn
from logparity_contract.requests import ChatRequest, CompletionRequest
from logparity_proxy.config import Policy
from logparity_proxy.generation import pipeline
from logparity_proxy.generation.fanout import collect, interleave
from logparity_proxy.routes.closing import closing_fields
from logparity_proxy.routes.completions.rendering import ChatRenderer, ChoiceRenderer, CompletionRenderer
from logparity_proxy.routes.completions.usage import Usage
from logparity_proxy.routes.fields.scoring import FieldScorer
from logparity_proxy.web import pieces

_CHOICE_TOKENS = 16  # setting up a choice takes about as long as placing so many


class ReplyWriter:
    def __init__(
        self,
        prepared: pipeline.Prepared,
        choices: list[Chunks],
        offsets: Sequence[list[int]],
        fields: FieldScorer | None,
    ) -> None:
        request, caller = prepared.request, prepared.caller
        self.repairs = tuple(dict.fromkeys(prepared.plan.repairs + fields.repairs)) if fields else prepared.plan.repairs
        self._request = request
        self._caller = caller
        self._choices = choices if fields is None else list(map(fields.added_to, choices))
        self._renderers = _renderers(prepared, offsets)
        self._usage = Usage(request.n)
        self._ends_with_usage = (
            isinstance(request, CompletionRequest) and prepared.model.profile.blanks.counts_completions
        )
        self._includes_usage = request.include_usage
        self._names_weights = prepared.names_weights
        if isinstance(request, ChatRequest):
            prefix, kind = "chatcmpl", "chat.completion.chunk" if request.stream else "chat.completion"
        else:
            prefix, kind = "cmpl", "text_completion"
        self._prefix = prefix
        self._head: Json = {
            **prepared.model.profile.blanks.reply,
            "id": None,  # the server's, or else one of ours
            "object": kind,
            "created": int(time.time()),
            "model": request.model or caller.model,
        }

    @classmethod
    async def open(
        cls, prepared: pipeline.Prepared, policy: Policy, choices: list[Chunks] | None = None
    ) -> "ReplyWriter":
        request, prompts, vocabulary = prepared.request, prepared.prompts, prepared.model.vocabulary
        shows_offsets = request.echo and request.alternatives is not None
        fields = await FieldScorer.of(prepared, policy) if request.field_probabilities else None

        def build() -> "ReplyWriter":
            offsets = [prompt.offsets(vocabulary) if shows_offsets else [] for prompt in prompts]
            return cls(prepared, choices or pipeline.choices(prepared), offsets, fields)

        tokens = sum(len(prompt.ids) for prompt in prompts) if request.prompt_alternatives is not None else 0
        return await offload(size_of_entries(tokens + _CHOICE_TOKENS * request.sequences), build)

    def add_conversation(self, prepared: pipeline.Prepared) -> None:
        """A further chat of one choice, which otherwise asks for the same. Only the first may be audited."""
        model = prepared.model
        self._renderers.append(
            ChatRenderer(len(self._choices), prepared.request, model.vocabulary, model.profile.blanks)
        )
        self._choices += pipeline.choices(prepared._replace(sample=None))

    async def whole(self) -> bytes | Iterator[bytes]:
        chunks = await collect(self._choices)
        for index, chunk in enumerate(chunks):
            self._usage.add(index, chunk)
        self._caller.memory.trim()

        def render(indices: Sequence[int]) -> list[Json]:
            return [self._renderers[index].whole(chunks[index]) for index in indices]

        is_large = len(chunks) > 1 and sum(map(self._size, chunks)) >= LARGE
        choices = pieces.array_of(range(len(chunks)), render, 1 if is_large else len(chunks))
        extra: Json = {}
        for chunk in reversed(chunks[1:]):
            add_fields(extra, chunk.reply_fields)
        add_fields(extra, self._renderers[0].reply_fields(chunks[0]))
        reply = self._head | {"choices": choices, "usage": self._usage.total()} | extra
        reply["id"] = reply["id"] or self._own_id()
        return pieces.write(reply | closing_fields(self._caller, self._names_weights))

    async def events(self) -> AsyncGenerator[list[bytes] | Iterator[bytes], None]:
        """Nothing is sent until the upstream has given a first chunk, so an early fault gets a real status (F4)."""
        unfinished, is_open = len(self._choices), False
        async with aclosing(interleave(self._choices)) as arrivals:
            async for index, chunk in arrivals:
                batch, is_open = [] if is_open else self._open(index, chunk), True
                unfinished -= chunk.finish is not None
                self._usage.add(index, chunk)
                if chunk.prompt_ids and isinstance(self._request, ChatRequest):
                    chunk = replace(chunk, prompt_ids=None)
                renderer = self._renderers[index]
                if (choice := renderer.streamed(chunk)) is not None:
                    batch.append(renderer.reply_fields(chunk) | self._event([choice], self._usage.running(index)))
                if not unfinished:
                    if self._includes_usage or self._usage.is_forced:
                        batch.append(self._event([], self._usage.total()))
                    elif self._ends_with_usage:
                        batch[-1]["usage"] = self._usage.total()
                    batch[-1] |= closing_fields(self._caller, self._names_weights)
                for written in map(pieces.write, batch):
                    yield [written] if isinstance(written, bytes) else written
                if (chunk.prompt_ids or len(chunk.entries) > 1) and self._size(chunk) >= SMALL:
                    await take_turn()

    def _open(self, index: int, first: Chunk) -> list[Json]:
        """The events that open the choices, in order (C4). In chat they take the prompt's ids, as vLLM's do (T3)."""
        self._head["id"] = first.reply_fields.get("id") or self._own_id()
        self._usage.open(first, self._request.stream_options)
        is_chat = isinstance(self._request, ChatRequest)
        if not is_chat and len(self._choices) == 1:
            return []
        fields = self._renderers[index].reply_fields(first) if is_chat else {}
        so_far = self._usage.running(index)
        events = [fields | self._event([renderer.opening(first)], so_far) for renderer in self._renderers]
        if is_chat and not (first.entries or first.finish):  # it is the server's own opening, and says no more
            first.reply_fields = {}
        return events

    def _own_id(self) -> str:
        return f"{self._prefix}-{os.urandom(16).hex()}"

    def _size(self, chunk: Chunk) -> int:
        request = self._request
        shows_prompt = request.echo or request.return_token_ids or request.prompt_alternatives is not None
        prompt = size_of_entries(len(chunk.prompt_ids or ()), request.prompt_alternatives) if shows_prompt else 0
        return prompt + size_of_entries(len(chunk.entries), request.listed)

    def _event(self, choices: list[Json], usage: Json | None) -> Json:
        event = {**self._head, "choices": choices}
        if usage or self._includes_usage:
            event["usage"] = usage
        return event


def _renderers(prepared: pipeline.Prepared, offsets: Sequence[list[int]]) -> list[ChoiceRenderer]:
    request, vocabulary = prepared.request, prepared.model.vocabulary
    if isinstance(request, CompletionRequest):
        return [
            CompletionRenderer(
                index, request, vocabulary, prepared.prompts[index // request.n], offsets[index // request.n]
            )
            for index in range(request.sequences)
        ]
    return [ChatRenderer(index, request, vocabulary, prepared.model.profile.blanks) for index in range(request.n)]
