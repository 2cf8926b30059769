"""Generating and scoring on llama.cpp."""

import random
from collections.abc import Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from logparity_adapters.client.reading import cut_short, expected_shape
from logparity_adapters.client.upstream import Upstream
from logparity_adapters.common.driver import ServerDriver
from logparity_adapters.common.openai_replies import finish_reason, message_chunks, whole_chunk
from logparity_adapters.llamacpp import parameters, replies
from logparity_adapters.llamacpp.scoring import Stepper
from logparity_adapters.llamacpp.vocabulary import tokenize, tokenize_each
from logparity_adapters.tokenizing.tokenizer import DefaultTokens
from logparity_contract import paths
from logparity_contract.backend import Caller, Chunks, Detail, Job
from logparity_contract.clauses import Clause
from logparity_contract.entries import Chunk, Entry, Json
from logparity_contract.errors import Unsupported, UpstreamFault
from logparity_contract.prompt import Prompt
from logparity_contract.vocabulary import Vocabulary

_REPLY_FIELDS = ["tokens", "completion_probabilities", "stop", "stop_type", "tokens_predicted", "truncated"]
# The server runs even a plain completion through its chat parser, which answers 500 to bytes that are not UTF-8.
# This parser reads nothing. Builds without such a parser ignore the field.
_NO_PARSER = '{"parsers":[{"type":"epsilon"}],"rules":{},"root":0}'


@dataclass(frozen=True, kw_only=True)
class LlamacppDriver(ServerDriver):
    calls_at_once = 1

    upstream: Upstream
    vocabulary: Vocabulary
    default_tokens: DefaultTokens
    end_tokens: frozenset[int]
    context_length: int
    samplers: Sequence[str]
    sets_parser: bool = True

    @cached_property
    def _stepper(self) -> Stepper:
        return Stepper(self._complete, self.vocabulary, anchor=self.vocabulary.find(b".") or 0)

    async def encode(self, text: str, caller: Caller, *, add_special_tokens: bool = True) -> Prompt:
        own = await tokenize(self.upstream, text, caller)
        before, after = self.default_tokens.missing_from(own) if add_special_tokens else ([], [])
        return Prompt([*before, *own, *after], text, opening=len(before), closing=len(after))

    async def split(self, texts: Sequence[str], caller: Caller) -> list[list[int]]:
        return await tokenize_each(self.upstream, texts, caller)

    async def encode_chat(self, fields: Mapping[str, Any], caller: Caller) -> Prompt:
        names = parameters.TEMPLATE_FIELDS | {"tools", "tool_choice", "reasoning_effort"}
        body = parameters.chat_body({name: value for name, value in fields.items() if name in names})
        reply = await self.upstream.post("/apply-template", body | {"model": caller.model}, caller)
        with expected_shape():
            return await self.encode(reply["prompt"], caller)

    async def generate(self, prompt: Prompt, job: Job, caller: Caller) -> Chunks:
        # Always seeded, so that a stream that loses ids can be run again.
        fields = {"seed": random.getrandbits(31), **job.fields}
        fields.setdefault("max_tokens", self.context_length - len(prompt.ids))
        body = parameters.completion_body(fields, self.samplers) | {"prompt": prompt.ids}
        body["n_probs"] = max(job.alternatives or 0, 1) if job.stream or job.alternatives is not None else 0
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
            entries = replies.whole_entries(reply, self.vocabulary, job.alternatives)
            if [entry.id for entry in entries[: len(sent)]] != sent:
                raise UpstreamFault("The upstream's stream lost a token, and a second run went another way.")
            last = _last_chunk(reply, entries[len(sent) :])
        yield last

    async def _stream(self, body: Json, job: Job, caller: Caller) -> Chunks:
        """Ends without a finish if the ids of some tokens cannot be told from the text."""
        # The server would hold text back for a stop string, and that text is how skipped tokens are found.
        documents = self.upstream.documents(
            "/completion", self._body(body, caller) | {"stop": [], "stream": True}, caller
        )
        held: list[Entry] = []
        count, last = 0, None
        async with aclosing(documents):
            async for document in documents:
                with expected_shape():
                    if document["stop"]:
                        if document["tokens_predicted"] != count:
                            return
                        last = _last_chunk(document, held)
                        continue
                    (listed,) = document["completion_probabilities"]
                    missing, count = document["tokens_predicted"] - count - 1, document["tokens_predicted"]
                    skipped = replies.skipped_tokens(listed, self.vocabulary, missing) if missing else []
                    if skipped is None:
                        return
                    held += [*map(Entry, skipped), replies.read_entry(listed, job.alternatives)]
                if listed["bytes"] and listed["id"] not in self.end_tokens:  # one without text may end the reply
                    yield Chunk(held)
                    held = []
        if last is None:
            raise cut_short()
        yield last

    async def chat(self, job: Job, caller: Caller) -> Chunks:
        body = parameters.sampling_body(parameters.chat_body(job.fields), self.samplers) | {"model": caller.model}

        def read(reply: Json, choice: Json) -> Chunk:
            entries: list[Entry] = []
            for listed in choice["logprobs"]["content"]:
                entries += map(Entry, replies.skipped_tokens(listed, self.vocabulary, None) or ())
                entries.append(replies.read_entry(listed, job.alternatives))
            if len(entries) != reply["usage"]["completion_tokens"]:
                caller.miss(Unsupported(Clause.C3, "The server's chat route left out tokens", "Leave out stop strings"))
            ended = bool(entries) and entries[-1].id in self.end_tokens
            return Chunk(entries, message=choice["message"], finish=finish_reason(choice), end_token=ended)

        if job.detail is Detail.TEXT:
            async with aclosing(message_chunks(self.upstream, paths.CHAT, body, caller, stream=job.stream)) as chunks:
                async for chunk in chunks:
                    yield chunk
            return
        body |= {"logprobs": True, "top_logprobs": max(job.alternatives or 0, 1)}
        chunk = await whole_chunk(self.upstream, paths.CHAT, body, caller, read)
        ids = (await self.encode_chat(job.fields, caller)).ids
        chunk.prompt_ids = ids if len(ids) == chunk.usage.get("prompt_tokens") else None
        yield chunk

    async def score(
        self, tokens: Sequence[int], positions: Sequence[int], alternatives: int, caller: Caller
    ) -> list[Entry]:
        return [await self._stepper.score(tokens[:at], tokens[at], alternatives, caller) for at in positions]

    async def score_next(
        self, prefix: Sequence[int], tokens: Sequence[int], alternatives: int, caller: Caller
    ) -> list[Entry]:
        return await self._stepper.score_siblings(prefix, tokens, alternatives, caller)

    async def _complete(self, body: Json, caller: Caller) -> Json:
        reply = await self.upstream.post("/completion", self._body(body, caller), caller)
        with expected_shape():
            return dict(reply)

    def _body(self, body: Json, caller: Caller) -> Json:
        options = {"model": caller.model, "cache_prompt": True, "return_tokens": True, "response_fields": _REPLY_FIELDS}
        return options | body | ({"chat_parser": _NO_PARSER} if self.sets_parser else {})


def _last_chunk(reply: Json, entries: list[Entry]) -> Chunk:
    if reply["truncated"] and reply["stop_type"] != "limit":
        raise UpstreamFault("The upstream dropped part of the context. Launch it with --no-context-shift.")
    finish = "length" if reply["stop_type"] == "limit" else "stop"
    return Chunk(entries, finish=finish, end_token=reply["stop_type"] == "eos")
