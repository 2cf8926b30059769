"""Generating and scoring on Ollama's native routes, the only ones that can turn off its hidden settings."""

import random
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import Any

from logparity_adapters.client.reading import expected_shape
from logparity_adapters.client.upstream import Upstream
from logparity_adapters.common.driver import ServerDriver, TokenizingDriver
from logparity_adapters.common.stepping import Row, entry_in, greedy_rows
from logparity_adapters.ollama import parameters, replies, streams
from logparity_adapters.ollama.prompts import Renderer
from logparity_adapters.tokenizing.endings import miss_ending
from logparity_adapters.tokenizing.tokenizer import unspellable
from logparity_contract.backend import Caller, Chunks, Detail, Job
from logparity_contract.clauses import Clause
from logparity_contract.entries import Chunk, Entry, Json
from logparity_contract.errors import Unsupported
from logparity_contract.influences import NEUTRAL_SAMPLING, PENALTY_FIELDS
from logparity_contract.profile import USUAL_ALTERNATIVES
from logparity_contract.prompt import Prompt
from logparity_contract.requests import has_usual_ending
from logparity_contract.vocabulary import Vocabulary

# The server drops an unfinished character, and this many more tokens finish any.
_TO_FINISH_A_CHARACTER = 3
_RUN = 4
_DRAWS = 6
_GREEDY = {**NEUTRAL_SAMPLING, "temperature": 0}
# The server lists nothing where it picks an end token, so another is drawn; any will do, as the list is the same.
_ANY_LIKELY_TOKEN = {**NEUTRAL_SAMPLING, "temperature": 100, "top_k": USUAL_ALTERNATIVES}


@dataclass(frozen=True, kw_only=True)
class OllamaDriver(TokenizingDriver, ServerDriver):
    calls_at_once = 1

    upstream: Upstream
    context_length: int
    knows_prompts: bool
    spelling: Vocabulary  # the server's, in which the ids that pad the output layer have names
    thinks: bool

    async def encode_chat(self, fields: Mapping[str, Any], caller: Caller) -> Prompt:
        return await self.encode(await Renderer(self.upstream, fields, caller).prompt(thinks=self.thinks), caller)

    async def generate(self, prompt: Prompt, job: Job, caller: Caller) -> Chunks:
        parameters.check_reach(job.fields, caller)
        text = await self.tokenizer.text_of(prompt.ids, caller, prompt.text)
        if text is None:
            raise unspellable()
        limit = job.fields.get("max_tokens", self.context_length - len(prompt.ids))
        fields = {"seed": random.getrandbits(31), **job.fields, "max_tokens": limit}
        if job.detail is Detail.TEXT:
            chunks = self._messages("/api/generate", self._body(fields) | _raw(text), job, caller)
        else:
            chunks = self._tokens(prompt, text, fields, job, caller)
        async with aclosing(chunks):
            async for chunk in chunks:
                yield chunk

    async def _tokens(self, prompt: Prompt, text: str, fields: Json, job: Job, caller: Caller) -> Chunks:
        """Only the count at the end shows that the server has dropped a token, as it does bytes that are not UTF-8."""
        ids: list[int] = []
        end: Json = {}
        is_whole = True
        unsent: list[Entry] = []
        async with aclosing(self._documents(self._asking(text, fields, job.alternatives), caller)) as stream:
            async for end in stream:
                entries = self._entries(end, end.get("response"), job.alternatives)
                if is_whole := is_whole and entries is not None:
                    ids += [entry.id for entry in entries or ()]
                    unsent += entries or ()
                # With stop tokens, the reader could leave before that count.
                if "stop_token_ids" not in fields and not self._has_ended(ids):
                    yield Chunk(unsent)
                    unsent = []
        with expected_shape():
            last = Chunk(finish=end["done_reason"], end_token=end["done_reason"] == "stop", usage=_usage(end))
            count = end["eval_count"]
        if self.knows_prompts and last.usage["prompt_tokens"] != len(prompt.ids):
            caller.miss(_other_split())
        # A stop string of one token looks like an end token, and mostly neither needs an entry.
        is_unclear = last.end_token and fields.get("stop") and (self.thinks or job.detail is Detail.EVERY_TOKEN)
        if is_unclear or len(ids) + last.end_token != count:
            every = await self._again(text, fields, count, job, caller)
            if every is None or [entry.id for entry in every[: len(ids)]] != ids:
                caller.miss(_hidden_fragment())
            else:
                unsent, ids = unsent + every[len(ids) :], [entry.id for entry in every]
                last.end_token = len(every) < count
        last.entries = unsent
        if self._has_ended(ids):
            last.finish, last.end_token = "stop", True
        elif last.end_token:
            last.entries += await self._end_entry([*prompt.ids, *ids], fields, job, caller)
        yield last

    def _has_ended(self, ids: Sequence[int]) -> bool:
        """The server's own engine sees no stop string in the last token that it may generate, and lists that token."""
        return bool(ids) and ids[-1] in self.end_tokens

    async def _again(self, text: str, fields: Json, count: int, job: Job, caller: Caller) -> list[Entry] | None:
        """The server lists no token of a stop string or an unfinished character, so it runs again, and past them."""
        for further in range(_TO_FINISH_A_CHARACTER + 1):
            body = self._asking(text, {**fields, "max_tokens": count + further, "stop": []}, job.alternatives)
            reply = await self._whole(body, caller)
            entries = self._entries(reply, reply.get("response"), job.alternatives)
            with expected_shape():
                if entries is not None and len(entries) + (reply["done_reason"] == "stop") == reply["eval_count"]:
                    return entries[:count] if reply["eval_count"] >= count else None
        return None

    async def _end_entry(self, context: list[int], fields: Json, job: Job, caller: Caller) -> list[Entry]:
        if job.detail is not Detail.EVERY_TOKEN:
            return [Entry(min(self.end_tokens, default=0))]  # any will do that no penalty can have met
        text = await self.tokenizer.text_of(context, caller)
        if text is not None and _picks_the_best(fields):
            row = await self._draw_row(text, len(context), caller)
            lowered = context if any(_penalties(fields)) else ()
            if (token := replies.greedy_end_token(row, lowered, self.vocabulary)) is not None:
                return [entry_in(row, token, job.alternatives or 0)]
        problem = "The backend does not say which token ended the reply"
        caller.miss(Unsupported(Clause.L2, problem, "Use chat, or temperature 0", param="logprobs"))
        return []

    async def chat(self, job: Job, caller: Caller) -> Chunks:
        parameters.check_reach(job.fields, caller)
        if not has_usual_ending(job.fields):
            miss_ending(job, caller)
        body = self._body(job.fields) | parameters.conversation(job.fields)
        if job.detail is not Detail.TEXT:
            body |= {"logprobs": True, "top_logprobs": job.alternatives or 0}
        async with aclosing(self._messages("/api/chat", body, job, caller)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def _messages(self, path: str, body: Json, job: Job, caller: Caller) -> Chunks:
        calls, chunk, is_cut = 0, Chunk(), False
        # Where there are entries, the transcript ends the text at the caller's stop strings.
        stops = self._end_spellings if body.get("logprobs") else body["options"]["stop"]
        async with aclosing(streams.documents(self.upstream, path, body | {"stream": job.stream}, caller)) as stream:
            async for document in stream:
                with expected_shape():
                    native = document.get("message") or {"content": document.get("response", "")}
                    is_cut |= replies.cut_at_stop(native, stops)
                    chunk = Chunk(message=parameters.openai_message(native, calls if job.stream else None))
                    calls += len(native.get("tool_calls") or ())
                    if document["done"]:
                        chunk.finish = "tool_calls" if calls else "stop" if is_cut else document["done_reason"]
                        chunk.usage = _usage(document)
                        if body.get("logprobs"):
                            self._add_entries(chunk, document, job, caller)
                if not chunk.finish:
                    yield chunk
        yield chunk

    def _add_entries(self, last: Chunk, reply: Json, job: Job, caller: Caller) -> None:
        if (entries := self._entries(reply, None, job.alternatives)) is None:
            raise _hidden_fragment()
        last.entries, last.unlisted = entries, int(reply["done_reason"] == "stop")
        if self._has_ended([entry.id for entry in entries[-1:]]):
            last.unlisted += 1
            entries.pop()
        if len(entries) + last.unlisted != reply["eval_count"]:
            raise Unsupported(
                Clause.C3, "The server's chat route left out tokens", "Leave out tools, or turn reasoning off"
            )

    def _entries(self, document: Json, text: str | None, alternatives: int | None) -> list[Entry] | None:
        with expected_shape():
            listed = document.get("logprobs") or []
            tokens = replies.picked_tokens(listed, text, self.spelling)
            if tokens is None:
                return None
            return [
                entry_in(replies.row_of(entry, token, self.spelling), token, alternatives or 0, entry["logprob"])
                for token, entry in zip(tokens, listed, strict=True)
            ]

    async def score(
        self, tokens: Sequence[int], positions: Sequence[int], alternatives: int, caller: Caller
    ) -> list[Entry]:
        rows = await greedy_rows(tokens, positions, partial(self._run, caller=caller))
        return [self._scored(rows.get(position, ()), tokens[position], alternatives) for position in positions]

    def _scored(self, row: Row, token: int, alternatives: int) -> Entry:
        entry = entry_in(row, token, alternatives)
        if self.vocabulary.may_be_its_twin(token, entry.logprob):
            entry.logprob = None
        return entry

    async def score_next(
        self, prefix: Sequence[int], tokens: Sequence[int], alternatives: int, caller: Caller
    ) -> list[Entry]:
        (row,) = await self._run(prefix, tokens[:1], caller) or [()]
        return [self._scored(row, token, alternatives) for token in tokens]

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
        reply = await self._whole(self._asking(text, fields, USUAL_ALTERNATIVES), caller)
        with expected_shape():
            if reply["prompt_eval_count"] != length:
                raise _other_split()
            listed = reply.get("logprobs") or []
            tokens = replies.picked_tokens(listed, reply["response"], self.spelling) or []
            pairs = zip(tokens, listed, strict=False)
            return [(token, replies.row_of(entry, token, self.spelling)) for token, entry in pairs]

    def _asking(self, text: str, fields: Json, alternatives: int | None) -> Json:
        return self._body(fields) | _raw(text) | {"logprobs": True, "top_logprobs": alternatives or 0}

    @property
    def _end_spellings(self) -> list[str]:
        return sorted(self.vocabulary.spell(token) for token in self.end_tokens)

    def _body(self, fields: Mapping[str, Any]) -> Json:
        """The server's own engine may know only one of the end tokens, and would write the others out."""
        return parameters.request_body({**fields, "stop": [*fields.get("stop", ()), *self._end_spellings]})

    async def _whole(self, body: Json, caller: Caller) -> Json:
        (reply,) = [document async for document in self._documents(body | {"stream": False}, caller)]
        return reply

    def _documents(self, body: Json, caller: Caller) -> AsyncGenerator[Json, None]:
        return streams.documents(self.upstream, "/api/generate", body, caller)


def _raw(text: str) -> Json:
    """Even in raw mode, the server would take a thinking model's marks out of the text."""
    return {"prompt": text, "raw": True, "think": False}


def _penalties(fields: Json) -> list[float]:
    """Each is positive where it lowers the tokens of the context. One that is left out may be the Modelfile's."""
    return [fields.get("repetition_penalty", 2) - 1, *(fields.get(name, 1) for name in PENALTY_FIELDS)]


def _picks_the_best(fields: Json) -> bool:
    """Apart from tokens that a penalty has lowered."""
    is_bound = "response_format" in fields or "typical_p" in fields
    return fields.get("temperature") == 0 and min(_penalties(fields)) >= 0 and not is_bound


def _usage(end: Json) -> Json:
    return {"prompt_tokens": end["prompt_eval_count"], "completion_tokens": end["eval_count"]}


def _hidden_fragment() -> Unsupported:
    return Unsupported(Clause.T1, "The backend hid a piece of a character", "Ask for no logprobs", param="logprobs")


def _other_split() -> Unsupported:
    return Unsupported(Clause.T4, "The backend split this text into other tokens than expected", "Pass --tokenizer")
