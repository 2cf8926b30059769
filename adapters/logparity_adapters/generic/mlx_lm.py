"""mlx-lm's server. A reply has either the picks' ids or the lists of alternatives, and it scores no given token."""

import asyncio
import random
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from logparity_adapters.client.reading import expected_shape, is_objection
from logparity_adapters.client.upstream import Upstream
from logparity_adapters.common import probes
from logparity_adapters.generic.dialect import SHARED_LIMITS, UNKNOWN_FIELDS, Call, DialectDriver, is_misread
from logparity_adapters.generic.experiments import Experiments
from logparity_contract import paths
from logparity_contract.backend import Job
from logparity_contract.caller import Caller
from logparity_contract.clauses import Clause
from logparity_contract.entries import Alternative, Chunk, Entry, Json, measured
from logparity_contract.errors import ApiError, ErrorCode, UpstreamFault
from logparity_contract.profile import ChatRoute, Logprobs, Notes, Profile, Routes, Sampler, Tokens
from logparity_contract.requests import has_usual_ending
from logparity_contract.sampling import NEUTRAL_SAMPLING, PENALTY_FIELDS, SamplingSetting, View

_LONGEST_LIST = 11
_MOST_EVICTIONS = 4
_ROUNDING = 0.3  # between two runs in bfloat16, whose logits have steps of 0.125
_NO_PENALTIES = {name: NEUTRAL_SAMPLING[name] for name in (*PENALTY_FIELDS, "repetition_penalty")}  # no flag sets one
# These load other weights than the probed ones, or have no effect.
_IGNORED_FIELDS = UNKNOWN_FIELDS | {"adapters", "draft_model", "min_tokens"}
# Beyond these it fails, or with a small enough vocabulary leaves no token to draw.
_BOUNDS = {"top_k": (0, 1000), "top_p": (0.001, 1), "seed": (0, 2**64 - 1)}
_FAULTS = {
    Clause.V1: "values change with a bias and penalties",
    Clause.V2: "lists are not sorted",
    Clause.V3: "with top_logprobs, the first alternative stands in for the pick",
    Clause.V5: "streams have no entries",
    **dict.fromkeys((Clause.T1, Clause.T2), "tokens are spelled as in the vocabulary, or not at all"),
    Clause.T3: "return_token_ids is ignored",
    Clause.C1: "entries have no bytes",
    Clause.C2: "the end token has an entry",
    Clause.C4: "n is ignored",
    Clause.C5: "prompt_logprobs is ignored",
    Clause.C6: "a final assistant message is never continued",
    Clause.L1: "a number in logprobs is refused",
    Clause.L2: "a number in logprobs is refused",
    Clause.L3: "echo is ignored",
    Clause.L4: "ids and several prompts fail",
    Clause.L5: "there are no offsets",
    Clause.B2: "a key that is text fails",
    Clause.B3: "it has no tokenizer routes",
    Clause.F4: "errors have another shape",
    Clause.F5: "penalties count the last 20 tokens, and a stop string must be whole tokens",
}
_LIMITS = {**SHARED_LIMITS, Clause.V1: "values under a bias or penalty"}
_SCORED = (Clause.V1, Clause.V2, Clause.V3, Clause.L3, Clause.C5, Clause.S1)


def is_listed_like_it(listing: Json) -> bool:
    return "owned_by" not in listing


def misreads(fields: Json) -> bool:
    """Whether its own reply to a chat without values may fail, or be other than what was asked for."""
    return is_misread(fields, _IGNORED_FIELDS | {"stop", "tool_choice"}, _BOUNDS)


async def answers_like_it(upstream: Upstream, listing: Json, caller: Caller) -> bool:
    """It names no owner, and its `logprobs` is a switch also in a completion."""
    if not is_listed_like_it(listing):
        return False
    body = {"model": caller.model, "prompt": "a", "max_tokens": 1, "logprobs": 1}
    try:
        await upstream.post(paths.COMPLETIONS, body, caller)
    except ApiError as error:
        if not is_objection(error):
            raise
        return "logprobs must be of type bool" in error.message
    return False


@dataclass(frozen=True, kw_only=True)
class MlxLmDriver(DialectDriver):
    own_fields = frozenset({"repetition_context_size", "xtc_probability", "xtc_threshold"})

    # The server answers seeded calls one at a time anyway, so waiting here costs nothing.
    _turn: asyncio.Lock = field(default_factory=asyncio.Lock, init=False, repr=False, compare=False)

    async def probe(self, context_length: int, caller: Caller) -> Profile:
        experiments = Experiments(self, caller, by_chat=False)
        view = await experiments.view(await experiments.generate({}))
        found = await self.find_format()
        return Profile(
            backend="openai",
            version=None,
            context_length=context_length,
            logprobs=Logprobs(
                views=()
                if view is None
                else (View(unsure=view.unsure | SamplingSetting.BIAS | SamplingSetting.PENALTIES),),
                max_alternatives=_LONGEST_LIST,
                depends_on_launch=False,
            ),
            scoring=None,
            sampler=Sampler(
                applies_bias=await probes.applies_bias(self, caller),
                applies_penalties=False,
                applies_stop_ids=False,
                chat_defaults=_NO_PENALTIES,
                completion_defaults=_NO_PENALTIES,
            ),
            tokens=Tokens(gives_ids=True, knows_prompts=True, truncates_prompts=False),
            routes=Routes(
                completes=True,
                streams_entries=False,
                chat=ChatRoute(gives_tokens=True, gives_values=True, streams_entries=False, leaves_tools_free=True),
                # Only its chat route sets a thought apart.
                plain_chat=None if found.format.thought or found.hides_thought else await self.plain_chat(caller),
                forces_calls=False,
                ignored_fields=_IGNORED_FIELDS,
            ),
            format=found.with_guesses,
            notes=Notes(
                faults=_FAULTS, limits=_LIMITS, remedies=dict.fromkeys(_SCORED, "Start the proxy with --scorer")
            ),
        )

    def translate(self, fields: Json) -> Json:
        body = dict(fields)
        if body.get("top_k") == -1 or body.get("top_k", 0) >= self.vocabulary.size:
            body["top_k"] = 0
        if body.get("top_p", 1) * self.vocabulary.size <= 1:  # it leaves the best token, where the server leaves none
            body |= {"top_p": 1, "top_k": 1}
        if "seed" in body:
            body["seed"] %= 2**64
        if body.get("tool_choice") == "none":
            del body["tools"]
        return body

    async def as_text(self, call: Call, job: Job, caller: Caller) -> Chunk:
        """The text of a completion lacks its first space and any thought, so it is written from the ids."""
        if call.path == paths.CHAT:
            return await super().as_text(call, job, caller)
        return await self.with_entries(call, job, caller)

    async def with_entries(self, call: Call, job: Job, caller: Caller) -> Chunk:
        may_be_cached = call.path == paths.COMPLETIONS and _may_be_an_earlier_reply(job)
        run = self._run_uncached if may_be_cached else self._run
        chunk, choice = await run(call, min(job.alternatives or 0, _LONGEST_LIST), caller)
        with expected_shape():
            self._check_text(chunk.entries, choice)
            chunk.end_token = chunk.finish != "length" and chunk.entries[-1].id in self.end_tokens
        if job.alternatives is None:
            chunk.entries = [Entry(entry.id) for entry in chunk.entries]
        return chunk

    async def _run(self, call: Call, count: int, caller: Caller) -> tuple[Chunk, Json]:
        return await (self._with_lists(call, count, caller) if count else self._picks(call, {}, caller))

    async def _run_uncached(self, call: Call, count: int, caller: Caller) -> tuple[Chunk, Json]:
        """A prompt that is exactly an earlier prompt and its reply is cached whole, and ends the server's batching.

        A longer prompt takes its place in the cache. With a seed, a request is not batched, and can only fail alone.
        """
        seed = {"seed": call.body.get("seed", random.getrandbits(31))}
        end = self.vocabulary.join([min(self.end_tokens, default=0)] * 2).decode(errors="ignore")
        longer = Call(call.path, {"prompt": call.body["prompt"] + end, "max_tokens": 1}, None)
        evictions = 0
        async with self._turn:
            while True:
                await self.send(longer, seed, caller)
                evictions += 1
                try:
                    return await self._run(replace(call, body=seed | call.body), count, caller)
                except ApiError as error:  # a call that did not wait its turn may have cached the prompt again
                    if error.code != ErrorCode.UPSTREAM_UNREACHABLE or evictions == _MOST_EVICTIONS:
                        raise

    async def _picks(self, call: Call, seeded: Json, caller: Caller) -> tuple[Chunk, Json]:
        chunk, choice = await self.send(call, seeded | {"logprobs": True}, caller)
        with expected_shape():
            chunk.entries = [measured(entry["id"], entry["logprob"], (), 0) for entry in choice["logprobs"]["content"]]
        return chunk, choice

    async def _with_lists(self, call: Call, count: int, caller: Caller) -> tuple[Chunk, Json]:
        """A greedy pick heads its list, unless it ties. Other picks take a second run, with the same seed."""
        is_greedy = call.body.get("temperature") == 0
        seeded = {} if is_greedy else {"seed": call.body.get("seed", random.getrandbits(31))}
        chunk, first = await self.send(call, seeded | {"top_logprobs": max(count, 2)}, caller)
        with expected_shape():
            rows = [_sorted_row(entry) for entry in first["logprobs"]["content"]]
            if is_greedy and all(row[0][1] > row[1][1] for row in rows):
                chunk.entries = [measured(*row[0], row, count) for row in rows]
                return chunk, first

        chunk, second = await self._picks(call, seeded, caller)
        # A near tie may lead the runs apart. The entries then get no lists, and are rescored or refused.
        with expected_shape():
            if _said(first) == _said(second) and _are_lists_of(rows, chunk.entries):
                pairs = zip(chunk.entries, rows, strict=True)
                chunk.entries = [measured(entry.id, entry.logprob, row, count) for entry, row in pairs]
        return chunk, second

    def _check_text(self, entries: Sequence[Entry], choice: Json) -> None:
        """The server takes spaces, thoughts and stop strings out of the text, and adds nothing to it."""
        if "text" in choice:  # the proxy holds a chat's message against its tokens
            spelled = iter(self.vocabulary.join(entry.id for entry in entries).decode(errors="replace"))
            if not all(letter in spelled for letter in "".join(choice["text"].replace("\ufffd", "").split())):
                raise UpstreamFault("The upstream's text is not what its tokens spell.", clause=Clause.C2)

    async def score(
        self, tokens: Sequence[int], positions: Sequence[int], alternatives: int, caller: Caller
    ) -> list[Entry]:
        """Nothing is known, as the profile says."""
        return [Entry(tokens[position]) for position in positions]

    async def score_next(
        self, prefix: Sequence[int], tokens: Sequence[int], alternatives: int, caller: Caller
    ) -> list[Entry]:
        return [Entry(token) for token in tokens]


def _may_be_an_earlier_reply(job: Job) -> bool:
    """A new turn cannot. Under a bias, the prompt may be that of a penalty's next step."""
    return "messages" not in job.fields or not has_usual_ending(job.fields) or "logit_bias" in job.fields


def _sorted_row(entry: Json) -> list[Alternative]:
    return sorted(((other["id"], other["logprob"]) for other in entry["top_logprobs"]), key=lambda pair: -pair[1])


def _said(choice: Json) -> object:
    """Without the ids of calls, which each run draws anew."""
    message = choice.get("message") or {}
    calls = [call["function"] for call in message.get("tool_calls") or ()]
    return choice.get("text"), message.get("content"), message.get("reasoning"), calls


def _are_lists_of(rows: Sequence[Sequence[Alternative]], entries: Sequence[Entry]) -> bool:
    """Each pick must have its value in its list, or lie below the list."""

    def fits(row: Sequence[Alternative], entry: Entry) -> bool:
        value, listed = entry.logprob or 0.0, dict(row).get(entry.id)
        return value <= row[-1][1] + _ROUNDING if listed is None else abs(value - listed) <= _ROUNDING

    return len(rows) == len(entries) and all(map(fits, rows, entries))
