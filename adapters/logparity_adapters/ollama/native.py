"""Calls to Ollama's native routes, the only ones that can turn off its hidden settings."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from logparity_adapters.client.reading import expected_shape
from logparity_adapters.client.upstream import Upstream
from logparity_adapters.ollama import parameters, streams
from logparity_adapters.ollama.replies import Pick
from logparity_adapters.ollama.runners import Runner
from logparity_contract.caller import Caller
from logparity_contract.clauses import Clause
from logparity_contract.entries import Json
from logparity_contract.errors import Unsupported


@dataclass(frozen=True)
class Native:
    upstream: Upstream
    runner: Runner
    end_strings: Sequence[str]  # the end tokens' spellings, where the runner must be given them as stops

    def body(self, fields: Mapping[str, Any]) -> Json:
        stops = [*fields.get("stop", ()), *self.end_strings]
        return parameters.request_body({**fields, "stop": stops}) | self.runner.whole_context

    def for_text(self, text: str, fields: Mapping[str, Any]) -> Json:
        """Even in raw mode, the server would take a thinking model's marks out of the text."""
        return self.body(fields) | {"prompt": text, "raw": True, "think": False}

    def for_entries(self, text: str, fields: Mapping[str, Any], alternatives: int | None) -> Json:
        return self.for_text(text, fields) | self.asking(alternatives)

    def asking(self, alternatives: int | None) -> Json:
        return {"logprobs": True, "top_logprobs": self.runner.to_list(alternatives)}

    def documents(self, body: Json, caller: Caller, path: str = "/api/generate") -> AsyncGenerator[Json, None]:
        return streams.documents(self.upstream, path, body, caller)

    async def whole(self, body: Json, caller: Caller) -> Json:
        (reply,) = [document async for document in self.documents(body | {"stream": False}, caller)]
        return reply

    def picks(self, document: Json, *, has_stops: bool = False) -> list[Pick] | None:
        """None if some token stays unknown."""
        with expected_shape():
            return self.runner.picks(document.get("logprobs") or [], document.get("response"), has_stops=has_stops)

    def accounts_for(self, picks: Sequence[Pick], end: Json) -> bool:
        """Every runner leaves tokens out without a word, and only its count shows that. The end token has no entry."""
        with expected_shape():
            return len(picks) + int(end["done_reason"] == "stop") == self.runner.generated(end)

    def usage(self, end: Json) -> Json:
        return {"prompt_tokens": end["prompt_eval_count"], "completion_tokens": self.runner.generated(end)}


def other_split() -> Unsupported:
    return Unsupported(Clause.T4, "The backend split this text into other tokens than expected", "Pass --tokenizer")
