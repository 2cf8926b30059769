"""vLLM's `/inference/v1/generate`: ids in and ids out, as trainers ask for them."""

import os
import time
from collections.abc import Sequence
from contextlib import aclosing
from functools import partial

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from logparity_contract import paths
from logparity_contract.clauses import Clause
from logparity_contract.entries import Chunk, Entry, Json
from logparity_contract.errors import ApiError, InvalidRequest
from logparity_contract.offload import offload
from logparity_contract.profile import Blanks
from logparity_contract.requests import CompletionRequest, Shape, StreamOptions
from logparity_contract.sampling import NEUTRAL_SAMPLING
from logparity_proxy.generation import pipeline
from logparity_proxy.generation.fanout import collect, interleave
from logparity_proxy.planning import refusals
from logparity_proxy.routes import passthrough
from logparity_proxy.routes.closing import closing_fields
from logparity_proxy.routes.completions.rendering import ChatRenderer, at_once
from logparity_proxy.web import pieces
from logparity_proxy.web.context import context_of
from logparity_proxy.web.responses import TIMING_HEADER, Batches, EventStream, plan_headers, written_response

# These say how vLLM hands its results on inside itself.
_INTERNAL = frozenset({"output_kind", "detokenize", "skip_clone", "flat_logprobs", "spaces_between_special_tokens"})
_ASKING = ("logprobs", "prompt_logprobs", "logprob_token_ids", "prompt_logprob_token_ids")
_NOT_IN_COMPLETIONS = ("prompt_logprob_token_ids", "extra_args", "trace_decode_token_ids", "skip_reading_prefix_cache")
_SET_BY_THE_ROUTE = ("model", "prompt", "stream", "echo", "return_token_ids")
_ENTRIES_AT_ONCE = 128


class InferenceRequest(Shape):
    request_id: str | None = None
    model: str | None = None
    token_ids: list[int] = Field(min_length=1)
    sampling_params: Json
    output_mode: str = "tokens"
    return_token_ids: bool = False
    stream: bool = False
    stream_options: StreamOptions | None = None
    cache_salt: str | None = None
    priority: int = 0

    @property
    def needs_server(self) -> str | None:
        """The first field that only vLLM's own route can act on, such as an image's `features`."""
        found = [name for name, value in (self.model_extra or {}).items() if value]
        found += [name for name in _NOT_IN_COMPLETIONS if self.sampling_params.get(name)]
        found += [] if self.output_mode == "tokens" else ["output_mode"]
        return found[0] if found else None

    def as_completion(self, context_length: int) -> CompletionRequest:
        given = {name: value for name, value in self.sampling_params.items() if value not in (None, [], {})}
        if misplaced := next((name for name in _SET_BY_THE_ROUTE if name in given), None):
            raise InvalidRequest(f"sampling_params.{misplaced}", "is not a sampling parameter")
        fields = {**NEUTRAL_SAMPLING, "max_tokens": max(1, context_length - len(self.token_ids))}
        fields |= {name: value for name, value in given.items() if name not in _INTERNAL}
        fields |= {"logprobs": 0} if "logprob_token_ids" in given and "logprobs" not in given else {}
        own = self.model_dump(include={"model", "stream", "stream_options", "cache_salt"})
        own |= {"prompt": self.token_ids, "return_token_ids": True, "priority": self.priority or None}
        return CompletionRequest.from_json(fields | own)


async def generate(request: Request) -> Response:
    context = context_of(request)
    native = await context.parse(InferenceRequest.from_json)
    if (field := native.needs_server) is not None:
        if all(native.sampling_params.get(name) is None for name in _ASKING):
            return await passthrough.with_known_fields(request, frozenset())
        if native.stream:
            raise refusals.not_honoured(field)
        return await passthrough.as_inexact(context, paths.INFERENCE, field)
    model = await context.models.model(native.model, context.caller)
    try:
        asked = await offload(4 * len(context.body), native.as_completion, model.profile.context_length)
        prepared = await pipeline.prepare(asked, context)
    except ApiError as error:
        error.param = "token_ids" if error.param == "prompt" else error.param
        raise

    writer, headers = _Writer(native, prepared), plan_headers(prepared.plan.mode, prepared.plan.repairs)
    if native.stream:
        return await EventStream.open(writer.events(), headers | {TIMING_HEADER: prepared.plan.timing})
    return written_response(pieces.write(await writer.whole()), headers)


class _Writer:
    def __init__(self, native: InferenceRequest, prepared: pipeline.Prepared) -> None:
        self._native = native
        self._prepared = prepared
        self._head = {"request_id": native.request_id or os.urandom(16).hex(), "output_mode": "tokens"}
        self._written = [0] * prepared.request.n

    async def whole(self) -> Json:
        request, caller = self._prepared.request, self._prepared.caller
        chunks = await collect(pipeline.choices(self._prepared))
        choices = [self._choice(index, chunk) for index, chunk in enumerate(chunks)]
        prompt = ChatRenderer(0, request, self._prepared.model.vocabulary, Blanks()).reply_fields(chunks[0])
        reply = {"model": request.model or caller.model, "created": int(time.time()), "choices": choices}
        reply |= {"usage": self._usage(), "prompt_logprobs": prompt.get("prompt_logprobs")}
        return self._head | reply | self._prompt_ids() | closing_fields(caller, self._prepared.names_weights)

    async def events(self) -> Batches:
        unfinished, first = len(self._written), self._prompt_ids()
        async with aclosing(interleave(pipeline.choices(self._prepared))) as arrivals:
            async for index, chunk in arrivals:
                unfinished -= chunk.finish is not None
                if not (chunk.entries or chunk.finish):
                    continue
                batch, first = [self._head | {"choices": [self._choice(index, chunk)]} | first], {}
                if not unfinished:
                    if self._prepared.request.include_usage:
                        batch.append(self._head | {"choices": [], "usage": self._usage()})
                    batch[-1] |= closing_fields(self._prepared.caller, self._prepared.names_weights)
                for written in map(pieces.write, batch):
                    yield [written] if isinstance(written, bytes) else written

    def _choice(self, index: int, chunk: Chunk) -> Json:
        request, caller = self._prepared.request, self._prepared.caller
        self._written[index] += len(chunk.entries)
        logprobs, spans = None, None
        if request.alternatives is not None:
            render = partial(_entries, is_ranked=not request.logprob_token_ids)  # a place among chosen ids is no rank
            logprobs = {"content": pieces.array_of(chunk.entries, render, at_once(_ENTRIES_AT_ONCE, request.listed))}
        if chunk.finish and caller.weights is not None and Clause.F6 not in caller.inexact:
            spans = [{"version": caller.weights, "start": 0, "end": self._written[index]}]
        choice = {"index": index, "token_ids": [entry.id for entry in chunk.entries], "logprobs": logprobs}
        ending = {"finish_reason": chunk.finish, "stop_reason": None, "weight_versions": spans}
        return ending | {name: value for name, value in chunk.choice_fields.items() if value is not None} | choice

    def _prompt_ids(self) -> Json:
        return {"prompt_token_ids": self._native.token_ids} if self._native.return_token_ids else {}

    def _usage(self) -> Json:
        read, written = len(self._native.token_ids), sum(self._written)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def _entries(entries: Sequence[Entry], *, is_ranked: bool) -> list[Json]:
    return [
        _token(entry.id, entry.logprob, entry.known_rank if is_ranked else None)
        | {"top_logprobs": [_token(*pair, rank if is_ranked else None) for rank, pair in enumerate(entry.top, 1)]}
        for entry in entries
    ]


def _token(token: int, logprob: float | None, rank: int | None) -> Json:
    """Releases before 0.32 have `token` in place of `token_id`."""
    return {"token_id": token, "token": f"token_id:{token}", "logprob": logprob, "rank": rank}
