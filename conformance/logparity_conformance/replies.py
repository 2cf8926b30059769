"""Reads a reply, streamed or whole, into choices, and tells a refusal from a failure."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from logparity_conformance.entries import Entry, read_entries
from logparity_conformance.verdicts import CannotRun, Finding, Malformed, Refused, quoted
from logparity_conformance.wire import CHAT, RESPONSES, Exchange, Json

_REFUSALS = (400, 404, 405, 413, 415, 422, 501)
_STRUCTURE = ("tool_calls", "function_call", "reasoning", "reasoning_content")


@dataclass(slots=True)
class Choice:
    text: str = ""
    entries: list[Entry] = field(default_factory=list)
    finish: str | None = None
    structured: bool = False  # it has reasoning or tool calls
    reasoning: str = ""
    calls: list[str] = field(default_factory=list)  # their names
    parts: list[Json] = field(default_factory=list)  # as sent: one, or one for each chunk

    @property
    def ended(self) -> bool:
        """By an end token or a stop string, not by the limit."""
        return self.finish not in (None, "length")


@dataclass(slots=True)
class Reply:
    exchange: Exchange
    documents: list[Json]
    choices: dict[int, Choice]  # by index, in the order that they opened
    prompt_tokens: int | None
    completion_tokens: int | None

    @property
    def curl(self) -> str:
        return self.exchange.curl

    @property
    def choice(self) -> Choice:
        return next(iter(self.choices.values()))

    @property
    def entries(self) -> list[Entry]:
        """The first choice's entries. There are none only if the model ended at once."""
        if not self.choice.entries and (self.choice.text or not self.choice.ended):
            shape = {CHAT: "C1.shape", RESPONSES: "R2.entries"}.get(self.exchange.path, "L1.shape")
            raise Malformed("The reply has no logprobs.", self, cause=shape)
        return self.choice.entries


@contextmanager
def reading(exchange: Exchange) -> Iterator[None]:
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise Malformed(f"The reply cannot be read, {quoted(error, 80)}: {quoted(exchange.text)}", exchange) from None


def read_document(exchange: Exchange) -> Any:
    if exchange.status != 200:
        raise _rejection(exchange, exchange.status, exchange.text)
    with reading(exchange):
        return json.loads(exchange.text)


def read_reply(exchange: Exchange) -> Reply:
    streamed = exchange.status == 200 and (exchange.body or {}).get("stream")
    with reading(exchange):
        documents = _events(exchange.text) if streamed else [read_document(exchange)]
        choices: dict[int, Choice] = {}
        usage: Json = {}
        for document in documents:
            _check_candour(exchange, document)
            _check_candour(exchange, document.get("response") or {})
            as_chat = _as_chat(document, streamed=bool(streamed)) if exchange.path == RESPONSES else document
            usage = as_chat.get("usage") or usage
            for part in as_chat.get("choices") or ():
                _extend(choices.setdefault(int(part.get("index", 0)), Choice()), part)
        if not choices:
            raise ValueError("it has no choices")
        counts = [max(int(usage.get(name) or 0), 0) or None for name in ("prompt_tokens", "completion_tokens")]
    return Reply(exchange, documents, choices, counts[0], counts[1])


def _events(text: str) -> list[Json]:
    documents = []
    # Only these three end a line; `splitlines` would also cut at characters that are legal inside JSON.
    for event in re.sub(r"\r\n?", "\n", text).split("\n\n"):
        data = "\n".join(line[5:] for line in event.split("\n") if line.startswith("data:")).strip()
        if data and data != "[DONE]":
            documents.append(json.loads(data))
    return documents


def _as_chat(document: Json, *, streamed: bool) -> Json:
    """A response, or an event of one. A stream's text and entries are read from its deltas alone."""
    if document.get("type") == "response.output_text.delta":
        return {"choices": [{"text": document["delta"], "logprobs": {"content": document.get("logprobs")}}]}
    response = document.get("response") if streamed else document
    if not response or response.get("status") == "in_progress":
        return {}
    output, usage = response.get("output") or (), response.get("usage") or {}
    texts = [part for item in output if item["type"] == "message" for part in item["content"] if not streamed]
    choices = [{"text": part.get("text"), "logprobs": {"content": part.get("logprobs")}} for part in texts]
    is_cut = response.get("status") == "incomplete"
    is_structured = any(item["type"] != "message" for item in output)
    ending = {"finish_reason": "length" if is_cut else "stop", "message": {"reasoning": is_structured}}
    counts = {"prompt_tokens": usage.get("input_tokens"), "completion_tokens": usage.get("output_tokens")}
    return {"choices": [*choices, ending], "usage": counts}


def _extend(choice: Choice, part: Json) -> None:
    message = part.get("message") or part.get("delta") or {}
    choice.text += part.get("text") or message.get("content") or ""
    choice.entries += read_entries(part.get("logprobs") or {})
    choice.finish = part.get("finish_reason") or choice.finish
    choice.structured |= any(message.get(name) for name in _STRUCTURE)
    if isinstance(reasoning := message.get("reasoning") or message.get("reasoning_content"), str):
        choice.reasoning += reasoning
    choice.calls += [str(name) for each in message.get("tool_calls") or () if (name := _name_of(each))]
    choice.parts.append(part)


def _name_of(call: Json) -> object:
    """In a stream only a call's first chunk has it."""
    return (call.get("function") or {}).get("name")


def _check_candour(exchange: Exchange, document: Json) -> None:
    """A 200 that owns up to an error or to inexact values is not silently anything."""
    if error := document.get("error"):
        details = error if isinstance(error, dict) else {}
        declined = details.get("type") == "invalid_request_error" or document.get("error_type") == "validation"
        status = 400 if declined else details.get("http_status_code", details.get("code"))
        raise _rejection(exchange, status, json.dumps(document))
    if missed := (document.get("logparity") or {}).get("inexact"):
        raise Refused(f"The reply is flagged as inexact: {quoted(missed)}", exchange)


def _rejection(exchange: Exchange, status: object, text: str) -> Finding:
    try:
        document = json.loads(text)
        error = document.get("error", document)
        message = error["message"] if isinstance(error, dict) else error
    except (AttributeError, LookupError, RecursionError, ValueError):
        message = text
    hint = " Check --api-key." if status in (401, 403) else ""
    detail = f"HTTP {exchange.status} from {exchange.path}: {quoted(message, 300)}{hint}"
    return Refused(detail, exchange) if status in _REFUSALS else CannotRun(detail, exchange)
