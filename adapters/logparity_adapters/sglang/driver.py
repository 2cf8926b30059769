"""Generating and scoring on SGLang."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import orjson

from logparity_adapters.client.large import read_any_size
from logparity_adapters.client.reading import cut_short, expected_shape, parse_reply, token_ids
from logparity_adapters.client.upstream import Upstream
from logparity_adapters.common.driver import ServerDriver, TokenizingDriver
from logparity_adapters.common.openai_replies import finish_reason, message_chunks, openai_chunks, whole_chunk, withheld
from logparity_adapters.common.witness import TextWitness
from logparity_adapters.sglang import extras, replies
from logparity_adapters.sglang.chat_stream import ASK_FOR_IDS, StreamReader
from logparity_adapters.sglang.completion_stream import CompletionReader, CompletionRoute
from logparity_adapters.sglang.gate import Gate
from logparity_adapters.sglang.parameters import generate_body, template_fields
from logparity_adapters.tokenizing.endings import ENDING_FLAGS, miss_ending, render_ending, unknown_ending
from logparity_adapters.tokenizing.template import up_to_end_mark, with_end_mark
from logparity_contract import paths
from logparity_contract.backend import Chunks, Detail, Job
from logparity_contract.caller import Caller
from logparity_contract.clauses import Clause
from logparity_contract.entries import Alternatives, Chunk, Entry, Json, measured
from logparity_contract.errors import ApiError, Unsupported, UpstreamFault
from logparity_contract.offload import offload, size_of_entries
from logparity_contract.profile import USUAL_ALTERNATIVES
from logparity_contract.prompt import Prompt
from logparity_contract.requests import has_media, has_usual_ending

_TRIES_AMONG_OTHERS = 8
_LONG_LIST = 1000


@dataclass(frozen=True, kw_only=True)
class SglangDriver(TokenizingDriver, ServerDriver):
    upstream: Upstream
    gate: Gate
    served_name: str
    model_info: str  # the path that names the weights' version
    incremental: bool  # whether a stream's events hold only what is new
    lists_chosen_ids: bool
    steers_all: bool  # whether the launch moves the logits of every request, whatever that asks for
    min_p_is_fatal: bool = False
    seeds: bool = True
    tokenizes_chat: bool = False
    renders_as_given: bool = False  # whether `/tokenize` takes `add_generation_prompt`
    chat_gives_ids: bool = False
    chat_takes_ids: bool = False
    completions: CompletionRoute | None = None  # set where streams should take that route

    async def encode_chat(self, fields: Mapping[str, Any], caller: Caller) -> Prompt:
        if not self.tokenizes_chat:
            return await super().encode_chat(fields, caller)
        if has_usual_ending(fields):
            usual = {name: value for name, value in fields.items() if name not in ENDING_FLAGS}
            return Prompt.from_ids(await self._tokenize(usual, caller), self.vocabulary)
        if not self.renders_as_given:
            text = await render_ending(fields, self.tokenizer.template, partial(self._render, caller=caller))
        elif fields.get("continue_final_message"):
            # The server would put the text straight after its generation prompt, where the template may not.
            closed = {"messages": with_end_mark(fields["messages"]), **dict.fromkeys(ENDING_FLAGS, False)}
            text = up_to_end_mark(await self._render({**fields, **closed}, caller))
        else:
            ids = await self._tokenize({"add_generation_prompt": True, **fields}, caller)
            return Prompt.from_ids(ids, self.vocabulary)
        return await self.encode(text, caller, add_special_tokens=False)

    async def _tokenize(self, fields: Json, caller: Caller) -> list[int]:
        reply = await self.upstream.post(paths.TOKENIZE, template_fields(fields) | {"model": caller.model}, caller)
        with expected_shape():
            return token_ids(reply["tokens"])

    async def _render(self, fields: Json, caller: Caller) -> str:
        text = await self.tokenizer.rendering_of(await self._tokenize(fields, caller), caller)
        if text is None:
            raise unknown_ending()
        return text

    def _defuse(self, fields: Json) -> Json:
        """A caller's `min_p` has been refused by now, but the model may have one among its defaults."""
        return fields | {"min_p": 0.0} if self.min_p_is_fatal else fields

    def generate(self, prompt: Prompt, job: Job, caller: Caller) -> Chunks:
        witness = self.witness_after(prompt.ids)
        body = generate_body(self._defuse(dict(job.fields)), seeds=self.seeds) | self._adapter(caller)
        if job.stream and self.completions and (same := self.completions.body(body, len(prompt.ids), job)):
            reader = CompletionReader(self.vocabulary, job, list(prompt.ids), witness)
            chunks = self._completion_stream(same | {"prompt": prompt.ids}, job, reader, caller)
        else:
            chunks = self._generate(body, prompt, job, witness, caller)
        return witness.before_any_leaves(chunks, job)

    async def _completion_stream(self, body: Json, job: Job, reader: CompletionReader, caller: Caller) -> Chunks:
        await self.note_weights(caller)
        chunks = openai_chunks(self.upstream, paths.COMPLETIONS, body, caller, reader.read, stream=True, joins=True)
        async with _grammar_may_end(job), aclosing(chunks):
            async for chunk in chunks:
                if chunk.finish and reader.last_token is not None:
                    await self.note_weights(caller)
                    is_matched = isinstance(chunk.choice_fields.get("matched_stop"), int)
                    chunk.end_token = is_matched or self._is_end(job, reader.last_token, chunk.finish)
                    chunk.finish = "stop" if chunk.end_token else chunk.finish
                yield chunk

    async def note_weights(self, caller: Caller) -> None:
        """The streams of the OpenAI routes do not name theirs."""
        about = await self.upstream.get(self.model_info, caller)
        with expected_shape():
            replies.note_weights(about, caller)

    async def _generate(self, body: Json, prompt: Prompt, job: Job, witness: TextWitness, caller: Caller) -> Chunks:
        listed = max(job.alternatives or 0, job.prompt_alternatives or 0)
        body |= {"input_ids": prompt.ids, "return_logprob": True, "top_logprobs_num": listed}
        if job.prompt_alternatives is not None:
            body["logprob_start_len"] = 0
        reader, heard = self._reader(job), 0

        @expected_shape()
        def chunk_of(reply: Json) -> Chunk:
            nonlocal heard
            meta = reply["meta_info"]
            replies.note_weights(meta, caller)
            replies.check_prompt(meta, prompt.ids)
            chunk = reader.read(meta)
            if chunk.finish != "abort":
                text = reply.get("text")
                witness.check([entry.id for entry in chunk.entries], text and text[heard:])
                heard = 0 if self.incremental else max(heard, len(text or ""))
            extras.add_native_fields(chunk, reply, job)
            if job.prompt_alternatives is not None and chunk.finish != "abort":
                scored = replies.input_entries(meta, prompt.ids[1:], job.prompt_alternatives, self.vocabulary.size)
                chunk.prompt_entries = [Entry(prompt.ids[0]), *scored]
            return chunk

        chunk = Chunk()
        async with self.gate.shared(), _grammar_may_end(job):
            if job.stream:
                events = self.upstream.events(paths.GENERATE, orjson.dumps(body | {"stream": True}), caller)
                async with aclosing(events) as batches:
                    async for batch in batches:
                        for data in batch if self.incremental else reader.worth_parsing(batch):
                            if not chunk.finish and not (chunk := chunk_of(parse_reply(data))).finish:
                                yield chunk
            else:
                whole = await self.upstream.read(paths.GENERATE, orjson.dumps(body), caller)
                chunk = await read_any_size(whole, caller, chunk_of)
                del whole  # it counts against the request's memory while it is held
        if not chunk.finish:
            raise cut_short()
        yield chunk

    async def chat(self, job: Job, caller: Caller) -> Chunks:
        body = self._defuse({**job.fields, "model": caller.model}) | await self._own_prompt(job, caller)
        if job.detail is Detail.TEXT:
            chunks = message_chunks(self.upstream, paths.CHAT, body, caller, stream=job.stream)
        else:
            body |= {"logprobs": True, "top_logprobs": job.alternatives or 0} | self._adapter(caller)
            chunks = (self._chat_stream if job.stream else self._whole_chat)(body, job, caller)
        async with self.gate.shared(), _grammar_may_end(job), aclosing(chunks):
            async for chunk in chunks:
                yield chunk

    async def _own_prompt(self, job: Job, caller: Caller) -> Json:
        """The server would read a final assistant message as the user's."""
        if "input_ids" in job.fields and not self.chat_takes_ids:
            raise Unsupported(
                Clause.F1, "This release's chat route takes no ids", "Use /v1/completions", param="input_ids"
            )
        if has_usual_ending(job.fields) or "input_ids" in job.fields:
            return {}
        if self.chat_takes_ids and not has_media(job.fields["messages"]):
            return {"input_ids": (await self.encode_chat(job.fields, caller)).ids}
        miss_ending(job, caller)
        return {}

    async def _chat_stream(self, body: Json, job: Job, caller: Caller) -> Chunks:
        prompt_ids = body.get("input_ids")
        if prompt_ids is None and not has_media(job.fields["messages"]):
            prompt_ids = (await self.encode_chat(job.fields, caller)).ids
        await self.note_weights(caller)
        reader = StreamReader(self.vocabulary, job)
        source = openai_chunks(self.upstream, paths.CHAT, body | ASK_FOR_IDS, caller, reader.read, stream=True)
        async with aclosing(source):
            async for chunk in source:
                chunk.prompt_ids = prompt_ids
                if chunk.finish:
                    await self.note_weights(caller)
                    self._end_stream(chunk, reader, job)
                yield chunk

    @expected_shape()
    def _end_stream(self, last: Chunk, reader: StreamReader, job: Job) -> None:
        given = last.reply_fields.pop("sglext")
        read, (written,) = given["input_ids"], given["output_ids"]
        if last.prompt_ids is not None and read != list(last.prompt_ids):
            raise UpstreamFault("The upstream read another prompt than its /tokenize gives.", clause=Clause.C6)
        last.entries += reader.rest(written)
        is_matched = isinstance(last.choice_fields.get("matched_stop"), int)
        last.end_token = is_matched or self._is_end(job, written[-1], last.finish)
        ours = [f"{side}_ids" for side in ("input", "output") if not job.fields.get(f"return_{side}_ids_in_sglext")]
        if kept := {name: value for name, value in given.items() if name not in ours}:
            last.reply_fields["sglext"] = kept

    async def _whole_chat(self, body: Json, job: Job, caller: Caller) -> Chunks:
        if self.chat_gives_ids:
            body |= {"return_meta_info": True, "return_prompt_token_ids": True}

        def read(reply: Json, choice: Json) -> Chunk:
            finish = finish_reason(choice)
            if self.chat_gives_ids:
                replies.note_weights(choice["meta_info"], caller)
                chunk = self._reader(job).read(choice["meta_info"])
                chunk.prompt_ids = choice["prompt_token_ids"]
                if job.fields.get("return_meta_info"):
                    chunk.choice_fields["meta_info"] = extras.without_values(choice["meta_info"], job)
                if job.fields.get("return_prompt_token_ids"):
                    chunk.choice_fields["prompt_token_ids"] = chunk.prompt_ids
            else:
                chunk = Chunk(replies.entries_by_spelling(choice["logprobs"]["content"], self.vocabulary))
                if len(chunk.entries) != reply["usage"]["completion_tokens"]:
                    raise withheld()
                chunk.end_token = self._is_end(job, chunk.entries[-1].id, finish)
            chunk.message, chunk.finish = choice["message"], finish
            return chunk

        chunk = await whole_chunk(self.upstream, paths.CHAT, body, caller, read)
        if chunk.prompt_ids is None:
            chunk.prompt_ids = body.get("input_ids") or (await self.encode_chat(job.fields, caller)).ids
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
            replies.check_prompt(meta, tokens)
            size = size_of_entries(len(tokens) - first, alternatives)
            entries = await offload(
                size, replies.input_entries, meta, tokens[first:], alternatives, self.vocabulary.size
            )
            return [entries[position - first] for position in positions]

    async def score_next(
        self, prefix: Sequence[int], tokens: Sequence[int], alternatives: int, caller: Caller
    ) -> list[Entry]:
        """Greedy values are raw in every release. Old ones cannot list chosen ids, but list any number of the best."""
        if self.steers_all:
            return await self.score_each_next(prefix, tokens, alternatives, caller, listed=USUAL_ALTERNATIVES)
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
                replies.check_prompt(meta, prefix)
                top = [(row[1], row[0]) for row in meta["output_top_logprobs"][0]]
                values = dict(top) | {row[1]: row[0] for row in (meta.get("output_token_ids_logprobs") or [()])[0]}
            if values.keys() >= set(tokens):
                break
        return [measured(token, values.get(token), top[:alternatives], alternatives) for token in tokens]

    async def score_chosen(
        self, tokens: Sequence[int], positions: Sequence[int], chosen: Sequence[int], caller: Caller
    ) -> list[Alternatives]:
        if not self.lists_chosen_ids:
            return await super().score_chosen(tokens, positions, chosen, caller)
        body = {**caller.identity, **self._adapter(caller), "input_ids": tokens[: positions[-1] + 1]}
        body |= {"logprob_start_len": positions[0] - 1, "token_ids_logprob": chosen}
        meta = await read_input(self.upstream, self.gate, body, caller)
        with expected_shape():
            replies.note_weights(meta, caller)
            replies.check_prompt(meta, body["input_ids"])
            rows = meta["input_token_ids_logprobs"][positions[0] - positions[-1] - 1 :]
            return [replies.chosen_in(rows[position - positions[0]], chosen) for position in positions]

    def _reader(self, job: Job) -> replies.OutputReader:
        return replies.OutputReader(
            job.alternatives, partial(self._is_end, job), shows_aborts="return_meta_info" in job.fields
        )

    def _is_end(self, job: Job, last_token: int, finish: str | None) -> bool:
        """With `tool_calls` the server does not name the token that ended the reply."""
        return job.is_ended_by(last_token, self.end_tokens, at_limit=finish == "length")

    def _adapter(self, caller: Caller) -> Json:
        """The LoRA adapter that the caller's model name stands for."""
        if caller.model == self.served_name:
            return {}
        return {"lora_path": caller.model.removeprefix(f"{self.served_name}:")}


async def read_input(upstream: Upstream, gate: Gate, body: Json, caller: Caller) -> Json:
    """The `meta_info` of a call that generates nothing."""
    options = {"return_logprob": True, "sampling_params": {"temperature": 0, "max_new_tokens": 0}}
    async with gate.alone():
        for _ in range(_TRIES_AMONG_OTHERS):  # other clients, and other proxies, do not pass our gate
            reply = await upstream.post(paths.GENERATE, body | options, caller)
            with expected_shape():
                if not gate.enforced or replies.has_own_scores(reply["meta_info"]):
                    return dict(reply["meta_info"])
    raise UpstreamFault(
        "This SGLang keeps mixing the prompt's scores with other clients'.", clause=Clause.V6, remedy="Upgrade it"
    )


@asynccontextmanager
async def _grammar_may_end(job: Job) -> AsyncIterator[None]:
    """The server gives up where a grammar allows only the end token, and `min_tokens` forbids that."""
    try:
        yield
    except ApiError as error:
        if not (job.fields.get("min_tokens") and "Grammar accept_token failed" in error.message):
            raise
        problem = "The grammar ended the reply before min_tokens"
        raise Unsupported(Clause.F5, problem, "Lower min_tokens", param="min_tokens") from None
