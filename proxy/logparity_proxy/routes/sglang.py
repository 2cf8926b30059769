"""`/generate` and `/get_model_info`: enough of SGLang's native API for its client's `gen` and `select`."""

from collections.abc import Sequence
from contextlib import aclosing
from typing import Annotated, Any

import orjson
from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from logparity_contract.backend import Chunks
from logparity_contract.entries import Chunk, Entry, Json, merge
from logparity_contract.errors import InvalidRequest
from logparity_contract.offload import offload
from logparity_contract.requests import CompletionRequest, Shape
from logparity_proxy.generation import pipeline, prompts
from logparity_proxy.generation.fanout import collect
from logparity_proxy.planning import doubt, refusals
from logparity_proxy.planning.memory import cost_of_entries
from logparity_proxy.routes.choices.request import MAX_OPTIONS
from logparity_proxy.routes.closing import inexact_field
from logparity_proxy.routes.sglang_select import SentPrompts, select
from logparity_proxy.web import pieces
from logparity_proxy.web.bodies import parse_body
from logparity_proxy.web.context import RequestContext, context_of
from logparity_proxy.web.responses import Batches, EventStream, JsonResponse, plan_headers, written_response

_OPENAI_NAMES = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens", "sampling_seed": "seed"}
_DEFAULT_LENGTH = 128
_ENTRIES_AT_ONCE = 256


class _Generate(Shape):
    text: Any = None
    input_ids: Any = None
    sampling_params: Json = {}  # noqa: RUF012
    return_logprob: bool = False
    logprob_start_len: Annotated[int, Field(ge=-1)] | None = None
    top_logprobs_num: int = 0
    return_text_in_logprobs: bool = False
    stream: bool = False

    @property
    def first_listed(self) -> int | None:
        """The first prompt token that has an entry. A call that generates nothing can only want them all."""
        start = self.logprob_start_len
        start = 0 if start is None and self.sampling_params.get("max_new_tokens") == 0 else start
        return start if self.return_logprob and start != -1 else None

    @property
    def is_batch(self) -> bool:
        given = self.input_ids if self.text is None else self.text
        return isinstance(given, list) and not isinstance(given[0], int)

    @property
    def may_be_select(self) -> bool:
        has_texts = isinstance(self.text, list) and isinstance(self.text[0], str) and len(self.text) <= MAX_OPTIONS
        return has_texts and self.first_listed is not None and not (self.top_logprobs_num or self.stream)

    def as_completion(self) -> CompletionRequest:
        for name in self.model_extra or ():
            raise refusals.not_honoured(name)
        if (self.text is None) == (self.input_ids is None):
            raise InvalidRequest("text", "give either `text` or `input_ids`")
        given = {_OPENAI_NAMES.get(name, name): value for name, value in self.sampling_params.items()}
        fields = {"max_tokens": _DEFAULT_LENGTH} | {
            name: value for name, value in given.items() if value not in (None, [])
        }
        fields.pop("spaces_between_special_tokens", None)  # a token's text is always its own bytes
        if "json_schema" in fields:
            schema = parse_body(str(fields.pop("json_schema")).encode())
            fields["response_format"] = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
        count = self.top_logprobs_num if self.return_logprob else None
        fields |= {"prompt": self.input_ids if self.text is None else self.text, "stream": self.stream}
        return CompletionRequest.from_json(fields | {"logprobs": count, "echo": self.first_listed is not None})


async def model_info(request: Request) -> Response:
    """The client picks its chat template by this name, so it is not the served alias."""
    context = context_of(request)
    model = await context.models.model(None, context.caller)
    origin = model.origin or context.caller.model
    return JsonResponse({"model_path": origin, "tokenizer_path": origin, "is_generation": True})


async def generate(request: Request) -> Response:
    context = context_of(request)
    native, caller = await context.parse(_Generate.from_json), context.caller
    asked = await offload(4 * len(context.body), native.as_completion)
    if native.stream and asked.sequences > 1:
        raise InvalidRequest("stream", "takes one prompt and one choice on this route")
    if asked.max_tokens == 0 and (selected := await _select(native, request.app.state.sent_prompts, context)):
        return JsonResponse([result | inexact_field(caller) for result in selected])

    profile = (await context.models.model(None, caller)).profile
    # This API always gives ids. So do we, wherever asking for them could not get a request refused.
    are_at_hand = native.return_logprob or (profile.routes.streams_entries and not profile.sampler.garbles_drafts)
    asked.return_token_ids = context.policy.returns_ids or bool(profile.tokens.gives_ids and are_at_hand)
    prepared = await pipeline.prepare(asked, context, may_relay=False)
    choices = pipeline.choices(prepared)
    headers = plan_headers(prepared.plan.mode, prepared.plan.repairs)
    if native.stream:
        return await EventStream.open(_cumulative(choices[0], native, prepared), headers)
    chunks = await collect(choices)

    def results(run: Sequence[Chunk]) -> list[Json]:
        return [_result(chunk, native, prepared) for chunk in run]

    document = pieces.array_of(chunks, results, 1) if asked.n > 1 or native.is_batch else results(chunks)[0]
    return written_response(pieces.write(document), headers)


async def _select(native: _Generate, sent: SentPrompts, context: RequestContext) -> list[Json] | None:
    """None unless this call, which generates nothing, is the second of a `select`."""
    watch = await context.models.watch(None, context.caller)
    if isinstance(native.text, str):
        sent.remember(native.text, context.caller)
    if not native.may_be_select or native.logprob_start_len is None:
        return None
    model = await doubt.model_for_scoring(watch, context.caller)
    await prompts.check_text(max(native.text, key=len), model, context.caller, "text")
    return await select(native.text, native.logprob_start_len, sent, model, context)


async def _cumulative(chunks: Chunks, native: _Generate, prepared: pipeline.Prepared) -> Batches:
    """In this API each event holds all the text so far. Values come once, at the end, or the cost were quadratic."""
    parts, text = [], ""
    async with aclosing(chunks):
        async for chunk in chunks:
            parts.append(chunk)
            await prepared.caller.memory.use(cost_of_entries(len(chunk.entries), native.top_logprobs_num))
            text += _text(chunk)
            if chunk.finish:
                last = pieces.write(_result(merge(parts), native, prepared) | {"text": text})
                yield [last] if isinstance(last, bytes) else last
            elif _text(chunk):
                yield [orjson.dumps({"text": text, "meta_info": {"finish_reason": None}})]


def _text(chunk: Chunk) -> str:
    return chunk.text if chunk.message is None else chunk.message.get("content") or ""


def _result(chunk: Chunk, native: _Generate, prepared: pipeline.Prepared) -> Json:
    vocabulary, caller = prepared.model.vocabulary, prepared.caller
    meta: Json = {name: chunk.usage[name] for name in ("prompt_tokens", "completion_tokens")}
    meta["finish_reason"] = {"type": chunk.finish}
    if caller.weights is not None or prepared.names_weights:
        meta["weight_version"] = caller.weights

    def row(token: int, value: float | None) -> list[Any]:
        return [value, token, vocabulary.spell(token) if native.return_text_in_logprobs else None]

    def own_rows(entries: Sequence[Entry]) -> list[Any]:
        return [row(entry.id, entry.logprob) for entry in entries]

    def top_rows(entries: Sequence[Entry]) -> list[Any]:
        return [[row(*pair) for pair in entry.top] or None for entry in entries]

    def describe(side: str, entries: Sequence[Entry]) -> None:
        meta[f"{side}_token_logprobs"] = pieces.array_of(entries, own_rows, 16 * _ENTRIES_AT_ONCE)
        if native.top_logprobs_num:
            meta[f"{side}_top_logprobs"] = pieces.array_of(entries, top_rows, _ENTRIES_AT_ONCE)

    if native.return_logprob:
        listed = (chunk.prompt_entries or [])[native.first_listed :]
        describe("input", [Entry(listed[0].id), *listed[1:]] if listed else [])
        describe("output", chunk.entries)
    ids = {"output_ids": [entry.id for entry in chunk.entries]} if prepared.request.return_token_ids else {}
    return {"text": _text(chunk), **ids, "meta_info": meta} | inexact_field(caller)
