"""Generating and scoring through OpenAI's routes alone. Entries are never streamed, so a reply is checked whole."""

from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from logparity_adapters.client.reading import expected_shape
from logparity_adapters.client.upstream import Upstream
from logparity_adapters.common.server import CHAT_PATH, COMPLETIONS_PATH, finish_reason, message_chunks, openai_chunks
from logparity_adapters.generic import replies
from logparity_adapters.tokenizing.tokenizer import TokenizedModel, Tokenizer, unspellable
from logparity_contract.backend import Caller, Chunks, Detail, Job
from logparity_contract.entries import Chunk, Entry, Json
from logparity_contract.errors import Unsupported, UpstreamFault
from logparity_contract.influences import NEUTRAL_SAMPLING
from logparity_contract.profile import MAX_ALTERNATIVES
from logparity_contract.prompt import Prompt

_REMEDY = "Name the server with --backend if it has an adapter"
_EXTENSIONS = ("top_k", "min_p", "repetition_penalty")


@dataclass(slots=True, kw_only=True)
class Dialect:
    takes_ids: bool = False
    takes_extensions: bool = False
    renders_like_us: bool = False
    listed_at_most: int = MAX_ALTERNATIVES


class GenericModel(TokenizedModel):
    def __init__(self, upstream: Upstream, tokenizer: Tokenizer) -> None:
        super().__init__(tokenizer)
        self.dialect = Dialect()
        self._upstream = upstream

    async def generate(self, prompt: Prompt, job: Job, caller: Caller) -> Chunks:
        body = self._fields(job.fields) | {"prompt": await self._as_taken(prompt.ids, caller, prompt.text)}
        if job.detail is Detail.TEXT:
            async with aclosing(
                message_chunks(self._upstream, COMPLETIONS_PATH, body, caller, stream=job.stream)
            ) as chunks:
                async for chunk in chunks:
                    yield chunk
            return
        # Stop strings stay with the proxy, since servers drop or garble their entries.
        body = {name: value for name, value in body.items() if name != "stop"} | {
            "logprobs": self._asked(job.alternatives)
        }
        chunk = await self._whole(COMPLETIONS_PATH, body, job, caller)
        if chunk.usage.pop("prompt_tokens", len(prompt.ids)) != len(prompt.ids):
            raise Unsupported("T4", "The backend read another prompt than it was given", "Check --tokenizer")
        chunk.usage.pop("completion_tokens", None)
        yield chunk

    async def chat(self, job: Job, caller: Caller) -> Chunks:
        body = self._fields(job.fields)
        if job.detail is Detail.TEXT:
            async with aclosing(message_chunks(self._upstream, CHAT_PATH, body, caller, stream=job.stream)) as chunks:
                async for chunk in chunks:
                    yield chunk
            return
        chunk = await self._whole(
            CHAT_PATH, body | {"logprobs": True, "top_logprobs": self._asked(job.alternatives)}, job, caller
        )
        if self.dialect.renders_like_us and all(isinstance(m.get("content"), str) for m in job.fields["messages"]):
            ids = (await self.encode_chat(job.fields, caller)).ids
            chunk.prompt_ids = ids if len(ids) == chunk.usage.get("prompt_tokens") else None
        yield chunk

    async def _whole(self, path: str, body: Json, job: Job, caller: Caller) -> Chunk:
        def read(reply: Json, choice: Json) -> Chunk:
            listed = replies.read_listed(choice.get("logprobs"), self.vocabulary, asked=self._asked(job.alternatives))
            tokens = [item.token for item in listed if item.token is not None]
            chunk = Chunk(message=choice.get("message"), finish=finish_reason(choice))
            message = chunk.message or {"content": choice["text"]}
            is_plain = not any(value for name, value in message.items() if name not in ("role", "content"))
            if len(tokens) != len(listed) or (
                is_plain and not replies.spell_text(tokens, message["content"] or "", self.vocabulary)
            ):
                raise Unsupported("T1", "The backend's entries do not say which tokens they are", _REMEDY)
            chunk.entries = [
                Entry(token) if job.alternatives is None else replies.as_entry(item, token, job.alternatives)
                for token, item in zip(tokens, listed, strict=True)
            ]
            chunk.end_token = bool(tokens) and tokens[-1] in self.end_tokens and not job.fields.get("ignore_eos")
            # A reply that has stopped may count an end token, or a stop string, that it does not list.
            unlisted = reply["usage"]["completion_tokens"] - len(tokens)
            may_hide = chunk.finish != "length" and job.detail is not Detail.EVERY_TOKEN
            if unlisted and not (may_hide and (unlisted == 1 or "stop" in body)):
                caller.miss(
                    Unsupported("L2" if chunk.message is None else "C2", "The backend left out entries", _REMEDY)
                )
            elif (
                chunk.finish == "stop"
                and job.detail is Detail.EVERY_TOKEN
                and not chunk.end_token
                and "stop" not in body
            ):
                caller.miss(Unsupported("L2", "The backend lists no end token", _REMEDY))
            return chunk

        chunks = openai_chunks(self._upstream, path, body | {"model": caller.model}, caller, read, stream=False)
        (chunk,) = [chunk async for chunk in chunks]
        return chunk

    async def score(
        self, tokens: Sequence[int], positions: Sequence[int], alternatives: int, caller: Caller
    ) -> list[Entry]:
        tokens, asked = tokens[: positions[-1] + 1], self._asked(alternatives)
        body = {"model": caller.model, **caller.identity, "prompt": await self._as_taken(tokens, caller)}
        reply = await self._upstream.post(
            COMPLETIONS_PATH, body | {"echo": True, "logprobs": asked, "max_tokens": 1, "temperature": 0}, caller
        )
        with expected_shape():
            listed = replies.read_listed(reply["choices"][0]["logprobs"], self.vocabulary, asked=asked)
            fits = reply["usage"]["prompt_tokens"] == len(tokens) and len(listed) - len(tokens) in (0, 1)
        if not fits or any(item.token not in (None, token) for item, token in zip(listed, tokens, strict=False)):
            raise UpstreamFault("The upstream's echo does not list the tokens that it was given.")
        return [replies.as_entry(listed[position], tokens[position], alternatives) for position in positions]

    async def _as_taken(self, ids: Sequence[int], caller: Caller, known: str | None = None) -> Any:
        if self.dialect.takes_ids:
            return ids
        if (text := await self.tokenizer.text_of(ids, caller, known)) is None:
            raise unspellable()
        return text

    def _asked(self, alternatives: int | None) -> int:
        """One more than is wanted, because the pick may take a place."""
        return min((alternatives or 0) + 1, self.dialect.listed_at_most)

    def _fields(self, fields: Any) -> Json:
        neutral = {name for name in _EXTENSIONS if fields.get(name) == NEUTRAL_SAMPLING[name]}
        return {name: value for name, value in fields.items() if self.dialect.takes_extensions or name not in neutral}
