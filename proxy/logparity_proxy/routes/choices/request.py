"""The request of `POST /v1/choices` (S1)."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from logparity_contract.entries import Json
from logparity_contract.errors import InvalidRequest, quoted
from logparity_contract.requests import Shape

MAX_OPTIONS = 1024
Normalization = Literal["none", "tokens", "bytes", "unconditional"]


class ChoicesRequest(Shape):
    model: str | None = None
    prompt: str | None = None
    messages: list[Json] | None = None
    options: list[Annotated[str, Field(min_length=1)]] = Field(min_length=1, max_length=MAX_OPTIONS)
    terminator: str = ""
    normalize: Normalization = "none"
    baseline_prompt: str | None = None
    tools: list[Json] | None = None
    chat_template_kwargs: Json | None = None
    cache_salt: str | None = None
    user: str | None = None

    @model_validator(mode="after")
    def _fields_agree(self) -> Self:
        # No server sees this request, so a field that we do not know would do nothing (F1).
        for name in self.model_extra or ():
            raise InvalidRequest(name, "is not a field of this route")
        if (self.prompt is None) == (self.messages is None):
            raise InvalidRequest("prompt", "give either `prompt` or `messages`")
        for name in ("tools", "chat_template_kwargs"):
            if getattr(self, name) is not None and self.messages is None:
                raise InvalidRequest(name, "needs `messages`")
        if (self.normalize == "unconditional") != (self.baseline_prompt is not None):
            raise InvalidRequest("baseline_prompt", 'goes together with `normalize: "unconditional"`')
        if len(set(self.options)) < len(self.options):
            repeated = next(option for option in self.options if self.options.count(option) > 1)
            raise InvalidRequest("options", f"{quoted(repeated)} is listed twice")
        return self
