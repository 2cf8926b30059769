"""Puts the choices of one request together, as one document or as a stream of events."""

import os
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

import orjson

from logparity_contract.backend import Caller
from logparity_contract.entries import Chunk, Json
from logparity_contract.rendering import ChatRenderer, ChoiceRenderer, CompletionRenderer
from logparity_contract.requests import ChatRequest, CompletionRequest
from logparity_proxy.generation import pipeline
from logparity_proxy.generation.fanout import collect, interleave


class ReplyWriter:
    def __init__(self, prepared: pipeline.Prepared) -> None:
        request, caller = prepared.request, prepared.caller
        self._request = request
        self._caller = caller
        self._choices = pipeline.choices(prepared)
        self._renderers = _renderers(prepared)
        self._usage: Json = {}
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

    async def whole(self) -> bytes:
        chunks = await collect(self._choices)
        for index, chunk in enumerate(chunks):
            self._count(index, chunk)
        choices = [renderer.whole(chunk) for renderer, chunk in zip(self._renderers, chunks, strict=True)]
        extra = self._renderers[0].reply_fields(chunks[0]) | inexact_field(self._caller)
        return orjson.dumps(self._head | {"choices": choices, "usage": self._total_usage()} | extra)

    async def events(self) -> AsyncGenerator[list[bytes], None]:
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
                    batch[-1] |= inexact_field(self._caller)
                if batch:
                    yield [orjson.dumps(event) for event in batch]
                    batch = []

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


def _renderers(prepared: pipeline.Prepared) -> list[ChoiceRenderer]:
    request, vocabulary = prepared.request, prepared.model.vocabulary
    if isinstance(request, CompletionRequest):
        return [
            CompletionRenderer(index, request, vocabulary, prepared.prompts[index // request.n])
            for index in range(request.sequences)
        ]
    return [ChatRenderer(index, request, vocabulary) for index in range(request.n)]


def inexact_field(caller: Caller) -> Json:
    return {"logparity": {"inexact": sorted(caller.inexact)}} if caller.inexact else {}


def _add(total: Json, usage: Json) -> None:
    for name, value in usage.items():
        if isinstance(value, dict) and isinstance(total.setdefault(name, {}), dict):
            _add(total[name], value)
        elif type(value) is int and type(total.get(name, 0)) is int:
            total[name] = total.get(name, 0) + value
