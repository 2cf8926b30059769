"""Puts the choices of one request together, as one document or as a stream of events."""

import os
import time
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing

from logparity_contract.entries import Chunk, Json
from logparity_contract.offload import LARGE, SMALL, offload, size_of_entries, take_turn
from logparity_contract.requests import ChatRequest, CompletionRequest
from logparity_proxy.generation import pipeline
from logparity_proxy.generation.fanout import collect, interleave
from logparity_proxy.routes.closing import closing_fields
from logparity_proxy.routes.completions.rendering import ChatRenderer, ChoiceRenderer, CompletionRenderer
from logparity_proxy.web import pieces

_CHOICE_TOKENS = 16  # setting up a choice takes about as long as placing so many


class ReplyWriter:
    def __init__(self, prepared: pipeline.Prepared, offsets: Sequence[list[int]]) -> None:
        request, caller = prepared.request, prepared.caller
        self._request = request
        self._caller = caller
        self._choices = pipeline.choices(prepared)
        self._renderers = _renderers(prepared, offsets)
        self._usage: Json = {}
        self._names_weights = prepared.names_weights
        if isinstance(request, ChatRequest):
            prefix, kind = "chatcmpl", "chat.completion.chunk" if request.stream else "chat.completion"
        else:
            prefix, kind = "cmpl", "text_completion"
        self._head = {
            "id": f"{prefix}-{os.urandom(16).hex()}",
            "object": kind,
            "created": int(time.time()),
            "model": request.model or caller.model,
        }

    @classmethod
    async def open(cls, prepared: pipeline.Prepared) -> "ReplyWriter":
        request, prompts, vocabulary = prepared.request, prepared.prompts, prepared.model.vocabulary
        shows_offsets = request.echo and request.alternatives is not None

        def build() -> "ReplyWriter":
            return cls(prepared, [prompt.offsets(vocabulary) if shows_offsets else [] for prompt in prompts])

        tokens = sum(len(prompt.ids) for prompt in prompts) if request.prompt_alternatives is not None else 0
        return await offload(size_of_entries(tokens + _CHOICE_TOKENS * request.sequences), build)

    async def whole(self) -> bytes | Iterator[bytes]:
        chunks = await collect(self._choices)
        for index, chunk in enumerate(chunks):
            self._count(index, chunk)
        self._caller.memory.trim()

        def render(indices: Sequence[int]) -> list[Json]:
            return [self._renderers[index].whole(chunks[index]) for index in indices]

        is_large = len(chunks) > 1 and sum(map(self._size, chunks)) >= LARGE
        choices = pieces.array_of(range(len(chunks)), render, 1 if is_large else len(chunks))
        extra = self._renderers[0].reply_fields(chunks[0]) | closing_fields(self._caller, self._names_weights)
        return pieces.write(self._head | {"choices": choices, "usage": self._total_usage()} | extra)

    async def events(self) -> AsyncGenerator[list[bytes] | Iterator[bytes], None]:
        """Nothing is sent until the upstream has given a first chunk, so an early fault gets a real status (F4)."""
        unfinished = len(self._choices)
        batch = [self._event([renderer.opening()]) for renderer in self._renderers if self._needs_opening]
        async with aclosing(interleave(self._choices)) as arrivals:
            async for index, chunk in arrivals:
                renderer = self._renderers[index]
                if chunk.finish:
                    unfinished -= 1
                    self._count(index, chunk)
                if (choice := renderer.streamed(chunk)) is not None:
                    batch.append(self._event([choice]) | renderer.reply_fields(chunk))
                if not unfinished:
                    if self._request.include_usage:
                        batch.append(self._event([]) | {"usage": self._total_usage()})
                    batch[-1] |= closing_fields(self._caller, self._names_weights)
                for written in map(pieces.write, batch):
                    yield [written] if isinstance(written, bytes) else written
                batch = []
                if (chunk.prompt_ids or len(chunk.entries) > 1) and self._size(chunk) >= SMALL:
                    await take_turn()

    def _size(self, chunk: Chunk) -> int:
        request = self._request
        shows_prompt = request.echo or request.return_token_ids or request.prompt_alternatives is not None
        prompt = size_of_entries(len(chunk.prompt_ids or ()), request.prompt_alternatives) if shows_prompt else 0
        return prompt + size_of_entries(len(chunk.entries), request.listed)

    @property
    def _needs_opening(self) -> bool:
        return isinstance(self._request, ChatRequest) or len(self._choices) > 1

    def _event(self, choices: list[Json]) -> Json:
        return self._head | {"choices": choices} | ({"usage": None} if self._request.include_usage else {})

    def _count(self, index: int, chunk: Chunk) -> None:
        repeats_prompt = index % self._request.n > 0
        _add(self._usage, {k: v for k, v in chunk.usage.items() if not (repeats_prompt and k.startswith("prompt_"))})

    def _total_usage(self) -> Json:
        return self._usage | {"total_tokens": self._usage["prompt_tokens"] + self._usage["completion_tokens"]}


def _renderers(prepared: pipeline.Prepared, offsets: Sequence[list[int]]) -> list[ChoiceRenderer]:
    request, vocabulary = prepared.request, prepared.model.vocabulary
    if isinstance(request, CompletionRequest):
        return [
            CompletionRenderer(
                index, request, vocabulary, prepared.prompts[index // request.n], offsets[index // request.n]
            )
            for index in range(request.sequences)
        ]
    return [ChatRenderer(index, request, vocabulary) for index in range(request.n)]


def _add(total: Json, usage: Json) -> None:
    for name, value in usage.items():
        if isinstance(value, dict) and isinstance(total.setdefault(name, {}), dict):
            _add(total[name], value)
        elif type(value) is int and type(total.get(name, 0)) is int:
            total[name] = total.get(name, 0) + value
