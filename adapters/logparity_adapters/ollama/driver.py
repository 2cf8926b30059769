"""Generating and scoring on one of Ollama's models."""

import random
from collections.abc import Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from logparity_adapters.client.reading import expected_shape
from logparity_adapters.common.driver import ServerDriver, TokenizingDriver
from logparity_adapters.common.next_tokens import Row, entry_in, greedy_rows
from logparity_adapters.ollama import parameters, replies
from logparity_adapters.ollama.native import Native, other_split
from logparity_adapters.ollama.prompts import Renderer
from logparity_adapters.ollama.replies import Pick
from logparity_adapters.ollama.scoring import Lister
from logparity_adapters.tokenizing.endings import miss_ending
from logparity_adapters.tokenizing.template import ChatTemplate
from logparity_adapters.tokenizing.tokenizer import unspellable
from logparity_contract.backend import Chunks, Detail, Job
from logparity_contract.caller import Caller
from logparity_contract.clauses import Clause
from logparity_contract.entries import Chunk, Entry, Json
from logparity_contract.errors import Unsupported
from logparity_contract.prompt import Prompt
from logparity_contract.requests import has_usual_ending
from logparity_contract.sampling import PENALTY_FIELDS

# The server drops an unfinished character, and this many more tokens finish any.
_TO_FINISH_A_CHARACTER = 3


@dataclass(frozen=True, kw_only=True)
class OllamaDriver(TokenizingDriver, ServerDriver):
    calls_at_once = 1

    native: Native
    context_length: int
    knows_prompts: bool
    thinks: bool
    template: ChatTemplate | None  # the Jinja template, where the server uses one

    async def encode_chat(self, fields: Mapping[str, Any], caller: Caller) -> Prompt:
        text = await Renderer(self.native, fields, caller).prompt(self.template, thinks=self.thinks)
        return await self.encode(text, caller)

    async def generate(self, prompt: Prompt, job: Job, caller: Caller) -> Chunks:
        parameters.check_reach(job.fields, caller)
        text = await self.tokenizer.text_of(prompt.ids, caller, prompt.text)
        if text is None:
            raise unspellable()
        limit = job.fields.get("max_tokens", self.context_length - len(prompt.ids))
        fields = {"seed": random.getrandbits(31), **job.fields, "max_tokens": limit}
        if job.detail is Detail.TEXT:
            chunks = self._messages("/api/generate", self.native.for_text(text, fields), job, caller)
        else:
            chunks = self._tokens(prompt, text, fields, job, caller)
        async with aclosing(chunks):
            async for chunk in chunks:
                yield chunk

    async def _tokens(self, prompt: Prompt, text: str, fields: Json, job: Job, caller: Caller) -> Chunks:
        """Only the count at the end shows that the server has dropped a token, so a doubtful one waits for that."""
        has_stops = bool(fields.get("stop"))
        picks: list[Pick] = []
        end: Json = {}
        said: list[str] = []
        sent, is_whole, is_sure = 0, True, True
        body = self.native.for_entries(text, fields, job.alternatives)
        async with aclosing(self.native.documents(body, caller)) as stream:
            async for end in stream:
                said.append(end.get("response") or "")
                found = self.native.picks(end, has_stops=has_stops)
                if is_whole := is_whole and found is not None:
                    picks += found or ()
                    is_sure = is_sure and all(pick.is_sure for pick in found or ())
                # With stop tokens, the reader could leave before that count.
                if is_sure and "stop_token_ids" not in fields and not self._has_ended(picks):
                    yield Chunk(_entries(picks[sent:], job))
                    sent = len(picks)
        with expected_shape():
            last = Chunk(
                finish=end["done_reason"], end_token=end["done_reason"] == "stop", usage=self.native.usage(end)
            )
        if self.knows_prompts and last.usage["prompt_tokens"] != len(prompt.ids):
            caller.miss(other_split())
        # A stop string of one token looks like an end token, and mostly neither needs an entry.
        may_be_a_stop = last.end_token and (self.thinks or job.detail is Detail.EVERY_TOKEN)
        is_complete = is_whole and self.native.accounts_for(picks, end)
        if not is_complete or (has_stops and (may_be_a_stop or not is_sure)):
            count, known = last.usage["completion_tokens"], list(takewhile(lambda pick: pick.is_sure, picks))
            every = await self._again(text, fields, count, job, caller)
            if every is None or not self._repeats(every, known, "".join(said)):
                caller.miss(_hidden_token())
            else:
                picks, last.end_token = [*known, *every[len(known) :]], len(every) < count
        last.entries = _entries(picks[sent:], job)
        if self._has_ended(picks):
            last.finish, last.end_token = "stop", True
        elif last.end_token:
            last.entries += await self._end_entry([*prompt.ids, *(pick.token for pick in picks)], fields, job, caller)
        yield last

    def _has_ended(self, picks: Sequence[Pick]) -> bool:
        """The server's own engine sees no stop string in the last token that it may generate, and lists that token."""
        return bool(picks) and picks[-1].token in self.end_tokens

    async def _again(self, text: str, fields: Json, count: int, job: Job, caller: Caller) -> list[Pick] | None:
        """The server lists no token of a stop string or an unfinished character, so it runs again, and past them."""
        for further in range(_TO_FINISH_A_CHARACTER + 1):
            longer = {**fields, "max_tokens": count + further, "stop": []}
            reply = await self.native.whole(self.native.for_entries(text, longer, job.alternatives), caller)
            if (picks := self.native.picks(reply)) is not None and self.native.accounts_for(picks, reply):
                return picks[:count] if self.native.runner.generated(reply) >= count else None
        return None

    def _repeats(self, again: Sequence[Pick], known: Sequence[Pick], said: str) -> bool:
        """Noise can send a second run another way."""
        tokens = [pick.token for pick in again]
        spelled = b"".join(map(self.native.runner.spelling.literal, tokens))
        return tokens[: len(known)] == [pick.token for pick in known] and spelled.startswith(said.encode())

    async def _end_entry(self, context: list[int], fields: Json, job: Job, caller: Caller) -> list[Entry]:
        if job.detail is not Detail.EVERY_TOKEN:
            return [Entry(min(self.end_tokens, default=0))]  # any will do that no penalty can have met
        if _picks_the_best(fields):
            row = await self._lister(job.alternatives or 0, caller).last_row(context)
            lowered = context if any(_penalties(fields)) else ()
            token = replies.greedy_end_token(self.native.runner.telling_part(row), lowered, self.vocabulary)
            if token is not None:
                return [entry_in(row, token, job.alternatives or 0)]
        remedy = "Use chat" if fields.get("temperature") == 0 else "Use chat, or temperature 0"
        caller.miss(
            Unsupported(Clause.L2, "The backend does not say which token ended the reply", remedy, param="logprobs")
        )
        return []

    async def chat(self, job: Job, caller: Caller) -> Chunks:
        parameters.check_reach(job.fields, caller)
        if not has_usual_ending(job.fields):
            miss_ending(job, caller)
        body = self.native.body(job.fields) | parameters.conversation(job.fields)
        if job.detail is not Detail.TEXT:
            body |= self.native.asking(job.alternatives)
        async with aclosing(self._messages("/api/chat", body, job, caller)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def _messages(self, path: str, body: Json, job: Job, caller: Caller) -> Chunks:
        calls, chunk, is_cut = 0, Chunk(), False
        # Where there are entries, the transcript ends the text at the caller's stop strings.
        stops = self.native.end_strings if body.get("logprobs") else body["options"]["stop"]
        # A stop string that the runner does not look for may lie across the parts of a stream.
        flows = job.stream and (self.native.runner.applies_stops or not job.fields.get("stop"))
        async with aclosing(self.native.documents(body | {"stream": flows}, caller, path)) as stream:
            async for document in stream:
                with expected_shape():
                    native = document.get("message") or {"content": document.get("response", "")}
                    is_cut |= replies.cut_at_stop(native, stops)
                    chunk = Chunk(message=parameters.openai_message(native, calls if job.stream else None))
                    calls += len(native.get("tool_calls") or ())
                    if document["done"]:
                        chunk.finish = "tool_calls" if calls else "stop" if is_cut else document["done_reason"]
                        chunk.usage = self.native.usage(document)
                        if body.get("logprobs"):
                            self._add_entries(chunk, document, job)
                if not chunk.finish:
                    yield chunk
        yield chunk

    def _add_entries(self, last: Chunk, reply: Json, job: Job) -> None:
        has_stops = bool(job.fields.get("stop"))
        picks = self.native.picks(reply, has_stops=has_stops)
        if picks is None or (has_stops and not all(pick.is_sure for pick in picks)):
            raise _hidden_token()
        if not self.native.accounts_for(picks, reply):
            raise Unsupported(
                Clause.C3, "The server's chat route left out tokens", "Leave out tools, or turn reasoning off"
            )
        last.entries, last.unlisted = _entries(picks, job), int(reply["done_reason"] == "stop")
        if self._has_ended(picks):
            last.unlisted += 1
            last.entries.pop()

    async def score(
        self, tokens: Sequence[int], positions: Sequence[int], alternatives: int, caller: Caller
    ) -> list[Entry]:
        rows = await greedy_rows(tokens, positions, self._lister(alternatives, caller).run)
        return [self._scored(rows.get(position, ()), tokens[position], alternatives) for position in positions]

    async def score_next(
        self, prefix: Sequence[int], tokens: Sequence[int], alternatives: int, caller: Caller
    ) -> list[Entry]:
        row = await self._lister(alternatives, caller).next_row(prefix, tokens)
        return [self._scored(row, token, alternatives) for token in tokens]

    def _lister(self, alternatives: int, caller: Caller) -> Lister:
        return Lister(self.native, self.tokenizer, self.end_tokens, alternatives, caller)

    def _scored(self, row: Row, token: int, alternatives: int) -> Entry:
        entry = entry_in(row, token, alternatives)
        if self.vocabulary.may_be_its_twin(token, entry.logprob):
            entry.logprob = None
        return entry


def _entries(picks: Sequence[Pick], job: Job) -> list[Entry]:
    with expected_shape():
        return [entry_in(pick.row, pick.token, job.alternatives or 0, pick.logprob) for pick in picks]


def _penalties(fields: Json) -> list[float]:
    """Each is positive where it lowers the tokens of the context. One that is left out may be the Modelfile's."""
    return [fields.get("repetition_penalty", 2) - 1, *(fields.get(name, 1) for name in PENALTY_FIELDS)]


def _picks_the_best(fields: Json) -> bool:
    """Apart from tokens that a penalty has lowered."""
    is_bound = "response_format" in fields or "typical_p" in fields
    return fields.get("temperature") == 0 and min(_penalties(fields)) >= 0 and not is_bound


def _hidden_token() -> Unsupported:
    problem = "The backend hid a piece of a character or a control token"
    return Unsupported(Clause.T1, problem, "Ask for no logprobs", param="logprobs")
