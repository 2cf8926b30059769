"""Generating and scoring on TGI."""

import re
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import Any

from logparity_adapters.client.reading import cut_short, expected_shape, token_ids
from logparity_adapters.client.upstream import Upstream
from logparity_adapters.common.driver import ServerDriver, TokenizingDriver
from logparity_adapters.common.next_tokens import Row, entry_in, greedy_rows
from logparity_adapters.common.openai_replies import message_chunks
from logparity_adapters.tgi import parameters
from logparity_adapters.tokenizing.endings import miss_ending, miss_prompt
from logparity_adapters.tokenizing.tokenizer import unspellable
from logparity_contract import paths
from logparity_contract.backend import Chunks, Detail, Job
from logparity_contract.caller import Caller
from logparity_contract.clauses import Clause
from logparity_contract.entries import Chunk, Entry, Json, clean_value
from logparity_contract.errors import Unsupported, UpstreamFault, other_prompt
from logparity_contract.prompt import Prompt
from logparity_contract.requests import has_usual_ending

# Past this, TGI 3 appends the text to the prompt and tokenizes it anew, without a word.
_ROUND = 1024
_WARPERS = {"do_sample", "temperature", "top_p", "top_k", "seed"}
_UNTRUNCATED = {"do_sample", "temperature", "seed"}
_HOTTER = 4  # times; the list then reaches down to -69, where float16's probabilities end at -17
_IMAGE = re.compile(r"!\[\]\([^)]*\)")


@dataclass(frozen=True, kw_only=True)
class TgiDriver(TokenizingDriver, ServerDriver):
    upstream: Upstream
    served_name: str
    total_tokens: int
    has_rounds: bool
    tokenizes_chat: bool
    listed_at_most: int
    lists_processed: bool  # otherwise alternatives are raw, beside a processed value
    reads_images: bool  # whether it takes Markdown's `![](...)` in any text for one
    prefills: bool = True

    async def encode_chat(self, fields: Mapping[str, Any], caller: Caller) -> Prompt:
        # The server continues any final assistant message, and trims the white space at its end.
        if not (self.tokenizes_chat and has_usual_ending(fields)):
            return await super().encode_chat({**fields, "add_special_tokens": not self.tokenizes_chat}, caller)
        body = {name: fields[name] for name in ("messages", "tools", "tool_choice") if name in fields}
        reply = await self.upstream.post("/chat_tokenize", body, caller)
        with expected_shape():
            ids, text = token_ids([token["id"] for token in reply["tokenize_response"]]), str(reply["templated_text"])
        # An image's placeholders are no text to send again.
        return await self.encode(text, caller, add_special_tokens=False) if self._has_image(text) else Prompt(ids, text)

    async def generate(self, prompt: Prompt, job: Job, caller: Caller) -> Chunks:
        """Always a stream, which its reader closes at a stop string."""
        ids = list(prompt.ids)
        limit = len(ids) + job.fields.get("max_tokens", self.total_tokens - len(ids))
        given = parameters.generate_parameters(job.fields)
        listed = min(max(job.alternatives or 0, 1), self.listed_at_most) if job.detail is not Detail.TEXT else 0
        text = await self._text_of(ids, caller, prompt.text)
        while True:
            if text is None:
                raise unspellable()
            if has_image := self._has_image(text):
                miss_prompt(_taken_for_an_image(), job, caller)
            chunk, sent = Chunk(), len(ids)
            async with aclosing(self._events(text, given, limit - len(ids), listed, caller)) as events:
                async for event in events:
                    with expected_shape():
                        row = await self._whole_row(event, ids, given, job.alternatives or 0, caller)
                        chunk = Chunk([self._entry(event["token"], row, given, job.alternatives)])
                        ids.append(chunk.entries[0].id)
                        if details := event.get("details"):
                            if job.detail is not Detail.TEXT and not has_image:
                                _check_length(details, sent)
                            # The length limit is checked first, so it hides an end token in the last place.
                            chunk.end_token = details["finish_reason"] == "eos_token" or ids[-1] in self.end_tokens
                            chunk.finish = "stop" if chunk.end_token else "length" if len(ids) >= limit else None
                    if not chunk.finish:
                        yield chunk
            if chunk.finish:
                yield chunk
                return
            if "grammar" in given:
                raise Unsupported(Clause.F1, f"The backend keeps a grammar for {_ROUND} tokens", "Lower max_tokens")
            text = await self._text_of(ids, caller)
            if text is None and job.detail is Detail.TEXT:  # no value depends on the ids
                text = self.vocabulary.join(ids).decode(errors="ignore")

    async def _whole_row(self, event: Json, prefix: Sequence[int], given: Json, count: int, caller: Caller) -> Row:
        """In float16, any client's `top_p` takes the far tail off every list in its batch. A hotter list has none."""
        row = _row(event)
        if not (0 < len(row) < min(count, self.listed_at_most) and given.keys() <= _UNTRUNCATED):
            return row
        temperature = given.get("temperature", 1.0)
        hotter = {"do_sample": True, "temperature": _HOTTER * max(temperature, 1.0)}
        hot: Row = []
        if (text := await self._scorable_text(prefix, caller)) is not None:
            (hot,) = [_row(event) async for event in self._events(text, hotter, 1, self.listed_at_most, caller)]
        known, stretch = dict(row), hotter["temperature"] / temperature
        if len(hot) < min(count, self.listed_at_most) or hot[0][0] not in known:
            if temperature != 1:  # a raw list that is short is the proxy's to rescore or refuse
                problem = "The backend gave too few alternatives at one position"
                caller.miss(Unsupported(Clause.V2, problem, "Set logprobs_mode to raw", param="logprobs_mode"))
            return row
        best, hot_best = known[hot[0][0]], hot[0][1]
        return [(token, known.get(token, best + stretch * (value - hot_best))) for token, value in hot]

    def _entry(self, token: Json, row: Row, given: Json, alternatives: int | None) -> Entry:
        entry = Entry(token["id"])
        if alternatives is not None:
            entry = entry_in(row, token["id"], alternatives, clean_value(token["logprob"]))
        # Tempering and truncating keep the best token, and scale its lead over the pick.
        if row and token["logprob"] is not None and self.lists_processed and given.keys() <= _WARPERS:
            entry.margin = given.get("temperature", 1.0) * (row[0][1] - token["logprob"])
        return entry

    def chat(self, job: Job, caller: Caller) -> Chunks:
        if not (has_usual_ending(job.fields) or job.fields.get("continue_final_message")):
            miss_ending(job, caller)
        return message_chunks(self.upstream, paths.CHAT, parameters.chat_body(job.fields), caller, stream=job.stream)

    async def score(
        self, tokens: Sequence[int], positions: Sequence[int], alternatives: int, caller: Caller
    ) -> list[Entry]:
        """Prefill gives values without alternatives, and greedy runs give alternatives."""
        values = {} if alternatives else await self.prefill(tokens[: positions[-1] + 1], caller)
        unknown = [position for position in positions if position not in values]
        rows = await greedy_rows(tokens, unknown, partial(self._run, count=alternatives, caller=caller))
        entries = [entry_in(rows.get(at, ()), tokens[at], alternatives, values.get(at)) for at in positions]
        unlisted = [(at, entry) for at, entry in zip(positions, entries, strict=True) if entry.logprob is None]
        if unlisted and alternatives:
            values = await self.prefill(tokens[: unlisted[-1][0] + 1], caller) or await self.prefill(tokens, caller)
            for at, entry in unlisted:
                entry.logprob = values.get(at)
        return entries

    async def score_next(
        self, prefix: Sequence[int], tokens: Sequence[int], alternatives: int, caller: Caller
    ) -> list[Entry]:
        return await self.score_each_next(prefix, tokens, alternatives, caller, listed=self.listed_at_most)

    async def prefill(self, tokens: Sequence[int], caller: Caller) -> dict[int, float]:
        if not self.prefills or len(tokens) >= self.total_tokens:
            return {}
        if (text := await self._scorable_text(tokens, caller)) is None:
            return {}
        listed = await self.listed_prompt(text, caller)
        with expected_shape():
            if listed and [token["id"] for token in listed] != list(tokens):
                raise UpstreamFault("The upstream scored other tokens than it was given.")
            values = ((at, clean_value(token["logprob"])) for at, token in enumerate(listed))
            return {at: value for at, value in values if value is not None}

    async def listed_prompt(self, text: str, caller: Caller) -> list[Json]:
        options = {"max_new_tokens": 1, "details": True, "decoder_input_details": True} | self._adapter(caller)
        reply = await self.upstream.post("/generate", {"inputs": text, "parameters": options}, caller)
        with expected_shape():
            return list(reply["details"]["prefill"])

    async def _run(
        self, prefix: Sequence[int], expected: Sequence[int], count: int, caller: Caller
    ) -> list[Row] | None:
        if not self.listed_at_most or (text := await self._scorable_text(prefix, caller)) is None:
            return None
        rows: list[Row] = []
        async with aclosing(self._events(text, {}, len(expected), self.listed_at_most, caller)) as events:
            async for event in events:
                with expected_shape():
                    rows.append(await self._whole_row(event, [*prefix, *expected[: len(rows)]], {}, count, caller))
                    if len(rows) < len(expected) and event["token"]["id"] != expected[len(rows) - 1]:
                        break
        return rows

    def _has_image(self, text: str) -> bool:
        return self.reads_images and _IMAGE.search(text) is not None

    async def _scorable_text(self, ids: Sequence[int], caller: Caller) -> str | None:
        if (text := await self._text_of(ids, caller)) is not None and self._has_image(text):
            caller.miss(_taken_for_an_image())
            return None
        return text

    async def _text_of(self, ids: Sequence[int], caller: Caller, known: str | None = None) -> str | None:
        # Old releases drop one of two start tokens, and fail on a lone one.
        if not self.tokenizes_chat and set(ids[:2]) == {self.tokenizer.special_token("bos_token")}:
            return None
        return await self.tokenizer.text_of(ids, caller, known)

    async def _events(
        self, text: str, given: Json, count: int, listed: int, caller: Caller
    ) -> AsyncGenerator[Json, None]:
        options = given | {"max_new_tokens": min(count, _ROUND) if self.has_rounds else count, "details": True}
        options |= self._adapter(caller)
        body = {"inputs": text, "parameters": options | ({"top_n_tokens": listed} if listed else {})}
        event: Json = {}
        async with aclosing(self.upstream.documents("/generate_stream", body, caller)) as events:
            async for event in events:
                yield event
        if not event.get("details"):
            raise cut_short()

    def _adapter(self, caller: Caller) -> Json:
        return {} if caller.model == self.served_name else {"adapter_id": caller.model}


def _row(event: Json) -> Row:
    listed = event.get("top_tokens") or ()
    return [(other["id"], other["logprob"]) for other in listed if other["logprob"] is not None]


def _check_length(details: Json, sent: int) -> None:
    if (read := details.get("input_length", sent)) != sent:  # 2.0.4 does not say
        raise other_prompt(read, sent)


def _taken_for_an_image() -> Unsupported:
    problem = "The backend would read ![](...) in this text as an image"
    return Unsupported(Clause.C6, problem, "Put a word between its square brackets, or ask for no logprobs")
