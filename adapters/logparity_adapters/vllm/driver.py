"""Generating and scoring on vLLM."""

from collections.abc import Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import Any

from logparity_adapters.client.reading import expected_shape, token_ids
from logparity_adapters.client.upstream import Upstream
from logparity_adapters.common.driver import ServerDriver, TokenizingDriver
from logparity_adapters.common.openai_replies import message_chunks, openai_chunks
from logparity_adapters.tokenizing.endings import continuable, continued_by_format, miss_ending, miss_prompt
from logparity_adapters.vllm import replies
from logparity_adapters.vllm.adapters import Adapters
from logparity_adapters.vllm.chat_parser import ChatParser
from logparity_adapters.vllm.device import Device
from logparity_adapters.vllm.media import MediaPrompt
from logparity_adapters.vllm.parts import Garbled
from logparity_adapters.vllm.scoring import Launch, Scorer
from logparity_contract import paths
from logparity_contract.backend import Chunks, Detail, Job
from logparity_contract.caller import Caller
from logparity_contract.entries import Alternatives, Chunk, Entry, Json
from logparity_contract.formats import ReplyFormat
from logparity_contract.profile import USUAL_ALTERNATIVES, Scoring
from logparity_contract.prompt import Prompt
from logparity_contract.sampling import NEUTRAL_SAMPLING, TEMPLATE_FIELDS, TOOL_FIELDS

WEIGHT_INFO = "/weight_info"
_BY_ID = {"return_token_ids": True, "return_tokens_as_token_ids": True}
# These shape a chat's prompt, and `/tokenize` ignores them, as it does a message's `reasoning_content`.
_ONLY_IN_CHAT = frozenset({"reasoning_effort", "tool_choice", "documents", "response_format"})
_SHAPING_FIELDS = TEMPLATE_FIELDS | _ONLY_IN_CHAT


@dataclass(frozen=True, kw_only=True)
class VllmDriver(TokenizingDriver, ServerDriver):
    upstream: Upstream
    launch: Launch
    device: Device
    adapters: Adapters
    tokenizes: bool = True  # whether `/tokenize` can be reached, and gives the prompts that generating reads
    continues_by: ReplyFormat | None = None  # set where the server would close a message that is to be continued
    garbled: Garbled = field(default_factory=Garbled)
    names_weights: bool = False  # whether it has the routes that update them, among which one gives their version
    media: MediaPrompt | None = None  # with which all ids are read, in a driver for one conversation
    _parser: ChatParser = field(default_factory=ChatParser)

    @property
    def _scorer(self) -> Scorer:
        return Scorer(self.step, self.vocabulary.size, self.launch)

    async def encode_chat(self, fields: Mapping[str, Any], caller: Caller) -> Prompt:
        if refusal := self.garbled.refusal(fields["messages"]):
            caller.miss(refusal)
        if self.continues_by is not None and _is_unfinished(fields):
            return await continued_by_format(fields, self.continues_by, self, self.vocabulary, caller)
        body = continuable({name: value for name, value in fields.items() if name in _SHAPING_FIELDS})
        path, key = paths.TOKENIZE, "tokens"
        has_thoughts = any("reasoning_content" in message for message in body["messages"])
        if has_thoughts or not (self.tokenizes and _ONLY_IN_CHAT.isdisjoint(body)):
            path, key = paths.CHAT, "prompt_token_ids"
            body |= {"max_tokens": 1, "temperature": 0, "return_token_ids": True}
        reply = await self.upstream.post(path, body | {"model": caller.model}, caller)
        with expected_shape():
            return Prompt.from_ids(token_ids(reply[key]), self.vocabulary)

    async def with_media(self, fields: Mapping[str, Any], caller: Caller) -> "VllmDriver":
        # A forced token takes an alternative's place in chat's lists, so prompts are scored whole, and not in steps.
        launch = replace(self.launch, cache_block=None, lists_chosen_ids=False)
        return replace(self, launch=launch, media=MediaPrompt(fields, self.upstream, self.tokenizer))

    def cautious(self) -> "VllmDriver":
        """Prompt logprobs are raw in both modes, and normalising logits does no harm to logprobs."""
        if self.launch.meaning == "logits":
            return self
        return replace(self, launch=replace(self.launch, meaning=None, lists_chosen_ids=False))

    @property
    def mixes_adapters(self) -> bool:
        return self.device.takes_adapters and self.device.may_be_cpu

    def _defuse(self, fields: Json) -> Json:
        return continuable(self.device.defuse(fields))

    def generate(self, prompt: Prompt, job: Job, caller: Caller) -> Chunks:
        body = self._body(job, caller) | {"prompt": prompt.ids}
        if "messages" in body:
            room = {"max_tokens": self.launch.context_length - len(prompt.ids)}
            body = room | {name: value for name, value in body.items() if name not in TEMPLATE_FIELDS | TOOL_FIELDS}
        if job.alternatives is not None:
            body["logprobs"] = job.alternatives

        witness = self.witness_after(prompt.ids)

        def read(_reply: Json, choice: Json) -> Chunk:
            witness.check(choice["token_ids"] or (), choice.get("text"))
            return replies.completion_chunk(choice, job, prompt.ids, self.end_tokens)

        chunks = openai_chunks(self.upstream, paths.COMPLETIONS, body, caller, read, stream=job.stream, joins=True)
        return self._from_one_model(witness.before_any_leaves(chunks, job), job, caller)

    def chat(self, job: Job, caller: Caller) -> Chunks:
        if self.continues_by is not None and _is_unfinished(job.fields):
            miss_ending(job, caller)
        if refusal := self.garbled.refusal(job.fields["messages"]):
            miss_prompt(refusal, job, caller)
        if job.detail is Detail.TEXT:
            body = self._defuse(dict(job.fields))
            return message_chunks(self.upstream, paths.CHAT, body, caller, stream=job.stream)
        body = self._body(job, caller)
        if job.alternatives is not None:
            # One more, because the picked token takes a place in the list.
            listed = min(job.alternatives + 1, self.launch.listed_at_most) if job.alternatives else 0
            body |= {"logprobs": True, "top_logprobs": listed}

        def read(reply: Json, choice: Json) -> Chunk:
            return replies.chat_chunk(reply, choice, job, self.end_tokens)

        chunks = openai_chunks(
            self.upstream,
            paths.CHAT,
            body,
            caller,
            read,
            stream=job.stream,
            joins=True,
            parse_whole=self._parser.parse,
        )
        return self._from_one_model(chunks, job, caller)

    def _from_one_model(self, chunks: Chunks, job: Job, caller: Caller) -> Chunks:
        can_change = self.names_weights or self.mixes_adapters
        return self._watched(chunks, caller) if can_change and job.detail > Detail.TEXT else chunks

    async def _watched(self, chunks: Chunks, caller: Caller) -> Chunks:
        """No reply names its weights, so their version is read before a request's first call and after each (F6)."""
        async with aclosing(chunks):
            if caller.weights is None:
                await self.note_weights(caller)
            async for chunk in chunks:
                if chunk.finish:
                    await self.note_weights(caller)
                yield chunk

    async def note_weights(self, caller: Caller) -> None:
        if self.mixes_adapters:
            await self.adapters.check_base(caller)
        if self.names_weights and not caller.probing and (about := await self.upstream.find(WEIGHT_INFO, caller)):
            with expected_shape():
                caller.saw_weights(about["weight_version"])

    async def score(
        self, tokens: Sequence[int], positions: Sequence[int], alternatives: int, caller: Caller
    ) -> list[Entry]:
        return await self._scorer.score(tokens, positions, alternatives, caller)

    async def rescore(
        self, tokens: Sequence[int], positions: Sequence[int], alternatives: int, caller: Caller
    ) -> list[Entry]:
        return await self._scorer.rescore(tokens, positions, alternatives, caller)

    def cost_of_rescoring_early(self, positions: Sequence[int], caller: Caller) -> int:
        return self._scorer.cost_of_rescoring_early(positions, caller)

    async def score_with_ranks(
        self, tokens: Sequence[int], positions: Sequence[int], alternatives: int, caller: Caller
    ) -> list[Entry]:
        return await self._scorer.score(tokens, positions, alternatives, caller, may_step=False)

    async def next_best(
        self, prefix: Sequence[int], count: int, temperature: float | None, caller: Caller
    ) -> Alternatives:
        if self.launch.meaning == "logits":
            (entry,) = await self._scorer.score_next(prefix, prefix[-1:], count, caller)
            return entry.top
        if self.media is not None:
            return await self._scorer.best(prefix, count, temperature, caller)
        return await super().next_best(prefix, count, temperature, caller)

    async def score_next(
        self, prefix: Sequence[int], tokens: Sequence[int], alternatives: int, caller: Caller
    ) -> list[Entry]:
        if self.launch.meaning is None:
            listed = min(self.launch.listed_at_most, USUAL_ALTERNATIVES)
            return await self.score_each_next(prefix, tokens, alternatives, caller, listed=listed)
        return await self._scorer.score_next(prefix, tokens, alternatives, caller)

    def scoring_cost(self, length: int, first: int, scoring: Scoring) -> int:
        return min(length, self._scorer.stepping_cost(range(first, length)))

    async def step(self, tokens: Sequence[int], options: Mapping[str, Any], caller: Caller) -> Json:
        """One greedy token with nothing to influence it but `options`."""
        job = Job(fields={**NEUTRAL_SAMPLING, **caller.identity, "temperature": 0, "max_tokens": 1, **options})
        if caller.weights is None:
            await self.note_weights(caller)
        read = self._complete if self.media is None else self.media.complete
        choice = await read(tokens, self._body(job, caller), caller)
        await self.note_weights(caller)
        return choice

    async def _complete(self, tokens: Sequence[int], body: Json, caller: Caller) -> Json:
        forced = allowed if len(allowed := body.get("allowed_token_ids", ())) == 1 else None
        if forced:  # its id is known, and with it the reply would repeat all of the prompt's
            body = body | {"return_token_ids": False}
        reply = await self.upstream.post(paths.COMPLETIONS, body | {"prompt": tokens}, caller)
        with expected_shape():
            choice = dict(reply["choices"][0])
            if body.get("logprobs") != 0:  # those come in crowds, for the tokens that a first call has not listed
                self.witness_after(tokens).check(forced or choice.get("token_ids") or (), choice.get("text"))
            return choice

    def _body(self, job: Job, caller: Caller) -> Json:
        body = self.adapters.with_salt(self._defuse({**job.fields, "model": caller.model, **_BY_ID}), caller)
        if "regex" in body:  # as `/generate` clients name it
            body["structured_outputs"] = {"regex": body.pop("regex")}
        if job.prompt_alternatives is not None:
            body["prompt_logprobs"] = job.prompt_alternatives
        return body


def _is_unfinished(fields: Mapping[str, Any]) -> bool:
    return bool(fields.get("continue_final_message")) or fields.get("add_generation_prompt") is False
