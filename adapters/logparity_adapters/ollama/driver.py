"""Generating and scoring on Ollama's native routes, the only ones that can turn off its hidden settings."""

import random
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import Any

from logparity_adapters.client.reading import cut_short, expected_shape
from logparity_adapters.client.upstream import Upstream
from logparity_adapters.common.driver import ServerDriver, TokenizingDriver
from logparity_adapters.common.stepping import Row, entry_in, greedy_rows
from logparity_adapters.ollama import parameters, replies
from logparity_adapters.tokenizing.template import END_MARK, up_to_end_mark
from logparity_adapters.tokenizing.tokenizer import unspellable
from logparity_contract.backend import Caller, Chunks, Detail, Job
from logparity_contract.clauses import Clause
from logparity_contract.entries import Chunk, Entry, Json
from logparity_contract.errors import Unsupported
from logparity_contract.influences import NEUTRAL_SAMPLING
from logparity_contract.profile import MAX_ALTERNATIVES
from logparity_contract.prompt import Prompt

# The server drops an unfinished character, and this many more tokens finish any.
_TO_FINISH_A_CHARACTER = 3
_RUN = 4
_DRAWS = 6
_GREEDY = {**NEUTRAL_SAMPLING, "temperature": 0}
# The server lists nothing where it picks an end token, so another is drawn; any will do, as the list is the same.
_ANY_LIKELY_TOKEN = {**NEUTRAL_SAMPLING, "temperature": 100, "top_k": MAX_ALTERNATIVES}


@dataclass(frozen=True, kw_only=True)
class OllamaDriver(TokenizingDriver, ServerDriver):
    calls_at_once = 1

    upstream: Upstream
    context_length: int
    knows_prompts: bool

    async def encode_chat(self, fields: Mapping[str, Any], caller: Caller) -> Prompt:
        body: Json = {"model": caller.model, "stream": False, "_debug_render_only": True}
        body |= parameters.conversation(fields)
        if continues := fields.get("continue_final_message"):
            body["messages"][-1]["content"] += END_MARK
        reply = await self.upstream.post("/api/chat", body, caller)
        with expected_shape():
            text = reply["_debug_info"]["rendered_template"]
        return await self.encode(up_to_end_mark(text) if continues else text, caller)

    async def generate(self, prompt: Prompt, job: Job, caller: Caller) -> Chunks:
        text = await self.tokenizer.text_of(prompt.ids, caller, prompt.text)
        if text is None:
            raise unspellable()
        limit = job.fields.get("max_tokens", self.context_length - len(prompt.ids))
        fields = {"seed": random.getrandbits(31), **job.fields, "max_tokens": limit}
        if job.detail is Detail.TEXT:
            chunks = self._messages("/api/generate", parameters.request_body(fields) | _raw(text), job, caller)
        else:
            chunks = self._tokens(prompt, text, fields | {"stop": []}, job, caller)
        async with aclosing(chunks):
            async for chunk in chunks:
                yield chunk

    async def _tokens(self, prompt: Prompt, text: str, fields: Json, job: Job, caller: Caller) -> Chunks:
        """Always a stream, which its reader closes at a stop string: the server would drop that string's entries."""
        ids: list[int] = []
        end: Json = {}
        async with aclosing(
            self._documents("/api/generate", self._asking(text, fields, job.alternatives), caller)
        ) as stream:
            async for end in stream:
                entries = self._entries(end, end.get("response"), job.alternatives)
                ids += [entry.id for entry in entries]
                if entries and entries[-1].id in self.end_tokens:  # a Modelfile's stop token
                    yield Chunk(entries, finish="stop", end_token=True)
                    return
                yield Chunk(entries)
        with expected_shape():
            last = Chunk(finish=end["done_reason"], end_token=end["done_reason"] == "stop", usage=_usage(end))
            lost = end["eval_count"] - len(ids) - last.end_token
        if self.knows_prompts and last.usage["prompt_tokens"] != len(prompt.ids):
            caller.miss(_other_split())
        if lost and not last.end_token:
            last.entries = await self._unfinished_character(text, fields, ids, job, caller)
        if lost != len(last.entries):
            caller.miss(_hidden_fragment())
        if last.end_token:
            last.entries = await self._end_entry([*prompt.ids, *ids], fields, job, caller)
        yield last

    async def _unfinished_character(
        self, text: str, fields: Json, sent: list[int], job: Job, caller: Caller
    ) -> list[Entry]:
        """Run again with the same seed and a little further, so that the server lists the last tokens."""
        further = fields | {"max_tokens": fields["max_tokens"] + _TO_FINISH_A_CHARACTER}
        reply = await self._whole(self._asking(text, further, job.alternatives), caller)
        entries = self._entries(reply, reply.get("response"), job.alternatives)
        return entries[len(sent) : fields["max_tokens"]] if [entry.id for entry in entries[: len(sent)]] == sent else []

    async def _end_entry(self, context: list[int], fields: Json, job: Job, caller: Caller) -> list[Entry]:
        if job.detail is not Detail.EVERY_TOKEN:
            return [Entry(0)]
        text = await self.tokenizer.text_of(context, caller)
        if text is not None and fields.get("temperature") == 0 and "response_format" not in fields:
            row = await self._draw_row(text, len(context), caller)
            lowered = () if fields.get("repetition_penalty") == 1 else context
            if (token := replies.greedy_end_token(row, lowered, self.vocabulary)) is not None:
                return [entry_in(row, token, job.alternatives or 0)]
        problem = "The backend does not say which token ended the reply"
        caller.miss(Unsupported(Clause.L2, problem, "Use chat, or temperature 0", param="logprobs"))
        return []

    async def chat(self, job: Job, caller: Caller) -> Chunks:
        body = parameters.request_body(job.fields) | parameters.conversation(job.fields)
        if job.fields.get("continue_final_message"):
            raise Unsupported(Clause.F1, "The backend cannot continue a message here", "Use /v1/completions")
        if job.detail is not Detail.TEXT:
            body |= {"logprobs": True, "top_logprobs": job.alternatives or 0}
        async with aclosing(self._messages("/api/chat", body, job, caller)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def _messages(self, path: str, body: Json, job: Job, caller: Caller) -> Chunks:
        calls, chunk = 0, Chunk()
        async with aclosing(self._documents(path, body | {"stream": job.stream}, caller)) as stream:
            async for document in stream:
                with expected_shape():
                    native = document.get("message") or {"content": document.get("response", "")}
                    chunk = Chunk(message=parameters.openai_message(native, calls if job.stream else None))
                    calls += len(native.get("tool_calls") or ())
                    if document["done"]:
                        chunk.finish, chunk.usage = "tool_calls" if calls else document["done_reason"], _usage(document)
                        if body.get("logprobs"):
                            chunk.entries = self._chat_entries(document, job, caller)
                if not chunk.finish:
                    yield chunk
        yield chunk

    def _chat_entries(self, reply: Json, job: Job, caller: Caller) -> list[Entry]:
        entries = self._entries(reply, None, job.alternatives)
        if len(entries) + (reply["done_reason"] == "stop") != reply["eval_count"]:
            caller.miss(Unsupported(Clause.C3, "The server's chat route left out tokens", "Send plain text"))
        return entries

    def _entries(self, document: Json, text: str | None, alternatives: int | None) -> list[Entry]:
        with expected_shape():
            listed = document.get("logprobs") or []
            tokens = replies.picked_tokens(listed, text, self.vocabulary)
            if tokens is None:
                raise _hidden_fragment()
            return [
                entry_in(replies.row_of(entry, token, self.vocabulary), token, alternatives or 0, entry["logprob"])
                for token, entry in zip(tokens, listed, strict=True)
            ]

    async def score(
        self, tokens: Sequence[int], positions: Sequence[int], alternatives: int, caller: Caller
    ) -> list[Entry]:
        rows = await greedy_rows(tokens, positions, partial(self._run, caller=caller))
        return [entry_in(rows.get(position, ()), tokens[position], alternatives) for position in positions]

    async def score_next(
        self, prefix: Sequence[int], tokens: Sequence[int], alternatives: int, caller: Caller
    ) -> list[Entry]:
        (row,) = await self._run(prefix, tokens[:1], caller) or [()]
        return [entry_in(row, token, alternatives) for token in tokens]

    async def _run(self, prefix: Sequence[int], expected: Sequence[int], caller: Caller) -> list[Row] | None:
        if (text := await self.tokenizer.text_of(prefix, caller)) is None:
            return None
        fields = _GREEDY | {"max_tokens": min(len(expected), _RUN)}
        rows = []
        for (picked, row), token in zip(await self._rows(text, len(prefix), fields, caller), expected, strict=False):
            rows.append(row)
            if picked != token:
                break
        return rows or [await self._draw_row(text, len(prefix), caller)]

    async def _draw_row(self, text: str, length: int, caller: Caller) -> Row:
        for seed in range(_DRAWS):
            fields = _ANY_LIKELY_TOKEN | {"seed": seed, "max_tokens": 1}
            if rows := await self._rows(text, length, fields, caller):
                return rows[0][1]
        return ()

    async def _rows(self, text: str, length: int, fields: Json, caller: Caller) -> list[tuple[int, Row]]:
        reply = await self._whole(self._asking(text, fields, MAX_ALTERNATIVES), caller)
        with expected_shape():
            if reply["prompt_eval_count"] != length:
                raise _other_split()
            listed = reply.get("logprobs") or []
            tokens = replies.picked_tokens(listed, reply["response"], self.vocabulary) or []
            pairs = zip(tokens, listed, strict=False)
            return [(token, replies.row_of(entry, token, self.vocabulary)) for token, entry in pairs]

    def _asking(self, text: str, fields: Json, alternatives: int | None) -> Json:
        return parameters.request_body(fields) | _raw(text) | {"logprobs": True, "top_logprobs": alternatives or 0}

    async def _whole(self, body: Json, caller: Caller) -> Json:
        reply = await self.upstream.post("/api/generate", body | {"model": caller.model, "stream": False}, caller)
        with expected_shape():
            return dict(reply)

    async def _documents(self, path: str, body: Json, caller: Caller) -> AsyncGenerator[Json, None]:
        """The server ends a reply that repeats itself without a last document."""
        body, document = body | {"model": caller.model}, {}
        if body.get("stream") is False:
            yield (document := await self.upstream.post(path, body, caller))
        else:
            async with aclosing(self.upstream.documents(path, body, caller, by_line=True)) as stream:
                async for document in stream:
                    yield document
        with expected_shape():
            if not document.get("done") or document["done_reason"] not in ("stop", "length"):
                raise cut_short()


def _raw(text: str) -> Json:
    return {"prompt": text, "raw": True}


def _usage(end: Json) -> Json:
    return {"prompt_tokens": end["prompt_eval_count"], "completion_tokens": end["eval_count"]}


def _hidden_fragment() -> Unsupported:
    return Unsupported(Clause.T1, "The backend hid a piece of a character", "Ask for no logprobs", param="logprobs")


def _other_split() -> Unsupported:
    return Unsupported(Clause.T4, "The backend split this text into other tokens than expected", "Pass --tokenizer")
