"""Generating and scoring on SGLang."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

import orjson

from logparity_adapters.client.reading import cut_short, expected_shape, parse_reply, token_ids
from logparity_adapters.client.upstream import Upstream
from logparity_adapters.common.driver import ServerDriver, TokenizingDriver
from logparity_adapters.common.openai_replies import finish_reason, message_chunks, whole_chunk, withheld
from logparity_adapters.sglang import replies
from logparity_adapters.sglang.gate import Gate
from logparity_adapters.sglang.parameters import generate_body, template_fields
from logparity_contract import paths
from logparity_contract.backend import Caller, Chunks, Detail, Job
from logparity_contract.clauses import Clause
from logparity_contract.entries import Chunk, Entry, Json, measured
from logparity_contract.errors import Unsupported
from logparity_contract.profile import MAX_ALTERNATIVES
from logparity_contract.prompt import Prompt

_LONG_LIST = 1000


@dataclass(frozen=True, kw_only=True)
class SglangDriver(TokenizingDriver, ServerDriver):
    upstream: Upstream
    gate: Gate
    served_name: str
    incremental: bool  # whether a stream's events hold only what is new
    lists_chosen_ids: bool
    has_preferred_params: bool  # they reach every request, and we override only the usual ones
    seeds: bool = True
    tokenizes_chat: bool = False
    chat_gives_ids: bool = False

    async def encode_chat(self, fields: Mapping[str, Any], caller: Caller) -> Prompt:
        if not self.tokenizes_chat:
            return await super().encode_chat(fields, caller)
        reply = await self.upstream.post(paths.TOKENIZE, template_fields(fields) | {"model": caller.model}, caller)
        with expected_shape():
            return Prompt.from_ids(token_ids(reply["tokens"]), self.vocabulary)

    async def generate(self, prompt: Prompt, job: Job, caller: Caller) -> Chunks:
        body = generate_body(job.fields, seeds=self.seeds) | self._adapter(caller)
        listed = max(job.alternatives or 0, job.prompt_alternatives or 0)
        body |= {"input_ids": prompt.ids, "return_logprob": True, "top_logprobs_num": listed}
        if job.prompt_alternatives is not None:
            body["logprob_start_len"] = 0
        reader = self._reader(job)

        @expected_shape()
        def chunk_of(reply: Json) -> Chunk:
            meta = reply["meta_info"]
            replies.note_weights(meta, caller)
            chunk = reader.read(meta)
            if job.prompt_alternatives is not None:
                scored = replies.input_entries(meta, prompt.ids[1:], job.prompt_alternatives)
                chunk.prompt_entries = [Entry(prompt.ids[0]), *scored]
            return chunk

        chunk = Chunk()
        async with self.gate.shared():
            if job.stream:
                events = self.upstream.events(paths.GENERATE, orjson.dumps(body | {"stream": True}), caller)
                async with aclosing(events) as batches:
                    async for batch in batches:
                        # Each event of a cumulative stream holds all before it, so only the newest is parsed.
                        for data in batch if self.incremental else batch[-1:]:
                            if not chunk.finish and not (chunk := chunk_of(parse_reply(data))).finish:
                                yield chunk
            else:
                chunk = chunk_of(await self.upstream.post(paths.GENERATE, body, caller))
        if not chunk.finish:
            raise cut_short()
        yield chunk

    async def chat(self, job: Job, caller: Caller) -> Chunks:
        """With entries it is always unstreamed: this route's streams drop them and give no ids."""
        if job.detail is Detail.TEXT:
            texts = message_chunks(self.upstream, paths.CHAT, dict(job.fields), caller, stream=job.stream)
            async with self.gate.shared(), aclosing(texts):
                async for text in texts:
                    yield text
            return
        body = {**job.fields, "model": caller.model, "logprobs": True, "top_logprobs": job.alternatives or 0}
        body |= self._adapter(caller)
        if self.chat_gives_ids:
            body |= {"return_meta_info": True, "return_prompt_token_ids": True}

        def read(reply: Json, choice: Json) -> Chunk:
            if self.chat_gives_ids:
                replies.note_weights(choice["meta_info"], caller)
                chunk = self._reader(job).read(choice["meta_info"])
                chunk.prompt_ids = choice["prompt_token_ids"]
            else:
                chunk = Chunk(replies.entries_by_spelling(choice["logprobs"]["content"], self.vocabulary))
                if len(chunk.entries) != reply["usage"]["completion_tokens"]:
                    raise withheld()
                chunk.end_token = chunk.entries[-1].id in self._end_tokens(job)
            chunk.message = choice["message"]
            chunk.finish = finish_reason(choice)
            return chunk

        async with self.gate.shared():
            chunk = await whole_chunk(self.upstream, paths.CHAT, body, caller, read)
        if chunk.prompt_ids is None:
            chunk.prompt_ids = (await self.encode_chat(job.fields, caller)).ids
            if len(chunk.prompt_ids) != chunk.usage.get("prompt_tokens"):
                raise Unsupported(
                    Clause.V1, "The server's prompt for these messages is unknown", "Use SGLang 0.5.16 or later"
                )
        yield chunk

    async def score(
        self, tokens: Sequence[int], positions: Sequence[int], alternatives: int, caller: Caller
    ) -> list[Entry]:
        tokens, first = tokens[: positions[-1] + 1], positions[0]
        # In every release, values begin one token after `logprob_start_len`.
        start = 0 if self.gate.enforced else first - 1
        body = {**caller.identity, **self._adapter(caller), "input_ids": tokens}
        body |= {"logprob_start_len": start, "top_logprobs_num": alternatives}
        meta = await read_input(self.upstream, self.gate, body, caller)
        with expected_shape():
            replies.note_weights(meta, caller)
            entries = replies.input_entries(meta, tokens[first:], alternatives)
            return [entries[position - first] for position in positions]

    async def score_next(
        self, prefix: Sequence[int], tokens: Sequence[int], alternatives: int, caller: Caller
    ) -> list[Entry]:
        """Greedy values are raw in every release. Old ones cannot list chosen ids, but list any number of the best."""
        if self.has_preferred_params:
            return await self.score_each_next(prefix, tokens, alternatives, caller, listed=MAX_ALTERNATIVES)
        sampling = {"temperature": 0, "max_new_tokens": 1}
        body = {**caller.identity, **self._adapter(caller), "input_ids": prefix, "sampling_params": sampling}
        asks: list[Json] = [{"top_logprobs_num": min(count, self.vocabulary.size)} for count in (_LONG_LIST, 2**31)]
        if self.lists_chosen_ids:
            asks = [{"top_logprobs_num": max(alternatives, 1), "token_ids_logprob": tokens}]
        for ask in asks:
            async with self.gate.shared():
                reply = await self.upstream.post(paths.GENERATE, body | ask | {"return_logprob": True}, caller)
            with expected_shape():
                meta = reply["meta_info"]
                replies.note_weights(meta, caller)
                top = [(row[1], row[0]) for row in meta["output_top_logprobs"][0]]
                values = dict(top) | {row[1]: row[0] for row in (meta.get("output_token_ids_logprobs") or [()])[0]}
            if values.keys() >= set(tokens):
                break
        return [measured(token, values.get(token), top[:alternatives], alternatives) for token in tokens]

    def _reader(self, job: Job) -> replies.OutputReader:
        return replies.OutputReader(job.alternatives, self._end_tokens(job))

    def _end_tokens(self, job: Job) -> Collection[int]:
        return () if job.fields.get("ignore_eos") else {*self.end_tokens, *job.fields.get("stop_token_ids", ())}

    def _adapter(self, caller: Caller) -> Json:
        """The LoRA adapter that the caller's model name stands for."""
        if caller.model == self.served_name:
            return {}
        return {"lora_path": caller.model.removeprefix(f"{self.served_name}:")}


async def read_input(upstream: Upstream, gate: Gate, body: Json, caller: Caller) -> Json:
    """The `meta_info` of a call that generates nothing."""
    options = {"return_logprob": True, "sampling_params": {"temperature": 0, "max_new_tokens": 0}}
    async with gate.alone():
        reply = await upstream.post(paths.GENERATE, body | options, caller)
    with expected_shape():
        return dict(reply["meta_info"])
