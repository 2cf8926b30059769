"""The base for a server that has OpenAI's routes, takes prompts only as text, and gives entries in its own way."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

from logparity_adapters.client.upstream import Upstream
from logparity_adapters.common import probes
from logparity_adapters.common.driver import ServerDriver, TokenizingDriver
from logparity_adapters.common.openai_replies import finish_reason, whole_chunk
from logparity_adapters.common.relay import TEXT_FIELDS, VLLM_FIELDS
from logparity_adapters.common.server import UNIMPLEMENTED_FIELDS, VENDOR_STEERING_FIELDS
from logparity_adapters.tokenizing.endings import miss_ending
from logparity_adapters.tokenizing.tokenizer import unspellable
from logparity_contract import paths
from logparity_contract.backend import Chunks, Detail, Job
from logparity_contract.caller import Caller
from logparity_contract.clauses import Clause
from logparity_contract.entries import Chunk, Json, message_as_delta
from logparity_contract.errors import ApiError, ErrorCode, Unsupported
from logparity_contract.fields import first_set
from logparity_contract.profile import PlainChat, Profile
from logparity_contract.prompt import Prompt
from logparity_contract.requests import has_usual_ending
from logparity_contract.sampling import (
    BOOKKEEPING_FIELDS,
    ENDING_FIELDS,
    GRAMMAR_FIELDS,
    NEUTRAL_SAMPLING,
    PENALTY_FIELDS,
)

# Neither server knows these, and each drops what it does not know.
UNKNOWN_FIELDS = UNIMPLEMENTED_FIELDS | VENDOR_STEERING_FIELDS | GRAMMAR_FIELDS | {"ignore_eos", "reasoning_effort"}
SHARED_LIMITS = {
    Clause.T4: "a text that the server splits in its own way",
    Clause.L4: "ids that no text gives",
    Clause.C6: "a continued message together with tools or a schema",
}
_MISREAD_FIELDS = TEXT_FIELDS | VLLM_FIELDS | {"n", *PENALTY_FIELDS}
_TEMPLATE_FIELDS = frozenset({"messages", "continue_final_message", "add_generation_prompt", "add_special_tokens"})
_PLAIN_CHAT_FIELDS = BOOKKEEPING_FIELDS | ENDING_FIELDS | _TEMPLATE_FIELDS | {*NEUTRAL_SAMPLING, "seed", "logit_bias"}


def is_misread(fields: Json, names: frozenset[str], bounds: Mapping[str, tuple[float, float]]) -> bool:
    """Whether an unvalidated request says something with one of `names`, or has a number outside its bounds."""
    if None in fields.values() or first_set(fields, _MISREAD_FIELDS | names):  # both fail on most nulls
        return True
    return not all(
        isinstance(fields[name], int | float) and low <= fields[name] <= high
        for name, (low, high) in bounds.items()
        if name in fields
    )


@dataclass(frozen=True, slots=True)
class Call:
    """One request to either route."""

    path: str
    body: Json
    prompt: Prompt | None  # None where it is unknown, or does not matter
    input_field: str = "prompt"  # of the caller's request


@dataclass(frozen=True, kw_only=True)
class DialectDriver(TokenizingDriver, ServerDriver):
    """No call is streamed: neither server's streams have all entries."""

    own_fields: ClassVar[frozenset[str]]  # that both routes take alike

    upstream: Upstream
    renders_like_us: bool

    @abstractmethod
    async def probe(self, context_length: int, caller: Caller) -> Profile: ...

    @abstractmethod
    def translate(self, fields: Json) -> Json:
        """OpenAI's fields as the server takes them."""

    @abstractmethod
    async def with_entries(self, call: Call, job: Job, caller: Caller) -> Chunk: ...

    async def generate(self, prompt: Prompt, job: Job, caller: Caller) -> Chunks:
        if (text := await self.tokenizer.text_of(prompt.ids, caller, prompt.text)) is None:
            raise unspellable()
        fields = {name: value for name, value in job.fields.items() if name not in _TEMPLATE_FIELDS}
        input_field = "messages" if "messages" in job.fields else "prompt"
        call = Call(paths.COMPLETIONS, self.translate(fields) | {"prompt": text}, prompt, input_field)
        if job.detail is Detail.TEXT:
            chunk = await self.as_text(replace(call, prompt=None), job, caller)
            chunk.usage.pop("prompt_tokens", None)  # no value rests on how the server has split the text
            yield chunk
        else:
            yield await self.with_entries(call, job, caller)

    async def chat(self, job: Job, caller: Caller) -> Chunks:
        """The server closes a final assistant message, whatever the request says."""
        if job.fields.get("continue_final_message") or job.fields.get("add_generation_prompt") is False:
            miss_ending(job, caller)
        body = self.translate(dict(job.fields))
        if job.detail is Detail.TEXT:
            yield await self.as_text(Call(paths.CHAT, body, None, "messages"), job, caller)
            return
        is_plain = all(isinstance(message.get("content"), str) for message in job.fields["messages"])
        prompt = await self.encode_chat(job.fields, caller) if self.renders_like_us and is_plain else None
        chunk = await self.with_entries(Call(paths.CHAT, body, prompt, "messages"), job, caller)
        if chunk.prompt_ids is None and not has_usual_ending(job.fields):
            miss_ending(job, caller)
        yield chunk

    async def as_text(self, call: Call, job: Job, caller: Caller) -> Chunk:
        chunk, choice = await self.send(call, {}, caller)
        if chunk.message is None:
            chunk.message = {"content": choice.get("text")}
        elif job.stream:
            chunk.message = message_as_delta(chunk.message)
        return chunk

    async def send(self, call: Call, asking: Json, caller: Caller) -> tuple[Chunk, Json]:
        """A chunk without entries, and the choice as it came. The chunk has the prompt's ids if they were read."""
        choices: list[Json] = []

        def read(_reply: Json, choice: Json) -> Chunk:
            choices.append(choice)
            return Chunk(message=choice.get("message"), finish=finish_reason(choice))

        try:
            body = call.body | asking | {"model": caller.model}
            chunk = await whole_chunk(self.upstream, call.path, body, caller, read)
        except ApiError as error:
            if error.code == ErrorCode.CONTEXT_LENGTH_EXCEEDED:  # only the server knows its context
                error.param = call.input_field
            raise
        if call.prompt is not None and chunk.usage.get("prompt_tokens") == len(call.prompt.ids):
            chunk.prompt_ids = call.prompt.ids
        elif call.prompt is not None and call.path == paths.COMPLETIONS:
            problem = "The backend split this text into other tokens than its tokenizer's files give"
            raise Unsupported(Clause.T4, problem, "Check --tokenizer, or ask for no logprobs")
        return chunk, choices[0]

    async def plain_chat(self, caller: Caller) -> PlainChat | None:
        """Chat takes the token route if the server renders as we do, and some text gives that prompt."""
        if not self.renders_like_us:
            return None
        prompt = await self.encode_chat({"messages": probes.CONVERSATION}, caller)
        if await self.tokenizer.text_of(prompt.ids, caller, prompt.text) is None:
            return None
        return PlainChat(fields=_PLAIN_CHAT_FIELDS | self.own_fields, simple_only=True, has_chat_defaults=True)
