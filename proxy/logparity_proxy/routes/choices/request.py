"""The request of `POST /v1/choices` (S1)."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from logparity_contract.entries import Json
from logparity_contract.errors import InvalidRequest, quoted
from logparity_contract.profile import USUAL_ALTERNATIVES
from logparity_contract.requests import Conversation, Shape, has_media, text_of
from logparity_contract.thinking import MayThink

MAX_OPTIONS = 1024
# Of the options with their terminators, and of the prompt too wherever it must be tokenized with each of them.
MAX_COMBINED_BYTES = 16 * 2**20
Normalization = Literal["none", "tokens", "bytes", "unconditional"]
Spans = list[tuple[int, int]]  # of characters, each from its start up to its end


class TextsRequest(Shape):
    """A prompt or messages, parts of which may be literal (S8)."""

    model: str | None = None
    prompt: str | None = None
    messages: list[Json] | None = None
    literal: dict[str, Spans] = Field(default_factory=dict)

    @property
    def endings(self) -> list[str]:
        """The texts that are read after it, each by itself."""
        return []

    @property
    def baseline(self) -> str | None:
        return None

    def texts(self) -> dict[str, str]:
        """By the names that `literal` has for them."""
        texts = {} if self.prompt is None else {"prompt": self.prompt}
        return texts | {f"messages[{at}]": text_of(message) for at, message in enumerate(self.messages or ())}

    def check_literal(self) -> None:
        if self.messages is not None:
            Conversation.from_json({"messages": self.messages})
        texts = self.texts()
        for name, spans in self.literal.items():
            if name not in texts:
                raise InvalidRequest("literal", f"{quoted(name)} names no text of the request")
            if not all(0 <= start <= end <= len(texts[name]) for start, end in spans):
                raise InvalidRequest("literal", f"a span is not within the {len(texts[name])} characters of {name}")


class ChoicesRequest(TextsRequest):
    options: list[Annotated[str, Field(min_length=1)]] = Field(min_length=1, max_length=MAX_OPTIONS)
    terminator: str = ""
    normalize: Normalization = "none"
    baseline_prompt: str | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=USUAL_ALTERNATIVES)] = 0
    tools: list[Json] | None = None
    chat_template_kwargs: Json | None = None
    reasoning_effort: str | None = None
    think: MayThink = None
    cache_salt: str | None = None
    user: str | None = None

    @model_validator(mode="after")
    def _fields_agree(self) -> Self:
        # No server sees this request, so a field that we do not know would do nothing (F1).
        for name in self.model_extra or ():
            raise InvalidRequest(name, "is not a field of this route")
        if (self.prompt is None) == (self.messages is None):
            raise InvalidRequest("prompt", "give either `prompt` or `messages`")
        for name in ("tools", "chat_template_kwargs", "reasoning_effort", "think"):
            if getattr(self, name) is not None and self.messages is None:
                raise InvalidRequest(name, "needs `messages`")
        if (self.normalize == "unconditional") != (self.baseline_prompt is not None):
            raise InvalidRequest("baseline_prompt", 'goes together with `normalize: "unconditional"`')
        if len(set(self.options)) < len(self.options):
            repeated = next(option for option in self.options if self.options.count(option) > 1)
            raise InvalidRequest("options", f"{quoted(repeated)} is listed twice")
        size = sum(len(option.encode()) for option in self.options) + len(self.options) * len(self.terminator.encode())
        if size > MAX_COMBINED_BYTES:
            raise InvalidRequest("options", f"with their terminators they must be at most {MAX_COMBINED_BYTES} bytes")
        self.check_literal()
        return self

    @property
    def has_media(self) -> bool:
        return has_media(self.messages or [])

    @property
    def endings(self) -> list[str]:
        return [option + self.terminator for option in self.options]

    @property
    def baseline(self) -> str | None:
        return self.baseline_prompt

    def texts(self) -> dict[str, str]:
        baseline = {} if self.baseline_prompt is None else {"baseline_prompt": self.baseline_prompt}
        return super().texts() | baseline | {f"options[{at}]": option for at, option in enumerate(self.options)}
