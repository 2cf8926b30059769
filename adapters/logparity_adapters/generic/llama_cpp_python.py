"""llama-cpp-python's server. Its values are raw, but its spellings lose bytes, and it lists no end token.

Its `echo` is a place off unless the prompt has a start token, so given tokens are scored by forcing each.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from logparity_adapters.client.reading import expected_shape
from logparity_adapters.common import probes
from logparity_adapters.common.next_tokens import Row, entry_in
from logparity_adapters.common.server import json_schema_of
from logparity_adapters.generic.dialect import SHARED_LIMITS, UNKNOWN_FIELDS, Call, DialectDriver, is_misread
from logparity_adapters.generic.lookalikes import FEWEST_LISTED, Position, Questions, Spellings
from logparity_contract import paths
from logparity_contract.backend import Detail, Job
from logparity_contract.caller import Caller
from logparity_contract.clauses import Clause
from logparity_contract.entries import NOISE, Chunk, Entry, Json
from logparity_contract.errors import Unsupported
from logparity_contract.profile import (
    MAX_ALTERNATIVES,
    ChatRoute,
    Logprobs,
    Notes,
    Profile,
    Routes,
    Sampler,
    Scoring,
    Tokens,
)
from logparity_contract.prompt import Prompt
from logparity_contract.sampling import View

_UNSCORED = "pieces of characters, unlisted end tokens, and tokens after a prefix that no text gives"
_ONLY_THE_BEST = 1e-4  # a top_p that leaves one token, before the temperature or after
_SCORER = "Start the proxy with --scorer"
_SCORED = (Clause.L3, Clause.C5, Clause.S1)
_IGNORED_FIELDS = UNKNOWN_FIELDS - {"grammar", "response_format"} | {"chat_template_kwargs"}
_TRANSLATED_FIELDS = frozenset({"min_p", "repetition_penalty", "min_tokens", "stream_options"})
_FAULTS = {
    Clause.V2: "the pick is added to the list, and tokens that are spelled alike share a place",
    Clause.V5: "streams lose pieces of characters",
    **dict.fromkeys((Clause.T1, Clause.T2), "special tokens and pieces of characters are spelled as nothing"),
    Clause.C1: "entries have no bytes, and there are none without top_logprobs",
    Clause.C2: "a stop string has entries",
    Clause.C4: "n is ignored",
    Clause.C5: "prompt_logprobs is ignored",
    Clause.C6: "a final assistant message is never continued",
    Clause.L2: "the end token has no entry",
    Clause.L3: "echo is a place off, unless the prompt has a start token",
    Clause.L4: "ids and several prompts fail",
    Clause.B2: "a key that is text fails",
    Clause.B3: "its tokenizer routes have another shape",
    Clause.F4: "a faulty request gets status 500",
    Clause.F5: "penalties count only the last 64 tokens, and top_p and min_p come before the temperature",
}
_LIMITS = {
    Clause.T1: "replies with a piece of a character, or a special token that does not end them",
    Clause.V2: "lists that hold a piece of a character, or two special tokens",
    Clause.L2: "the end token of a sampled completion",
    **SHARED_LIMITS,
    Clause.F5: "top_p together with a temperature other than 0 or 1",
    Clause.F1: 'tool_choice "required"',
    **dict.fromkeys(_SCORED, _UNSCORED),
}


def is_listed_by_it(listing: Json) -> bool:
    return listing.get("owned_by") == "me" and "permissions" in listing


def misreads(path: str, fields: Json) -> bool:
    """Whether its own reply to a request without values may fail, or be other than what was asked for."""
    bounds = dict.fromkeys(("temperature", "top_p", "top_k"), (0, math.inf))
    if is_misread(fields, _IGNORED_FIELDS | _TRANSLATED_FIELDS, bounds) or _has_another_nucleus(fields):
        return True
    if path == paths.COMPLETIONS:
        return not isinstance(fields.get("prompt"), str) or "response_format" in fields
    takes_format = fields.get("response_format") in (None, {"type": "text"}, {"type": "json_object"})
    return not takes_format or fields.get("tool_choice") == "required"


@dataclass(frozen=True, kw_only=True)
class LlamaCppPythonDriver(DialectDriver):
    calls_at_once = 1
    own_fields = frozenset({"repeat_penalty", "mirostat_mode", "mirostat_tau", "mirostat_eta", "grammar", "min_tokens"})

    spellings: Spellings
    filler: int

    async def probe(self, context_length: int, caller: Caller) -> Profile:
        is_raw = await probes.unless_objected(self._forcing_shows_raw_values(caller))
        without_values = dict.fromkeys((Clause.V1, *_SCORED), "Launch llama-cpp-python with --logits_all true")
        return Profile(
            backend="openai",
            version=None,
            context_length=context_length,
            logprobs=Logprobs(
                views=(View(),) if is_raw else (), max_alternatives=MAX_ALTERNATIVES, depends_on_launch=False
            ),
            scoring=Scoring(reuses_prefix=True, steps=True, limit=_UNSCORED) if is_raw else None,
            sampler=Sampler(applies_bias=True, applies_penalties=False, applies_stop_ids=False),
            tokens=Tokens(gives_ids=False, knows_prompts=True, truncates_prompts=False, caps_replies=True),
            routes=Routes(
                completes=True,
                streams_entries=False,
                chat=ChatRoute(gives_tokens=True, gives_values=True, streams_entries=False),
                plain_chat=await self.plain_chat(caller),
                ignored_fields=_IGNORED_FIELDS,
                chat_only_fields=frozenset({"response_format"}),
            ),
            format=(await self.find_format()).with_guesses,
            notes=Notes(
                faults=_FAULTS,
                limits=_LIMITS,
                remedies=dict.fromkeys((Clause.V2, Clause.V3, *_SCORED), _SCORER) if is_raw else without_values,
            ),
        )

    async def _forcing_shows_raw_values(self, caller: Caller) -> bool:
        """Everything here rests on that. A value that showed the bias would be about 0."""
        ids = (await self.encode(probes.PROBE_TEXT, caller)).ids
        forced = await self._questions(caller).forced(ids, self.filler, FEWEST_LISTED)
        return forced is not None and forced.logprob < -NOISE

    def translate(self, fields: Json) -> Json:
        if fields.get("tool_choice") == "required":
            problem = "The backend can force only a call that is named"
            raise Unsupported(Clause.F1, problem, "Name the function in tool_choice", param="tool_choice")
        if "min_tokens" in fields and fields.get("logit_bias"):
            problem = "The backend drops both min_tokens and a bias or penalty where they meet"
            raise Unsupported(Clause.F1, problem, "Leave it out", param="min_tokens")
        body: Json = {"max_tokens": None} | fields  # a completion would end after 16
        if body.get("top_k") == -1:
            body["top_k"] = 0
        if body.get("min_p") and body.get("temperature"):  # it cuts before the temperature, and we mean after
            body["min_p"] **= body["temperature"]
        if "repetition_penalty" in body:
            body.setdefault("repeat_penalty", body.pop("repetition_penalty"))
        if "response_format" in body:
            body["response_format"] = {"type": "json_object", "schema": json_schema_of(body["response_format"])}
        return body

    async def as_text(self, call: Call, job: Job, caller: Caller) -> Chunk:
        if _has_another_nucleus(job.fields):
            caller.mark(Clause.F5)
        return await super().as_text(call, job, caller)

    async def with_entries(self, call: Call, job: Job, caller: Caller) -> Chunk:
        if _has_another_nucleus(job.fields):
            problem = "The backend applies top_p before the temperature, and so draws from other tokens"
            remedy = "Leave it out, or start the proxy with --on-inexact mark"
            caller.miss(Unsupported(Clause.F5, problem, remedy, param="top_p"))
        count = max(job.alternatives or 0, FEWEST_LISTED)
        asking = {"logprobs": True, "top_logprobs": count} if call.path == paths.CHAT else {"logprobs": count}
        chunk, choice = await self.send(call, asking, caller)
        with expected_shape():
            positions = Position.all_in(choice["logprobs"])
            is_whole = chunk.usage.pop("completion_tokens") == len(positions)
        if not is_whole:
            raise _unnamed_token()

        questions, limit = self._questions(caller, can_ask=chunk.prompt_ids is not None), call.body["max_tokens"]
        ids = list(chunk.prompt_ids or ())
        for position in positions[:limit]:
            if (token := await questions.pick(ids, position)) is None:
                raise _unnamed_token()
            row = await questions.row(ids, position, job.alternatives or 0)
            entry = entry_in(row, token, job.alternatives or 0, position.logprob)
            chunk.entries.append(Entry(token) if job.alternatives is None else entry)
            ids.append(token)

        text = "".join(position.spelled for position in positions)
        is_stopped = any(stop in text for stop in call.body.get("stop", ()))
        if len(chunk.entries) == limit and not is_stopped:  # also where the server says that a call is complete
            chunk.finish = "length"
        elif chunk.finish != "length" and not is_stopped:
            await self._add_end_token(chunk, ids, questions, job, caller)
        return chunk

    async def _add_end_token(
        self, chunk: Chunk, ids: Sequence[int], questions: Questions, job: Job, caller: Caller
    ) -> None:
        if len(chunk.entries) < job.fields.get("min_tokens", 0):
            problem = "The backend holds back only one of the model's end tokens for min_tokens"
            caller.miss(Unsupported(Clause.F5, problem, "Leave it out", param="min_tokens"))
        entry = Entry(min(self.end_tokens, default=0))  # where none is shown, any will do
        if job.detail is Detail.EVERY_TOKEN:
            if (found := await self._greedy_end_token(ids, questions, job)) is None:
                problem = "The backend does not say which token ended the reply"
                caller.miss(Unsupported(Clause.L2, problem, "Use chat, or temperature 0", param="logprobs"))
                return
            entry = found
        chunk.entries.append(entry)
        chunk.end_token = True

    async def _greedy_end_token(self, ids: Sequence[int], questions: Questions, job: Job) -> Entry | None:
        """The best special token. No penalty can have met one, since it would have had an entry."""
        biased = map(int, job.fields.get("logit_bias", ()))
        if job.fields.get("temperature") != 0 or "grammar" in job.fields or self.vocabulary.special_among(biased):
            return None
        row = await self._row_after(ids, questions, max(job.alternatives or 0, FEWEST_LISTED))
        token = next((token for token, _ in row if token is None or self.vocabulary.is_special(token)), None)
        return None if token is None else entry_in(row, token, job.alternatives or 0)

    async def score(
        self, tokens: Sequence[int], positions: Sequence[int], alternatives: int, caller: Caller
    ) -> list[Entry]:
        questions = self._questions(caller)
        return [await self._scored(tokens[:at], tokens[at], alternatives, questions) for at in positions]

    async def _scored(self, prefix: Sequence[int], token: int, count: int, questions: Questions) -> Entry:
        if (forced := await questions.forced(prefix, token, count)) is not None:
            return entry_in(await questions.row(prefix, forced, count), token, count, forced.logprob)
        return entry_in(await self._row_after(prefix, questions, max(count, FEWEST_LISTED)), token, count)

    async def _row_after(self, prefix: Sequence[int], questions: Questions, count: int) -> Row:
        listed = await questions.forced(prefix, self.filler, count)
        return () if listed is None else await questions.row(prefix, listed, count)

    async def score_next(
        self, prefix: Sequence[int], tokens: Sequence[int], alternatives: int, caller: Caller
    ) -> list[Entry]:
        return await self.score_each_next(prefix, tokens, alternatives, caller, listed=alternatives)

    def _questions(self, caller: Caller, *, can_ask: bool = True) -> Questions:
        return Questions(self.spellings, partial(self._step, caller, can_ask), self.filler, self.end_tokens)

    async def _step(
        self, caller: Caller, can_ask: bool, prefix: Sequence[int], bias: Mapping[int, float], count: int
    ) -> list[Position] | None:
        if not can_ask or (text := await self.tokenizer.text_of(prefix, caller)) is None:
            return None
        body = {"prompt": text, "max_tokens": 1, "temperature": 0, "repeat_penalty": 1, "logprobs": count}
        body["logit_bias"] = {str(token): value for token, value in bias.items()}
        _, choice = await self.send(Call(paths.COMPLETIONS, body, Prompt(prefix, text)), {}, caller)
        with expected_shape():
            return Position.all_in(choice["logprobs"])


def _has_another_nucleus(fields: Mapping[str, Any]) -> bool:
    return fields.get("temperature", 1) not in (0, 1) and _ONLY_THE_BEST < fields.get("top_p", 1) < 1


def _unnamed_token() -> Unsupported:
    problem = "The backend's entries do not say which tokens they are"
    return Unsupported(Clause.T1, problem, "Ask for no logprobs", param="logprobs")
