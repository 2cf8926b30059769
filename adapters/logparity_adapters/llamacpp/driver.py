"""Generating and scoring on llama.cpp."""

import random
from collections.abc import Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from logparity_adapters.client.reading import cut_short, expected_shape
from logparity_adapters.client.upstream import Upstream
from logparity_adapters.common.driver import ServerDriver
from logparity_adapters.common.witness import TextWitness
from logparity_adapters.llamacpp import parameters, replies
from logparity_adapters.llamacpp.chat import ChatCalls
from logparity_adapters.llamacpp.launch import VERBOSE, Launch
from logparity_adapters.llamacpp.media import MediaPrompt, files_in
from logparity_adapters.llamacpp.scoring import Stepper
from logparity_adapters.llamacpp.vocabulary import tokenize, tokenize_each
from logparity_adapters.tokenizing.endings import miss_ending, render_ending
from logparity_adapters.tokenizing.template import ChatTemplate
from logparity_adapters.tokenizing.tokenizer import DefaultTokens
from logparity_contract.backend import Chunks, Detail, Job
from logparity_contract.caller import Caller
from logparity_contract.clauses import Clause
from logparity_contract.entries import Alternatives, Chunk, Entry, Json
from logparity_contract.errors import UpstreamFault
from logparity_contract.offload import offload, size_of_entries
from logparity_contract.prompt import Prompt
from logparity_contract.requests import has_media, has_usual_ending
from logparity_contract.vocabulary import Vocabulary

_REPLY_FIELDS = [
    *("content", "tokens", "completion_probabilities"),
    *("stop", "stop_type", "tokens_predicted", "truncated", "timings"),
]
# The server runs even a plain completion through its chat parser, which answers 500 to bytes that are not UTF-8.
# This parser reads nothing. Builds without such a parser ignore the field.
_NO_PARSER = '{"parsers":[{"type":"epsilon"}],"rules":{},"root":0}'
_SEED_STRIDE = 2**20 + 7  # keeps a second run off the seeds of the sibling choices


@dataclass(frozen=True, kw_only=True)
class LlamacppDriver(ServerDriver):
    calls_at_once = 1

    upstream: Upstream
    vocabulary: Vocabulary
    default_tokens: DefaultTokens
    launch: Launch
    context_length: int
    samplers: Sequence[str]
    template: ChatTemplate | None
    sets_parser: bool = True
    media: MediaPrompt | None = None  # with which all ids are scored, in a driver for one conversation

    @property
    def end_tokens(self) -> frozenset[int]:
        return self.launch.end_tokens

    @property
    def _chat_calls(self) -> ChatCalls:
        return ChatCalls(self.upstream, self.vocabulary, self.launch)

    @property
    def _stepper(self) -> Stepper:
        return Stepper(self._step, self.vocabulary, anchor=self.vocabulary.find(b".") or 0)

    async def encode(self, text: str, caller: Caller, *, add_special_tokens: bool = True) -> Prompt:
        own = await tokenize(self.upstream, text, caller)
        before, after = self.default_tokens.missing_from(own) if add_special_tokens else ([], [])
        return Prompt([*before, *own, *after], text, opening=len(before), closing=len(after))

    async def split(self, texts: Sequence[str], caller: Caller) -> list[list[int]]:
        return await tokenize_each(self.upstream, texts, caller)

    async def encode_chat(self, fields: Mapping[str, Any], caller: Caller) -> Prompt:
        if has_usual_ending(fields):
            return await self.encode(await self.render(fields, caller), caller)
        return await self.encode(
            await render_ending(fields, self.template, partial(self.render, caller=caller)), caller
        )

    async def with_media(self, fields: Mapping[str, Any], caller: Caller) -> "LlamacppDriver":
        files = files_in(fields["messages"])
        prompt = await self.encode_chat(fields, caller)
        return replace(self, media=MediaPrompt(files, prompt, self.vocabulary, self.encode))

    async def render(self, fields: Mapping[str, Any], caller: Caller) -> str:
        body = parameters.chat_body({name: fields[name] for name in fields if name in parameters.TEMPLATE_FIELDS})
        reply = await self.upstream.post("/apply-template", body | {"model": caller.model}, caller)
        with expected_shape():
            return str(reply["prompt"])

    async def generate(self, prompt: Prompt, job: Job, caller: Caller) -> Chunks:
        """The server has no `min_tokens`, so those come first, in a run in which nothing can end the text."""
        self.launch.check_grammar(job.fields, on_chat_route=False)
        # Always seeded, so that a stream that loses ids can be run again.
        fields = {"seed": random.getrandbits(31), **job.fields}
        fields.setdefault("max_tokens", self.context_length - len(prompt.ids))
        ids, least = list(prompt.ids), min(fields.get("min_tokens", 0), fields["max_tokens"])
        if least:
            bans = {str(token): False for token in (*self.end_tokens, *fields.get("stop_token_ids", ()))}
            first: Json = fields | {"max_tokens": least, "stop": [], "logit_bias": fields.get("logit_bias", {}) | bans}
            fields |= {"max_tokens": fields["max_tokens"] - least, "seed": fields["seed"] + _SEED_STRIDE}
            async with aclosing(self._run(prompt.ids, first, job, caller)) as chunks:
                async for chunk in chunks:
                    ids += [entry.id for entry in chunk.entries]
                    yield Chunk(chunk.entries) if fields["max_tokens"] else chunk
        if fields["max_tokens"]:
            async with aclosing(self._run(ids, fields, job, caller)) as chunks:
                async for chunk in chunks:
                    yield chunk

    async def _run(self, ids: Sequence[int], fields: Json, job: Job, caller: Caller) -> Chunks:
        body = parameters.completion_body(fields, self.samplers) | {"prompt": ids}
        body["n_probs"] = max(job.alternatives or 0, 1) if job.stream or job.alternatives is not None else 0
        body |= {"response_fields": []} if self.launch.is_verbose else {}
        sent: list[int] = []
        if job.stream:
            async with aclosing(self._stream(body, job, caller)) as chunks:
                async for chunk in chunks:
                    sent += [entry.id for entry in chunk.entries]
                    yield chunk
                    if chunk.finish:
                        return
        reply = await self._complete(body, caller)
        with expected_shape():
            size = size_of_entries(len(reply["tokens"]), job.alternatives)
            entries = await offload(size, replies.whole_entries, reply, self.vocabulary, job.alternatives)
            if len(entries) != reply["tokens_predicted"]:
                raise UpstreamFault("The upstream's reply lacks some of the tokens that it counted.", clause=Clause.V5)
            last = _last_chunk(reply, entries[len(sent) :])
        if [entry.id for entry in entries[: len(sent)]] == sent:
            yield last
            return
        # The server's noise has sent the second run another way, so the reply goes on from what has left.
        if self.launch.has_grammar(body):  # it would begin again
            problem = "The upstream's stream lost a token under a grammar, and a second run went another way."
            raise UpstreamFault(problem, clause=Clause.V5, remedy="Send it again, or without `stream`")
        rest = fields | {"max_tokens": fields["max_tokens"] - len(sent), "seed": fields["seed"] + _SEED_STRIDE}
        async with aclosing(self._run([*ids, *sent], rest, job, caller)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def _stream(self, body: Json, job: Job, caller: Caller) -> Chunks:
        """Ends without a finish if the ids of some tokens cannot be told from the text."""
        # The server would hold text back for a stop string, and that text is how skipped tokens are found.
        # At a stop string the stream is closed, before the event that would have had the timings.
        timed = {"timings_per_token": True} if body.get("stop") else {}
        streamed = self._body(body | timed | {"stop": [], "stream": True}, caller)
        documents = self.upstream.documents("/completion", streamed, caller)
        held: list[Entry] = []
        count, last = 0, None
        witness = TextWitness(self.vocabulary, body["prompt"])
        async with aclosing(documents):
            async for document in documents:
                with expected_shape():
                    if document["stop"]:
                        if document["tokens_predicted"] != count:
                            return
                        last = _last_chunk(document, held)
                        continue
                    if "prompt_progress" in document:  # asked for with `return_progress`; it holds no token
                        yield Chunk(reply_fields={"prompt_progress": document["prompt_progress"]})
                        continue
                    (listed,) = document.get("completion_probabilities") or [replies.drafted_entry(document)]
                    missing, count = document["tokens_predicted"] - count - 1, document["tokens_predicted"]
                    skipped = replies.skipped_tokens(listed, self.vocabulary, missing) if missing else []
                    if skipped is None:
                        return
                    witness.check([*skipped, listed["id"]], document.get("content"))
                    held += [*map(Entry, skipped), replies.read_entry(listed, job.alternatives)]
                if listed["bytes"] and listed["id"] not in self.end_tokens:  # one without text may end the reply
                    yield _timed(Chunk(held), document)
                    held = []
        if last is None:
            raise cut_short()
        yield last

    async def chat(self, job: Job, caller: Caller) -> Chunks:
        self.launch.check_grammar(job.fields, on_chat_route=True)
        if job.fields["messages"][-1]["role"] == "assistant" or job.fields.get("continue_final_message"):
            miss_ending(job, caller)
        fields = job.fields if job.detail is Detail.TEXT else {"seed": random.getrandbits(31), **job.fields}
        body = self.launch.for_chat(parameters.sampling_body(parameters.chat_body(fields), self.samplers))
        if job.detail is Detail.TEXT:
            async with aclosing(self._chat_calls.messages(body, caller, stream=job.stream)) as chunks:
                async for chunk in chunks:
                    yield chunk
            return
        chunk = await self._chat_calls.with_entries(body, job.alternatives, caller)
        if not has_media(job.fields["messages"]):  # the server gives their tokens no ids
            ids = (await self.encode(await self.render(job.fields, caller), caller)).ids
            chunk.prompt_ids = ids if len(ids) == chunk.usage.get("prompt_tokens") else None
        yield chunk

    async def read_calls(
        self, fields: Mapping[str, Any], text: str, caller: Caller, *, is_whole: bool
    ) -> list[Json] | None:
        return await self._chat_calls.read_calls(fields, text, caller, is_whole=is_whole)

    async def score(
        self, tokens: Sequence[int], positions: Sequence[int], alternatives: int, caller: Caller
    ) -> list[Entry]:
        return [await self._stepper.score(tokens[:at], tokens[at], alternatives, caller) for at in positions]

    async def score_next(
        self, prefix: Sequence[int], tokens: Sequence[int], alternatives: int, caller: Caller
    ) -> list[Entry]:
        return await self._stepper.score_siblings(prefix, tokens, alternatives, caller)

    async def next_best(
        self, prefix: Sequence[int], count: int, temperature: float | None, caller: Caller
    ) -> Alternatives:
        if temperature is None:
            return await self._stepper.best(prefix, count, caller)
        return await self._stepper.tempered_best(prefix, count, temperature, caller)

    async def _step(self, body: Json, caller: Caller) -> Json:
        if self.media is not None:
            body = body | {"prompt": await self.media.as_prompt(body["prompt"], caller)}
        return await self._complete(body | self.launch.unconstrained, caller)

    async def _complete(self, body: Json, caller: Caller) -> Json:
        reply = await self.upstream.post("/completion", self._body(body, caller), caller)
        with expected_shape():
            prompt = body["prompt"] if isinstance(body["prompt"], Sequence) else ()
            TextWitness(self.vocabulary, prompt).check(reply["tokens"], reply.get("content"))
            return dict(reply)

    def _body(self, body: Json, caller: Caller) -> Json:
        options = {"model": caller.model, "cache_prompt": True, "return_tokens": True, "response_fields": _REPLY_FIELDS}
        options |= {"lora": caller.identity["lora"]} if "lora" in caller.identity else {}
        body = self.launch.for_tokens(body)
        return options | parameters.EXACT | body | ({"chat_parser": _NO_PARSER} if self.sets_parser else {})


def _last_chunk(reply: Json, entries: list[Entry]) -> Chunk:
    if reply["truncated"] and reply["stop_type"] != "limit":
        raise UpstreamFault("The upstream dropped part of the context. Launch it with --no-context-shift.")
    finish = "length" if reply["stop_type"] == "limit" else "stop"
    last = _timed(Chunk(entries, finish=finish, end_token=reply["stop_type"] == "eos"), reply)
    if "generation_settings" in reply:
        last.reply_fields[VERBOSE] = replies.without_entries(reply)
    return last


def _timed(chunk: Chunk, reply: Json) -> Chunk:
    if timings := reply.get("timings"):
        chunk.reply_fields = {"timings": timings}
        chunk.usage = {"prompt_tokens_details": {"cached_tokens": timings.get("cache_n", 0)}}
    return chunk
