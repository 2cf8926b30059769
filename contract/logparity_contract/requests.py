"""Requests, validated. Whatever passes here is safe to send to any server, given ids inside its vocabulary."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import CoreSchema

from logparity_contract.entries import Json
from logparity_contract.errors import InvalidRequest
from logparity_contract.profile import MAX_ALTERNATIVES
from logparity_contract.sampling import Mode

MAX_CHOICES = 128
MAX_SEQUENCES = 4096
MAX_STOPS = 32
MAX_CHOSEN_IDS = 128
MAX_STOP_LENGTH = 1024
SMALLEST_TOP_P = 1e-9

Timing = Literal["auto", "with-text", "trailing"]
Alternatives = Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Count = Annotated[int, Field(ge=0, lt=2**31)]


class Shape(BaseModel):
    model_config = ConfigDict(extra="allow")  # not strict: servers take `logprobs: 1` and `max_tokens: 4.0`

    @classmethod
    def __get_pydantic_core_schema__(cls, source: type[BaseModel], handler: GetCoreSchemaHandler, /) -> CoreSchema:
        """Otherwise each wrong item of a list gets an error of its own, at many times the item's size."""
        waiting: list[Any] = [schema := handler(source)]
        while waiting:
            if isinstance(part := waiting.pop(), dict):
                if part.get("type") in ("list", "tuple", "dict"):
                    part["fail_fast"] = True
                waiting += [value for name, value in part.items() if name not in ("default", "metadata")]
        return schema

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> Self:
        try:
            # To OpenAI, null means "left out".
            return cls.model_validate({name: value for name, value in document.items() if value is not None})
        except ValidationError as error:
            first = error.errors(include_input=False, include_url=False)[0]
            path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"])
            raise InvalidRequest(path.lstrip("."), first["msg"].removeprefix("Value error, ")) from None


class StreamOptions(Shape):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class GenerationRequest(Shape):
    """What chat and completion requests share."""

    input_field: ClassVar[str]
    # The proxy answers these itself, so a job does not carry them.
    _OWN_FIELDS: ClassVar[frozenset[str]] = frozenset(
        {"model", "n", "stream", "stream_options", "prompt", "echo", "logprobs", "top_logprobs", "prompt_logprobs"}
        | {"return_token_ids", "return_tokens_as_token_ids", "logit_bias", "max_completion_tokens", "best_of"}
        | {"logprobs_mode", "logprobs_timing", "logprob_token_ids", "field_probabilities"}
    )

    model: str | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    best_of: Annotated[int, Field(ge=1)] | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    echo: bool = False
    max_tokens: Count | None = None
    min_tokens: Count = 0
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None  # OpenAI stops at 2, and servers do not
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Field(gt=0, le=2)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    logit_bias: Any = None  # checked against the vocabulary
    stop: list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]] = Field(default_factory=list, max_length=MAX_STOPS)
    stop_token_ids: list[int] = Field(default_factory=list)  # a plain default would be deep-copied each time
    allowed_token_ids: list[int] | None = Field(default=None, min_length=1)
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    no_stop_trim: bool = False
    add_special_tokens: bool | None = None
    response_format: Json | None = None
    logprobs_mode: Mode | None = None
    logprobs_timing: Timing | None = None
    logprob_token_ids: list[int] = Field(default_factory=list, max_length=MAX_CHOSEN_IDS)
    prompt_logprobs: Alternatives | None = None
    field_probabilities: bool = False
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    cache_salt: str | None = None
    lora_path: str | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _stop_as_list(cls, stop: Any) -> Any:
        stops = [stop] if isinstance(stop, str) else stop
        return [item for item in stops if item != ""] if isinstance(stops, list) else stops

    @field_validator("top_p")
    @classmethod
    def _top_p_above_zero(cls, top_p: float) -> float:
        """OpenAI takes 0 to mean the best token alone; servers refuse it."""
        return max(top_p, SMALLEST_TOP_P)

    @field_validator("top_k")
    @classmethod
    def _one_spelling_of_no_top_k(cls, top_k: int) -> int:
        return top_k or -1

    @field_validator("response_format")
    @classmethod
    def _has_type(cls, response_format: Json) -> Json | None:
        kind = response_format.get("type")
        if not isinstance(kind, str):
            raise ValueError("needs a `type`")
        described = response_format.get("json_schema")
        if kind == "json_schema" and not (isinstance(described, dict) and isinstance(described.get("schema"), dict)):
            raise ValueError("needs an object at `json_schema.schema`")
        return None if kind == "text" else response_format

    @model_validator(mode="after")
    def _fields_agree(self) -> Self:
        if self.stream and self.prompt_logprobs is not None:
            raise InvalidRequest("prompt_logprobs", "has no streamed form; leave out `stream`, or use `echo`")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InvalidRequest("min_tokens", "is more than max_tokens")
        if self.logprob_token_ids and self.alternatives is None:
            raise InvalidRequest("logprob_token_ids", "needs `logprobs`")
        if self.logprob_token_ids and self.echo:
            raise InvalidRequest("logprob_token_ids", "cannot go with `echo`; use `prompt_logprobs`")
        return self

    @property
    def alternatives(self) -> int | None:
        """How many alternatives each entry has, or None if logprobs are off."""
        raise NotImplementedError

    @property
    def listed(self) -> int | None:
        """As `alternatives`, but with chosen ids in their place if there are any (V9)."""
        return len(self.logprob_token_ids) + 1 if self.logprob_token_ids else self.alternatives

    @property
    def prompt_alternatives(self) -> int | None:
        return self.prompt_logprobs

    @property
    def asks_for_tokens(self) -> bool:
        asks_for_values = self.alternatives is not None or self.prompt_logprobs is not None
        return asks_for_values or self.return_token_ids or self.field_probabilities

    @property
    def sequences(self) -> int:
        return self.n

    @property
    def has_media(self) -> bool:
        return False

    @property
    def include_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def job_fields(self) -> Json:
        """The fields that say something, for the server to act on."""
        values, defaults = self.__dict__, _job_defaults(type(self))
        given = filter(self.model_fields_set.__contains__, defaults)
        said = {name: values[name] for name in given if values[name] != defaults[name]}
        if self.max_tokens is not None:
            said["max_tokens"] = self.max_tokens
        return said | {name: value for name, value in (self.model_extra or {}).items() if name not in self._OWN_FIELDS}


@cache
def _job_defaults(kind: type[GenerationRequest]) -> Json:
    fields = kind.model_fields.items()
    return {
        name: field.get_default(call_default_factory=True) for name, field in fields if name not in kind._OWN_FIELDS
    }


class Conversation(Shape):
    """The fields that a chat template reads."""

    messages: list[Json] = Field(min_length=1)
    tools: list[Json] = Field(default_factory=list)
    chat_template_kwargs: Json | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    @field_validator("messages")
    @classmethod
    def _well_formed(cls, messages: list[Json]) -> list[Json]:
        for index, message in enumerate(messages):
            if not isinstance(message.get("role"), str):
                raise InvalidRequest(f"messages[{index}].role", "must be a string")
            content = message.get("content")
            if content is None and message["role"] == "assistant":
                continue
            if not (isinstance(content, str) or (isinstance(content, list) and all(map(_is_part, content)))):
                raise InvalidRequest(f"messages[{index}].content", "must be a string or a list of typed parts")
        return messages

    @model_validator(mode="after")
    def _has_one_ending(self) -> Self:
        if self.continue_final_message and self.add_generation_prompt:
            raise InvalidRequest("add_generation_prompt", "cannot be true together with continue_final_message")
        return self

    @property
    def has_media(self) -> bool:
        return has_media(self.messages)

    @property
    def has_usual_ending(self) -> bool:
        return has_usual_ending(self.__dict__)

    @property
    def is_simple(self) -> bool:
        return all(m.keys() == {"role", "content"} and isinstance(m["content"], str) for m in self.messages)


def has_media(messages: list[Json]) -> bool:
    return any(media_in(messages))


def media_in(messages: list[Json]) -> Iterator[tuple[str, Json]]:
    """Each part that is not text, with its place in the request."""
    for index, message in enumerate(messages):
        if isinstance(parts := message.get("content"), list):
            for place, part in enumerate(parts):
                if part["type"] != "text":
                    yield f"messages[{index}].content[{place}]", part


def has_usual_ending(fields: Mapping[str, Any]) -> bool:
    """Whether a new turn opens after someone else's message. Servers differ on every other ending (C6)."""
    opens_turn = not fields.get("continue_final_message") and fields.get("add_generation_prompt") is not False
    return opens_turn and fields["messages"][-1]["role"] != "assistant"


def _is_part(part: Any) -> bool:
    if not isinstance(part, dict) or not isinstance(part.get("type"), str):
        return False
    return part["type"] != "text" or isinstance(part.get("text"), str)


class ChatRequest(Conversation, GenerationRequest):
    input_field: ClassVar[str] = "messages"

    logprobs: bool = False
    top_logprobs: Alternatives | None = None
    max_tokens: Annotated[Count, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[Count, Field(ge=1)] | None = None
    tool_choice: str | Json | None = None
    modalities: list[str] = Field(default_factory=lambda: ["text"])

    @model_validator(mode="after")
    def _chat_fields_agree(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs", "needs `logprobs: true`")
        if self.tool_choice in ("none", "auto") and not self.tools:
            self.tool_choice = None
        if self.tool_choice is not None and not self.tools:
            raise InvalidRequest("tool_choice", "needs `tools`")
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InvalidRequest("min_tokens", "is more than max_completion_tokens")
        has_schema = self.tools or (self.response_format or {}).get("type") == "json_schema"
        if self.field_probabilities and (self.continue_final_message or not has_schema):
            raise InvalidRequest("field_probabilities", "needs a whole reply under a `json_schema`, or `tools`")
        return self

    @property
    def alternatives(self) -> int | None:
        return (self.top_logprobs or 0) if self.logprobs else None


class CompletionRequest(GenerationRequest):
    input_field: ClassVar[str] = "prompt"

    prompt: list[Any]  # after validation, a list of prompts: all strings, or all lists of ids
    logprobs: Alternatives | None = None
    max_tokens: Count = 16
    suffix: str = ""

    @field_validator("prompt", mode="before")
    @classmethod
    def _prompt_as_list(cls, prompt: Any) -> list[Any]:
        prompts = prompt if isinstance(prompt, list) and prompt and not is_id_list(prompt) else [prompt]
        if not (all(isinstance(item, str) for item in prompts) or all(map(is_id_list, prompts))):
            raise ValueError("must be a string, a list of strings, a list of ids or a list of id lists")
        if not all(prompts):
            raise ValueError("must not be empty")
        return prompts

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_as_off(cls, logprobs: Any) -> Any:
        return None if logprobs is False else logprobs

    @model_validator(mode="after")
    def _bounded(self) -> Self:
        if self.sequences > MAX_SEQUENCES:
            raise InvalidRequest("prompt", f"prompts times n must be at most {MAX_SEQUENCES}")
        if self.field_probabilities:
            raise InvalidRequest("field_probabilities", "is only for chat")
        return self

    @property
    def sequences(self) -> int:
        return len(self.prompt) * self.n

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    @property
    def prompt_alternatives(self) -> int | None:
        wanted = [count for count in (self.prompt_logprobs, self.logprobs if self.echo else None) if count is not None]
        return max(wanted, default=None)


def is_id_list(value: Any) -> bool:
    return isinstance(value, list) and all(type(item) is int for item in value)


def text_of(message: Json) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content if "text" in part)


def begun_text(fields: Mapping[str, Any]) -> str:
    """Of the assistant's message that a request continues."""
    return text_of(fields["messages"][-1]) if fields.get("continue_final_message") else ""


def functions_of(fields: Mapping[str, Any]) -> dict[str, Json]:
    """The schema of each that the reply may call. The server, not the proxy, rejects a malformed tool."""
    functions = {}
    for tool in fields.get("tools", ()):
        match tool:
            case {"function": {"name": str(name)} as function}:
                functions[name] = given if isinstance(given := function.get("parameters"), dict) else {}
    match fields.get("tool_choice"):
        case {"function": {"name": str(name)}} if name in functions:
            return {name: functions[name]}
    return functions
