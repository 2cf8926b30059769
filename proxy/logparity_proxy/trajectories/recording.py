"""One request of a trajectory: it is noted, generated, and stored before its reply ends; or given again (J1, J4)."""

import asyncio
import os
from array import array
from collections.abc import Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from logparity_contract.backend import Chunks
from logparity_contract.clauses import Clause
from logparity_contract.entries import Alternatives, Chunk, Entry, Json, message_as_delta
from logparity_contract.errors import ApiError, InvalidRequest, Unsupported
from logparity_contract.offload import offload
from logparity_contract.prompt import shared_length
from logparity_contract.requests import ChatRequest, text_of
from logparity_contract.sampling import (
    NEUTRAL_SAMPLING,
    SAMPLING_FIELDS,
    TOOL_FIELDS,
    SamplingSetting,
    active_settings,
    asks_for_tool_grammar,
)
from logparity_proxy.generation import pipeline
from logparity_proxy.generation.aligning import Aligner
from logparity_proxy.planning.memory import cost_of_entries
from logparity_proxy.reading.deltas import JoinedMessage
from logparity_proxy.trajectories import records
from logparity_proxy.trajectories.history import Conversation, digest, find_place, message_digest
from logparity_proxy.trajectories.prompting import StoredPrompter, TurnPrompter
from logparity_proxy.trajectories.records import ID_BYTES, Reason, Reply, Status, Trajectory, Turn
from logparity_proxy.trajectories.store import Asker, Intent, Store

_POLL_SECONDS, _POLLS = 0.1, 6000  # a retry waits so long for an attempt that still runs
_COPIES = 2  # of a stored trajectory, that a request holds in memory
_REFUSED = range(400, 499)
_KEPT_FIELDS = ("seed", "lora_path", "lora")
_CONSTRAINTS = SamplingSetting.GRAMMAR | SamplingSetting.OTHER


class _Choice:
    """What has been sampled so far."""

    def __init__(self) -> None:
        self.prompt: Sequence[int] = ()
        self.entries: list[Entry] = []
        self.message = JoinedMessage()
        self.last = Chunk()


class _StoredPrompt(NamedTuple):
    reason: Reason | None
    base: int | None
    kept: int
    added: bytes


class Recording:
    """Call `begin`, then `choices`; and `give_up` if anything fails before those are read."""

    _trajectory: Trajectory
    _turns: list[Turn]
    _prompter: TurnPrompter
    _prepared: pipeline.Prepared

    def __init__(self, store: Store, asked: ChatRequest, admitted: pipeline.Admitted) -> None:
        _check(asked)
        self._store = store
        self._asked = asked
        self._admitted = admitted
        self._name = ""
        self._request = os.urandom(8)
        self._choices: list[_Choice] = []
        self._is_over = False

    async def begin(self, asker: Asker, body: bytes, *, is_retry: bool) -> None:
        """`body` is a digest of the request as it was sent."""
        asked, self._name = self._asked, asker.id
        reading = partial(Conversation, asked.messages, is_continued=asked.continue_final_message)
        self._conversation = await offload(4 * len(self._admitted.body), reading)
        intent = Intent(
            request=self._request,
            body=body,
            conversation=self._conversation.prefixes[-1],
            choices=asked.n,
            mode=asked.logprobs_mode or self._admitted.policy.mode,
            is_retry=is_retry,
        )
        for _ in range(_POLLS):
            self._trajectory, self._turns = await self._store.begin(asker, intent)
            if self._turns[0].request == self._request or self._turns[0].status == Status.DONE:
                break
            await asyncio.sleep(_POLL_SECONDS)
        else:
            self._trajectory, self._turns = await self._store.begin(asker, replace(intent, is_retry=False))
        await self._admitted.caller.memory.use(_COPIES * self._trajectory.size)
        self._replies = self._trajectory.replies

    async def choices(self, *, in_slices: bool) -> tuple[pipeline.Prepared, list[Chunks]]:
        """As the client has asked for them."""
        if self._turns[0].request != self._request:
            self._is_over = True
            sources = await self._stored(in_slices=in_slices)
        else:
            sources = await self._generated(in_slices=in_slices)
        return self._prepared._replace(request=self._asked), sources

    def give_up(self, error: BaseException) -> None:
        if self._is_over:
            return
        self._is_over = True
        has_tokens = any(choice.entries for choice in self._choices)
        if isinstance(error, ApiError) and error.status in _REFUSED and not has_tokens:
            self._store.withdraw(self._name, self._request)
        else:
            self._store.cut(self._name, self._request, self._as_replies() if has_tokens else {})

    async def _generated(self, *, in_slices: bool) -> list[Chunks]:
        admitted, trajectory = self._admitted, self._trajectory
        finding = partial(find_place, self._conversation, trajectory, self._replies)
        self._place = await offload(4 * len(admitted.body), finding)
        fields = self._asked.job_fields()
        self._prompter = TurnPrompter(self._place, self._replies, trajectory.history, fields, admitted.caller)
        self._prepared = await pipeline.prepare(self._with_values(self._place.messages), admitted, self._prompter)
        sources = pipeline.choices(
            self._prepared._replace(shows_entries=self._asked.asks_for_tokens), in_slices=in_slices
        )
        self._choices = [_Choice() for _ in sources]
        return list(map(self._recorded, sources, self._choices))

    def _with_values(self, messages: list[Json]) -> ChatRequest:
        """A sample must say how it was drawn, so no default of the server's may apply."""
        asked = self._asked
        update: Json = {name: value for name, value in NEUTRAL_SAMPLING.items() if getattr(asked, name) is None}
        update |= {"messages": messages, "logprobs": True, "return_token_ids": True}
        update["logprobs_timing"] = "with-text" if asked.asks_for_tokens else "trailing"
        return asked.model_copy(update=update)

    async def _recorded(self, source: Chunks, choice: _Choice) -> Chunks:
        memory, is_kept = self._admitted.caller.memory, self._prepared.plan.streams
        try:
            async with aclosing(source):
                async for chunk in source:
                    if is_kept:
                        await memory.use(cost_of_entries(len(chunk.entries), self._asked.listed))
                    choice.prompt = choice.prompt or chunk.prompt_ids or ()
                    choice.entries += chunk.entries
                    choice.message.add(chunk)
                    choice.last = chunk
                    if chunk.finish and all(other.last.finish for other in self._choices):
                        await self._end()
                    yield self._as_asked(chunk, choice.message.is_plain)
        except BaseException as error:
            if not (choice.last.finish and isinstance(error, GeneratorExit)):
                self.give_up(error)
            raise

    async def _end(self) -> None:
        for choice in self._choices:
            if not choice.prompt or any(entry.logprob is None for entry in choice.entries):
                problem = "The backend does not give this turn's ids and all of their values"
                raise Unsupported(Clause.J5, problem, self._prepared.model.profile.remedy(Clause.V1))
        await self._store.end(self._name, self._request, self._as_replies())
        self._is_over = True

    def _as_asked(self, chunk: Chunk, is_plain: bool) -> Chunk:
        """Without the entries that only the store needs (C2, C3)."""
        if not self._asked.asks_for_tokens:
            return replace(chunk, entries=[])
        if self._asked.return_token_ids or not chunk.finish:
            return chunk
        entries, overrun = chunk.entries[: -1 if chunk.end_token else None], 0 if chunk.end_token else chunk.overrun
        literal = self._prepared.model.vocabulary.literal
        while is_plain and entries and 0 < (size := len(literal(entries[-1].id))) <= overrun:
            overrun -= size
            entries.pop()
        return replace(chunk, entries=entries)

    def _as_replies(self) -> dict[int, Reply]:
        """The choices have one prompt, which only the first holds."""
        begun = {turn.number: choice for turn, choice in zip(self._turns, self._choices, strict=True) if choice.prompt}
        first = min(begun)
        prompt = self._as_difference(begun[first].prompt)
        same = prompt._replace(base=first, kept=len(begun[first].prompt), added=b"")
        sampling = _sampling(self._prepared.request.job_fields(), self._asked)
        return {
            number: self._as_reply(choice, prompt if number == first else same, sampling)
            for number, choice in begun.items()
        }

    def _as_difference(self, ids: Sequence[int]) -> _StoredPrompt:
        """Also a new segment shares much with the turn before it. In full, the store would grow as a square does."""
        base = max(self._replies, default=None) if self._place.parent is None else self._place.parent
        before = b"" if base is None else records.tokens_of(self._replies[base], self._replies)
        prompt = records.packed(ids)
        is_continued = prompt.startswith(before)
        kept = (len(before) if is_continued else shared_length(before, prompt)) // ID_BYTES
        reason = self._prompter.reason or (None if is_continued else Reason.RETOKENIZED)
        return _StoredPrompt(reason, base, kept, prompt[kept * ID_BYTES :])

    def _as_reply(self, choice: _Choice, prompt: _StoredPrompt, sampling: Json) -> Reply:
        conversation, prompter, caller = self._conversation, self._prompter, self._admitted.caller
        message = _with_beginning(choice.message.whole(), conversation)
        said = message_digest(message)
        return Reply(
            parent=self._place.parent,
            reason=prompt.reason,
            position=conversation.position,
            message=message,
            message_digest=said,
            digest=digest(conversation.prefixes[conversation.position], said),
            base=prompt.base,
            kept=prompt.kept,
            added=prompt.added,
            sampled=records.packed([entry.id for entry in choice.entries]),
            logprobs=array("d", [entry.logprob or 0.0 for entry in choice.entries]).tobytes(),
            model=caller.model,
            vocabulary=self._prepared.model.vocabulary.digest,
            settings=prompter.settings,
            rendered=prompter.rendered,
            sampling=sampling,
            weights=caller.weights,
            finish=choice.last.finish,
            inexact=[clause for clause in caller.inexact if clause is not Clause.C7],
            end_token=choice.last.end_token,
            overrun=choice.last.overrun,
            stopped_by=choice.last.stopped_by,
            usage=choice.last.usage,
            alternatives=[list(entry.top) for entry in choice.entries] if self._asked.listed else [],
        )

    async def _stored(self, *, in_slices: bool) -> list[Chunks]:
        replies = [self._replies[turn.number] for turn in self._turns]
        tokens = records.tokens_of(replies[0], self._replies)
        prompt = records.unpacked(tokens[: len(tokens) - len(replies[0].sampled)])
        prompter = StoredPrompter(prompt, self._asked.job_fields())
        self._prepared = await pipeline.prepare(self._with_values(self._asked.messages), self._admitted, prompter)
        self._admitted.caller.weights = replies[0].weights
        for clause in replies[0].inexact:
            self._admitted.caller.mark(Clause(clause))
        return [self._again(reply, prompt, in_slices=in_slices) for reply in replies]

    async def _again(self, reply: Reply, prompt: list[int], *, in_slices: bool) -> Chunks:
        prepared, message = self._prepared, _without_beginning(reply.message, self._conversation)
        entries = list(map(Entry, records.unpacked(reply.sampled), array("d", reply.logprobs)))
        for entry, top in zip(entries, reply.alternatives, strict=False):
            entry.top = Alternatives.of(top)
        whole = Chunk(
            entries,
            message=message_as_delta(message) if self._asked.stream else message,
            finish=reply.finish,
            end_token=reply.end_token,
            overrun=reply.overrun,
            stopped_by=reply.stopped_by,
            prompt_ids=prompt,
            usage=reply.usage,
        )
        chunks = [whole]
        if self._asked.logprobs and (in_slices or self._asked.stream):
            reader = partial(pipeline.reader_for, prepared, next(iter(prepared.prompts), None))
            aligner = Aligner(prepared.plan, prepared.model.vocabulary, prepared.caller, reader, in_slices=True)
            chunks = aligner.advance(whole)
        joined = JoinedMessage()
        joined.add(Chunk(message=message))
        for chunk in chunks:
            yield self._as_asked(chunk, joined.is_plain)


def _check(asked: ChatRequest) -> None:
    if asked.has_media:
        raise Unsupported(Clause.J1, "A sample holds only token ids, and no media", "Send text", param="messages")
    if asked.prompt_logprobs is not None:
        raise InvalidRequest("prompt_logprobs", "cannot go with a trajectory")
    if "input_ids" in (asked.model_extra or {}):
        raise InvalidRequest("input_ids", "cannot go with a trajectory, which makes the ids itself")
    if asked.continue_final_message and asked.messages[-1]["role"] != "assistant":
        raise InvalidRequest("continue_final_message", "needs a final message of the assistant's")


def _sampling(fields: Mapping[str, object], asked: ChatRequest) -> Json:
    """The settings that moved the picks. `constrained` stands for a bias, a grammar or an unknown field."""
    kept = {name: fields[name] for name in _KEPT_FIELDS if name in fields}
    moved = {name: fields[name] for name, (_, neutral) in SAMPLING_FIELDS.items() if fields[name] != neutral}
    others = {name: value for name, value in fields.items() if name not in TOOL_FIELDS}
    is_constrained = active_settings(others, {}) & _CONSTRAINTS or asks_for_tool_grammar(fields) or asked.logit_bias
    return {"temperature": fields["temperature"]} | moved | kept | ({"constrained": True} if is_constrained else {})


def _with_beginning(message: Json, conversation: Conversation) -> Json:
    """A continued message comes back as one."""
    if conversation.position == len(conversation.messages):
        return message
    begun = conversation.messages[-1]
    return begun | message | {"content": text_of(begun) + message["content"]}


def _without_beginning(message: Json, conversation: Conversation) -> Json:
    if conversation.position == len(conversation.messages):
        return message
    return message | {"content": message["content"].removeprefix(text_of(conversation.messages[-1]))}
