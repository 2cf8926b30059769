"""Generating and scoring through OpenAI's routes alone. Entries are never streamed, so a reply is checked whole."""

from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from logparity_adapters.client.reading import expected_shape
from logparity_adapters.client.upstream import Upstream
from logparity_adapters.common.driver import ServerDriver, TokenizingDriver
from logparity_adapters.common.openai_replies import finish_reason, message_chunks, whole_chunk
from logparity_adapters.generic import replies
from logparity_adapters.tokenizing.endings import continuable, unknown_ending
from logparity_adapters.tokenizing.tokenizer import unspellable
from logparity_contract import paths
from logparity_contract.backend import Chunks, Detail, Job
from logparity_contract.caller import Caller
from logparity_contract.clauses import Clause
from logparity_contract.entries import Chunk, Entry, Json
from logparity_contract.errors import Unsupported, UpstreamFault
from logparity_contract.offload import offload, size_of_entries
from logparity_contract.profile import USUAL_ALTERNATIVES
from logparity_contract.prompt import Prompt
from logparity_contract.requests import has_usual_ending
from logparity_contract.sampling import NEUTRAL_SAMPLING

_REMEDY = "Use a server that has an adapter, directly and without --backend openai"
_EXTENSIONS = ("top_k", "min_p", "repetition_penalty")


@dataclass(frozen=True, kw_only=True)
class GenericDriver(TokenizingDriver, ServerDriver):
    upstream: Upstream
    takes_ids: bool
    takes_extensions: bool
    renders_like_us: bool
    continues: bool
    listed_at_most: int = USUAL_ALTERNATIVES

    @property
    def max_alternatives(self) -> int:
        return min(self.listed_at_most, USUAL_ALTERNATIVES)

    async def generate(self, prompt: Prompt, job: Job, caller: Caller) -> Chunks:
        body = self._fields(job.fields) | {"prompt": await self._as_taken(prompt.ids, caller, prompt.text)}
        if job.detail is Detail.TEXT:
            async with aclosing(
                message_chunks(self.upstream, paths.COMPLETIONS, body, caller, stream=job.stream)
            ) as chunks:
                async for chunk in chunks:
                    yield chunk
            return
        # Stop strings stay with the proxy, since servers drop or garble their entries.
        body = {name: value for name, value in body.items() if name != "stop"} | {
            "logprobs": self._asked(job.alternatives)
        }
        chunk = await self._whole(paths.COMPLETIONS, body, job, caller)
        if chunk.usage.pop("prompt_tokens", len(prompt.ids)) != len(prompt.ids):
            raise Unsupported(Clause.T4, "The backend read another prompt than it was given", "Check --tokenizer")
        chunk.usage.pop("completion_tokens", None)
        yield chunk

    async def chat(self, job: Job, caller: Caller) -> Chunks:
        body = self._fields(job.fields)
        if self.continues:
            body = continuable(body)
        elif body.get("continue_final_message") and job.detail is not Detail.TEXT:
            raise unknown_ending()
        if job.detail is Detail.TEXT:
            async with aclosing(message_chunks(self.upstream, paths.CHAT, body, caller, stream=job.stream)) as chunks:
                async for chunk in chunks:
                    yield chunk
            return
        chunk = await self._whole(
            paths.CHAT, body | {"logprobs": True, "top_logprobs": self._asked(job.alternatives)}, job, caller
        )
        if self.renders_like_us and all(isinstance(m.get("content"), str) for m in job.fields["messages"]):
            ids = (await self.encode_chat(job.fields, caller)).ids
            chunk.prompt_ids = ids if len(ids) == chunk.usage.get("prompt_tokens") else None
        if chunk.prompt_ids is None and not has_usual_ending(job.fields):
            caller.miss(unknown_ending())
        yield chunk

    async def _whole(self, path: str, body: Json, job: Job, caller: Caller) -> Chunk:
        def read(reply: Json, choice: Json) -> Chunk:
            chunk = self._read_choice(choice, job)
            unlisted = reply["usage"]["completion_tokens"] - len(chunk.entries)
            if (miss := _missing_entries(chunk, unlisted, job, has_stops="stop" in body)) is not None:
                caller.miss(miss)
            chunk.unlisted = unlisted if chunk.message is not None else 0
            return chunk

        return await whole_chunk(self.upstream, path, body | {"model": caller.model}, caller, read)

    def _read_choice(self, choice: Json, job: Job) -> Chunk:
        listed = replies.read_listed(choice.get("logprobs"), self.vocabulary, asked=self._asked(job.alternatives))
        tokens = [item.token for item in listed if item.token is not None]
        chunk = Chunk(message=choice.get("message"), finish=finish_reason(choice))
        message = chunk.message or {"content": choice["text"]}
        if len(tokens) != len(listed) or not replies.fit_message(tokens, message, self.vocabulary):
            raise Unsupported(Clause.T1, "The backend's entries do not say which tokens they are", _REMEDY)
        chunk.entries = [
            Entry(token) if job.alternatives is None else replies.as_entry(item, token, job.alternatives)
            for token, item in zip(tokens, listed, strict=True)
        ]
        # Some servers say `tool_calls` at the token limit too.
        at_limit = chunk.finish == "length" or len(tokens) == job.fields.get("max_tokens")
        chunk.end_token = bool(tokens) and job.is_ended_by(tokens[-1], self.end_tokens, at_limit=at_limit)
        return chunk

    async def score(
        self, tokens: Sequence[int], positions: Sequence[int], alternatives: int, caller: Caller
    ) -> list[Entry]:
        tokens, asked = tokens[: positions[-1] + 1], self._asked(alternatives)
        body = {"model": caller.model, **caller.identity, "prompt": await self._as_taken(tokens, caller)}
        reply = await self.upstream.post(
            paths.COMPLETIONS, body | {"echo": True, "logprobs": asked, "max_tokens": 1, "temperature": 0}, caller
        )
        size = size_of_entries(len(tokens), asked)
        return await offload(size, self._read_echo, reply, tokens, positions, alternatives)

    def _read_echo(
        self, reply: Json, tokens: Sequence[int], positions: Sequence[int], alternatives: int
    ) -> list[Entry]:
        asked = self._asked(alternatives)
        with expected_shape():
            listed = replies.read_listed(reply["choices"][0]["logprobs"], self.vocabulary, asked=asked)
            fits = reply["usage"]["prompt_tokens"] == len(tokens) and len(listed) - len(tokens) in (0, 1)
        if not fits or any(item.token not in (None, token) for item, token in zip(listed, tokens, strict=False)):
            raise UpstreamFault("The upstream's echo does not list the tokens that it was given.")
        return [replies.as_entry(listed[position], tokens[position], alternatives) for position in positions]

    async def score_next(
        self, prefix: Sequence[int], tokens: Sequence[int], alternatives: int, caller: Caller
    ) -> list[Entry]:
        return await self.score_each_next(prefix, tokens, alternatives, caller, listed=self.max_alternatives)

    async def _as_taken(self, ids: Sequence[int], caller: Caller, known: str | None = None) -> Any:
        if self.takes_ids:
            return ids
        if (text := await self.tokenizer.text_of(ids, caller, known)) is None:
            raise unspellable()
        return text

    def _asked(self, alternatives: int | None) -> int:
        """One more than is wanted, because the pick may take a place."""
        return min((alternatives or 0) + 1, self.listed_at_most)

    def _fields(self, fields: Any) -> Json:
        neutral = {name for name in _EXTENSIONS if fields.get(name) == NEUTRAL_SAMPLING[name]}
        return {name: value for name, value in fields.items() if self.takes_extensions or name not in neutral}


def _missing_entries(chunk: Chunk, unlisted: int, job: Job, *, has_stops: bool) -> Unsupported | None:
    """`unlisted` tokens were counted without an entry. A reply that stops may hide its end token or stop string."""
    needs_every_token = job.detail is Detail.EVERY_TOKEN
    may_hide = chunk.finish != "length" and not needs_every_token and (unlisted == 1 or has_stops)
    if unlisted and not may_hide:
        return Unsupported(Clause.L2 if chunk.message is None else Clause.C2, "The backend left out entries", _REMEDY)
    if needs_every_token and chunk.finish == "stop" and not (chunk.end_token or has_stops):
        return Unsupported(Clause.L2, "The backend lists no end token", _REMEDY)
    return None
