"""`/generate` and `/get_model_info`: enough of a server's native API for its client's `gen` and `select`."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Annotated, Any

import orjson
from pydantic import Field

from logparity_contract.backend import Caller, Chunks
from logparity_contract.choices import MAX_OPTIONS
from logparity_contract.entries import Chunk, Entry, Json
from logparity_contract.errors import InvalidRequest
from logparity_contract.rendering import merge
from logparity_contract.requests import CompletionRequest, Shape, parse_body
from logparity_contract.vocabulary import Vocabulary
from logparity_proxy import inputs, refusals
from logparity_proxy.answers import Answer, EventStream
from logparity_proxy.calls import Call
from logparity_proxy.catalog import Catalog
from logparity_proxy.completions import Completions
from logparity_proxy.fanout import collect
from logparity_proxy.policy import Policy
from logparity_proxy.replies import inexact_field
from logparity_proxy.selecting import Selecting

_OPENAI_NAMES = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens", "sampling_seed": "seed"}
_DEFAULT_LENGTH = 128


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


class NativeApi:
    def __init__(self, catalog: Catalog, policy: Policy, completions: Completions) -> None:
        self._catalog = catalog
        self._policy = policy
        self._completions = completions
        self._selecting = Selecting(policy)

    async def model_info(self, call: Call) -> Answer:
        """The client picks its chat template by this name, so it is not the served alias."""
        caller = call.caller
        origin = (await self._catalog.model(None, caller)).origin or caller.model
        return Answer.of({"model_path": origin, "tokenizer_path": origin, "is_generation": True})

    async def generate(self, call: Call) -> Answer:
        native = _Generate.from_json(parse_body(call.content))
        request = native.as_completion()
        if native.stream and request.sequences > 1:
            raise InvalidRequest("stream", "takes one prompt and one choice on this route")
        if request.max_tokens == 0 and (selected := await self._select(native, request, call)) is not None:
            return Answer.of(selected)
        work = await self._completions.prepare(request, call, may_relay=False)
        choices, vocabulary = work.choices(), work.model.vocabulary
        if native.stream:
            return await EventStream.open(_cumulative(choices[0], native, vocabulary, work.caller), work.headers)
        results = [_result(chunk, native, vocabulary) | inexact_field(work.caller) for chunk in await collect(choices)]
        given = native.input_ids if native.text is None else native.text
        is_batch = request.n > 1 or (isinstance(given, list) and not isinstance(given[0], int))
        return Answer.of(results if is_batch else results[0], work.headers)

    async def _select(self, native: _Generate, request: CompletionRequest, call: Call) -> list[Json] | None:
        caller = call.caller
        model = await self._catalog.model(None, caller)
        if isinstance(native.text, str):
            self._selecting.remember(native.text, caller)
        texts, start = native.text, native.logprob_start_len
        is_select = isinstance(texts, list) and isinstance(texts[0], str) and len(texts) <= MAX_OPTIONS and request.echo
        if not is_select or start is None or native.top_logprobs_num or native.stream:
            return None
        inputs.check_text_length(max(map(len, texts)), model, "text")
        results = await self._selecting.select(texts, start, model, caller)
        return results and [result | inexact_field(caller) for result in results]


async def _cumulative(
    chunks: Chunks, native: _Generate, vocabulary: Vocabulary, caller: Caller
) -> AsyncGenerator[list[bytes], None]:
    """In this API each event holds all the text so far. Values come once, at the end, or the cost were quadratic."""
    parts, text = [], ""
    async with aclosing(chunks):
        async for chunk in chunks:
            parts.append(chunk)
            text += _text(chunk)
            if chunk.finish:
                yield [orjson.dumps(_result(merge(parts), native, vocabulary) | {"text": text} | inexact_field(caller))]
            elif _text(chunk):
                yield [orjson.dumps({"text": text, "meta_info": {"finish_reason": None}})]


def _text(chunk: Chunk) -> str:
    return chunk.text if chunk.message is None else chunk.message.get("content") or ""


def _result(chunk: Chunk, native: _Generate, vocabulary: Vocabulary) -> Json:
    meta: Json = {name: chunk.usage[name] for name in ("prompt_tokens", "completion_tokens")}
    meta["finish_reason"] = {"type": chunk.finish}

    def row(token: int, value: float | None) -> list[Any]:
        return [value, token, vocabulary.spell(token) if native.return_text_in_logprobs else None]

    def describe(side: str, entries: Sequence[Entry]) -> None:
        meta[f"{side}_token_logprobs"] = [row(entry.id, entry.logprob) for entry in entries]
        if native.top_logprobs_num:
            meta[f"{side}_top_logprobs"] = [[row(*pair) for pair in entry.top] or None for entry in entries]

    if native.return_logprob:
        listed = (chunk.prompt_entries or [])[native.first_listed :]
        describe("input", [Entry(listed[0].id), *listed[1:]] if listed else [])
        describe("output", chunk.entries)
    return {"text": _text(chunk), "meta_info": meta}
