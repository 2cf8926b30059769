"""Writes a choice as a response, and as the events that lead up to it (R2, R3).

Chunks must come in slices, so that a chunk's entries are those of its text. A whole response takes the same steps.
"""

import os
import time
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

from logparity_contract.entries import Chunk, Entry, Json, Kind
from logparity_contract.formats import REASONING_FIELDS
from logparity_contract.requests import ChatRequest
from logparity_contract.vocabulary import Vocabulary
from logparity_proxy.reading.deltas import JoinedMessage
from logparity_proxy.routes.completions.chat_entries import Form, openings_for, write_entries
from logparity_proxy.routes.completions.rendering import ENTRIES_AT_ONCE, at_once
from logparity_proxy.routes.responses.request import ResponsesRequest
from logparity_proxy.web.pieces import array_of

_REASONING, _MESSAGE = "reasoning", "message"
_PART_TYPES = {_REASONING: "reasoning_text", _MESSAGE: "output_text"}
_ID_PREFIXES = {_REASONING: "rs", _MESSAGE: "msg"}
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
_REPEATED = ("metadata", "temperature", "top_p", "user", "safety_identifier", "prompt_cache_key")


def _new_id(prefix: str) -> str:
    return f"{prefix}_{os.urandom(16).hex()}"


@dataclass(slots=True)
class _Text:
    """An item that is being written."""

    kind: str
    id: str
    texts: list[str] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)


class ResponseRenderer:
    def __init__(self, request: ResponsesRequest, chat: ChatRequest, vocabulary: Vocabulary, model: str) -> None:
        self._chat = chat
        self._vocabulary = vocabulary
        self._head = _head(request, model)
        self._numbers = count()
        self._events: list[Json] = []
        self._output: list[Json] = []
        self._open: _Text | None = None
        self._joined = JoinedMessage()
        self._call_entries: list[Entry] = []
        self._textless: list[Entry] = []  # of special tokens, which go with the next text
        self._reasoning_tokens = 0
        self._ids: Json = {"prompt_token_ids": [], "token_ids": []} if chat.return_token_ids else {}
        self._ending: Json = {}
        for kind in ("created", "in_progress"):
            self._emit(kind, response=self.response())

    def response(self) -> Json:
        return self._head | {"output": list(self._output)} | self._ending

    def take_events(self) -> list[Json]:
        events, self._events = self._events, []
        return events

    def advance(self, chunk: Chunk) -> None:
        if self._ids:
            self._ids["prompt_token_ids"] += chunk.prompt_ids or ()
            self._ids["token_ids"] += [entry.id for entry in chunk.entries]
        message: Json = {"content": chunk.text} if chunk.message is None else chunk.message
        entries = chunk.entries if self._chat.logprobs else []
        thought = next(filter(None, map(message.get, REASONING_FIELDS)), None)
        for kind, text in ((_REASONING, thought), (_MESSAGE, message.get("content"))):
            if text and isinstance(text, str):
                self._write(kind, text, entries)
                entries = []
        if chunk.kind is Kind.CALL:
            self._call_entries += entries
        elif chunk.kind is not Kind.DELIMITER:
            self._textless += entries
        if message.get("tool_calls"):
            self._joined.add(chunk)

    def finish(self, last: Chunk, extra: Json) -> None:
        """`extra` goes at the top of the response."""
        reason = _INCOMPLETE.get(last.finish or "")
        status = "incomplete" if reason else "completed"
        calls = self._joined.calls
        if not calls and (self._textless or not (self._open or self._output)):
            self._write(self._open.kind if self._open else _MESSAGE, "", [])
        self._close("completed" if calls else status)
        self._call_entries += self._textless
        for number, call in enumerate(calls, 1):
            self._write_call(call, status if number == len(calls) else "completed", has_entries=number == 1)
        self._ending = self._ids | extra | {"status": status, "usage": self._usage(last.usage)}
        self._ending |= {"incomplete_details": {"reason": reason}} if reason else {"completed_at": int(time.time())}
        self._emit(status, response=self.response())

    def _write(self, kind: str, text: str, entries: list[Entry]) -> None:
        if self._open is None or self._open.kind != kind:
            self._close("completed")
            self._open = item = _Text(kind, _new_id(_ID_PREFIXES[kind]))
            self._emit("output_item.added", output_index=len(self._output), item=_item(item, "in_progress", []))
            self._emit("content_part.added", **self._place(item), part=self._part(item))
        entries, self._textless = self._textless + entries, []
        self._open.texts.append(text)
        self._open.entries += entries
        if kind == _REASONING:
            self._reasoning_tokens += len(entries)
        if self._chat.stream and (text or entries):
            logprobs = self._entries(entries)
            self._emit(f"{_PART_TYPES[kind]}.delta", **self._place(self._open), delta=text, logprobs=logprobs)

    def _close(self, status: str) -> None:
        if (item := self._open) is None:
            return
        part = self._part(item)
        if self._chat.stream:
            logprobs = self._entries(item.entries)
            self._emit(f"{part['type']}.done", **self._place(item), text=part["text"], logprobs=logprobs)
        self._emit("content_part.done", **self._place(item), part=part)
        self._add_output(_item(item, status, [part]))
        self._open = None

    def _write_call(self, call: Json, status: str, *, has_entries: bool) -> None:
        """Whole, since only the end of a reply shows which entries are those of its calls."""
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        place = {"item_id": _new_id("fc"), "output_index": len(self._output)}
        item = {
            "type": "function_call",
            "id": place["item_id"],
            "call_id": call["id"] or _new_id("call"),
            "name": name,
        }
        begun = item | {"arguments": "", "status": "in_progress"}
        self._emit("output_item.added", output_index=len(self._output), item=begun)
        self._emit("function_call_arguments.delta", **place, delta=arguments)
        self._emit("function_call_arguments.done", **place, name=name, arguments=arguments)
        if has_entries and self._chat.logprobs:
            item["logprobs"] = self._entries(self._call_entries)
        self._add_output(item | {"arguments": arguments, "status": status})

    def _add_output(self, item: Json) -> None:
        self._emit("output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)

    def _place(self, item: _Text) -> Json:
        return {"item_id": item.id, "output_index": len(self._output), "content_index": 0}

    def _part(self, item: _Text) -> Json:
        part: Json = {"type": _PART_TYPES[item.kind], "text": "".join(item.texts)}
        part["logprobs"] = self._entries(list(item.entries))
        return part | {"annotations": []} if item.kind == _MESSAGE else part

    def _entries(self, entries: list[Entry]) -> Any:
        openings = openings_for(self._vocabulary, Form.RESPONSE, by_id=self._chat.return_tokens_as_token_ids)
        return array_of(entries, partial(write_entries, openings=openings), at_once(ENTRIES_AT_ONCE, self._chat.listed))

    def _usage(self, usage: Json) -> Json:
        read, written = usage["prompt_tokens"], usage["completion_tokens"]
        cached = _detail(usage, "prompt_tokens_details", "cached_tokens")
        thought = _detail(usage, "completion_tokens_details", "reasoning_tokens") or self._reasoning_tokens
        return {
            "input_tokens": read,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": written,
            "output_tokens_details": {"reasoning_tokens": thought},
            "total_tokens": read + written,
        }

    def _emit(self, kind: str, **fields: Any) -> None:
        if self._chat.stream:
            self._events.append({"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields})


def _head(request: ResponsesRequest, model: str) -> Json:
    extra = request.model_extra or {}
    return {
        "id": _new_id("resp"),
        "object": "response",
        "created_at": int(time.time()),
        "model": model,
        "status": "in_progress",
        **dict.fromkeys(("error", "incomplete_details", "previous_response_id", "usage")),
        **request.model_dump(exclude={"input", "include", "stream", *extra}),
        "text": {"format": {"type": "text"}} | request.text,
        **{name: extra.get(name) for name in _REPEATED},
        "store": False,
        "truncation": "disabled",
    }


def _item(item: _Text, status: str, parts: list[Json]) -> Json:
    own: Json = {"role": "assistant"} if item.kind == _MESSAGE else {"summary": []}
    return {"type": item.kind, "id": item.id, "status": status, **own, "content": parts}


def _detail(usage: Json, group: str, name: str) -> int:
    stated = details.get(name) if isinstance(details := usage.get(group), dict) else None
    return stated if type(stated) is int else 0
