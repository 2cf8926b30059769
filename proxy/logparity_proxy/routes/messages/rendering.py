"""Writes a choice as Anthropic's message, and as the events that lead up to it. Both take the same steps."""

import os
from contextlib import aclosing

import orjson
from starlette.responses import Response

from logparity_contract.backend import Chunks
from logparity_contract.entries import Chunk, Json
from logparity_contract.errors import ApiError, ErrorCode, UpstreamFault
from logparity_contract.events import encode_event
from logparity_contract.formats import REASONING_FIELDS
from logparity_proxy.generation import pipeline
from logparity_proxy.reading.deltas import JoinedMessage
from logparity_proxy.routes.closing import closing_fields
from logparity_proxy.web.responses import Batches, EventStream, JsonResponse, error_response, plan_headers

_SIGNATURE = "unsigned"  # clients drop a thought that has none
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class _MessageEvents(EventStream):
    """This API names each event, and has no `[DONE]`."""

    last_event = b""

    def encode(self, data: bytes) -> bytes:
        return b"event: %s\n%s" % (data.split(b'"', 4)[3], encode_event(data))  # `type` leads each

    def encode_error(self, error: ApiError) -> bytes:
        return self.encode(orjson.dumps(_error_body(error)))


def messages_error(error: ApiError) -> Response:
    return error_response(error, _error_body(error))


def _error_body(error: ApiError) -> Json:
    """Agents compact their history when they see Anthropic's words for a long prompt."""
    kind = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    opening = "prompt is too long: " if error.code == ErrorCode.CONTEXT_LENGTH_EXCEEDED else ""
    return {"type": "error", "error": error.body()["error"] | {"type": kind, "message": opening + error.message}}


async def write_message(prepared: pipeline.Prepared, choices: list[Chunks]) -> Response:
    renderer, headers = _Renderer(prepared), plan_headers(prepared.plan.mode, prepared.plan.repairs)
    events = _events(choices[0], renderer)
    if prepared.request.stream:
        return await _MessageEvents.open(events, headers)
    async with aclosing(events):
        async for _ in events:
            pass
    return JsonResponse(renderer.message, headers=headers)


async def _events(choice: Chunks, renderer: "_Renderer") -> Batches:
    async with aclosing(choice):
        async for chunk in choice:
            if events := renderer.advance(chunk):
                yield list(map(orjson.dumps, events))


class _Renderer:
    def __init__(self, prepared: pipeline.Prepared) -> None:
        self.message: Json = {}
        self._prepared = prepared
        self._joined = JoinedMessage()
        self._events: list[Json] = []
        self._open: Json | None = None

    def advance(self, chunk: Chunk) -> list[Json]:
        if not self.message:
            self._start(len(chunk.prompt_ids or ()))
        self._joined.add(chunk)
        delta: Json = {"content": chunk.text} if chunk.message is None else chunk.message
        self._write("thinking", next(filter(None, map(delta.get, REASONING_FIELDS)), None))
        self._write("text", delta.get("content"))
        if chunk.finish:
            self._finish(chunk)
        events, self._events = self._events, []
        return events

    def _start(self, prompt_tokens: int) -> None:
        self.message = {
            "id": f"msg_{os.urandom(16).hex()}",
            "type": "message",
            "role": "assistant",
            "model": self._prepared.request.model or self._prepared.caller.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": prompt_tokens, "output_tokens": 0},
        }
        self._events.append({"type": "message_start", "message": self.message | {"content": []}})

    def _write(self, kind: str, text: object) -> None:
        if not (text and isinstance(text, str)):
            return
        if self._open is None or self._open["type"] != kind:
            self._begin({"type": kind, kind: ""} | ({"signature": ""} if kind == "thinking" else {}))
        self.message["content"][-1][kind] += text
        self._of_block("delta", delta={"type": f"{kind}_delta", kind: text})

    def _begin(self, block: Json) -> None:
        self._close()
        self._open = block
        self.message["content"].append(block)
        self._of_block("start", content_block=dict(block))

    def _close(self) -> None:
        if self._open is None:
            return
        if self._open["type"] == "thinking":
            self._open["signature"] = _SIGNATURE
            self._of_block("delta", delta={"type": "signature_delta", "signature": _SIGNATURE})
        self._of_block("stop")
        self._open = None

    def _of_block(self, step: str, **fields: Json) -> None:
        self._events.append({"type": f"content_block_{step}", "index": len(self.message["content"]) - 1, **fields})

    def _finish(self, last: Chunk) -> None:
        calls = [(call, _input_of(call["function"]["arguments"], last)) for call in self._joined.calls]
        for call, arguments in calls:
            if arguments is not None:
                self._begin({"type": "tool_use", "id": call["id"], "name": call["function"]["name"], "input": {}})
                self.message["content"][-1]["input"] = arguments
                written = call["function"]["arguments"] or "{}"
                self._of_block("delta", delta={"type": "input_json_delta", "partial_json": written})
        self._close()
        stop = last.stopped_by if isinstance(last.stopped_by, str) else None
        reason = "tool_use" if calls else "stop_sequence" if stop else "end_turn"
        ending = {"stop_reason": "max_tokens" if last.finish == "length" else reason, "stop_sequence": stop}
        usage = {"input_tokens": last.usage["prompt_tokens"], "output_tokens": last.usage["completion_tokens"]}
        extra = closing_fields(self._prepared.caller, self._prepared.names_weights)
        self.message |= ending | extra | {"usage": usage}
        self._events += [{"type": "message_delta", "delta": ending, "usage": usage, **extra}, {"type": "message_stop"}]


def _input_of(arguments: str, last: Chunk) -> Json | None:
    """None for a call that the reply's end has cut."""
    try:
        return dict(orjson.loads(arguments or "{}").items())
    except (ValueError, AttributeError):
        if last.is_cut:
            return None
        raise UpstreamFault("The model has written a call whose arguments are no JSON object.") from None
