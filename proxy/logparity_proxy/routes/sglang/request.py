"""A request to `/generate`, read as a completion."""

from typing import Annotated, Any

from pydantic import Field

from logparity_contract.entries import Json
from logparity_contract.errors import InvalidRequest
from logparity_contract.fields import says_something
from logparity_contract.requests import MAX_CHOSEN_IDS, CompletionRequest, Shape
from logparity_proxy.planning import refusals
from logparity_proxy.planning.plan import WITNESSES
from logparity_proxy.routes.choices.request import MAX_OPTIONS
from logparity_proxy.web.bodies import parse_body

_OPENAI_NAMES = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens", "sampling_seed": "seed"}
_DEFAULT_LENGTH = 128
# These only name the request, or say what the server is to log.
_OF_NO_EFFECT = frozenset({"rid", "log_metrics", "no_logs", "custom_labels", "routing_key"})


class GenerateRequest(Shape):
    text: Any = None
    input_ids: Any = None
    sampling_params: Json = Field(default_factory=dict)
    return_logprob: bool = False
    logprob_start_len: Annotated[int, Field(ge=-1)] | None = None
    top_logprobs_num: int = 0
    token_ids_logprob: list[int] = Field(default_factory=list, max_length=MAX_CHOSEN_IDS)
    return_text_in_logprobs: bool = False
    stream: bool = False

    @property
    def first_listed(self) -> int | None:
        """The first prompt token that has an entry. A call that generates nothing can only want them all."""
        start = self.logprob_start_len
        start = 0 if start is None and self.sampling_params.get("max_new_tokens") == 0 else start
        return start if self.return_logprob and start != -1 else None

    @property
    def chosen(self) -> list[int]:
        return self.token_ids_logprob if self.return_logprob else []

    @property
    def is_batch(self) -> bool:
        given = self.input_ids if self.text is None else self.text
        return isinstance(given, list) and not isinstance(given[0], int)

    @property
    def may_be_select(self) -> bool:
        has_texts = isinstance(self.text, list) and isinstance(self.text[0], str) and len(self.text) <= MAX_OPTIONS
        asks_for_more = self.top_logprobs_num or self.token_ids_logprob or self.stream
        return has_texts and self.first_listed is not None and not asks_for_more

    def as_completion(self, *, is_on_sglang: bool) -> CompletionRequest:
        """Only SGLang is given the fields of this API that have no other name."""
        if (self.text is None) == (self.input_ids is None):
            raise InvalidRequest("text", "give either `text` or `input_ids`")
        own = {name: value for name, value in (self.model_extra or {}).items() if says_something(name, value)}
        if not is_on_sglang and (foreign := sorted(own.keys() - _OF_NO_EFFECT)):
            raise refusals.not_honoured(foreign[0])
        given = {_OPENAI_NAMES.get(name, name): value for name, value in self.sampling_params.items()}
        fields = {"max_tokens": _DEFAULT_LENGTH} | {
            name: said for name, said in given.items() if said not in (None, [])
        }
        fields.pop("spaces_between_special_tokens", None)  # a token's text is always its own bytes
        if "json_schema" in fields:
            schema = parse_body(str(fields.pop("json_schema")).encode())
            fields["response_format"] = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
        if is_on_sglang:
            fields = own | fields | {"return_meta_info": True}
        count = self.top_logprobs_num if self.return_logprob else None
        if self.chosen and 0 <= self.top_logprobs_num < WITNESSES:
            count = WITNESSES
        fields |= {"prompt": self.input_ids if self.text is None else self.text, "stream": self.stream}
        return CompletionRequest.from_json(fields | {"logprobs": count, "echo": self.first_listed is not None})
