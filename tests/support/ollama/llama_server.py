"""The runner of GGUF models: Ollama's client of llama-server (llm/llama_server.go)."""

import json
from contextlib import aclosing

import gguf
import httpx

from .errors import Failure

_OPEN_ENDED = 10  # contexts


class LlamaServer:
    format = "gguf"

    def __init__(self, url, path, *, names_repeats):
        """Up to 0.33 a reply that repeats itself ends without a word. Later ones wait longer, and give an error."""
        fresh = httpx.Limits(max_keepalive_connections=0)  # llama-server closes a connection after a stream
        self._client = httpx.AsyncClient(base_url=url, timeout=300, trust_env=False, limits=fresh)
        self._names_repeats = names_repeats
        fields = gguf.GGUFReader(path).fields
        self.info = {name: field.contents() for name, field in fields.items() if not name.startswith("GGUF.")}
        self.info.pop("general.name", None)
        self.template = self.info.pop("tokenizer.chat_template")
        self.context_length = httpx.get(f"{url}/props", trust_env=False).json()["default_generation_settings"]["n_ctx"]

    async def render(self, request, options):
        reply = await self._client.post("/apply-template", json=self._chat_body(request, options))
        _check(reply)
        return reply.json()["prompt"]

    async def generate(self, request, options):
        body = self._sampling(options) | {"prompt": request["prompt"], "stream": True}
        if request.get("logprobs"):
            body["n_probs"] = max(request.get("top_logprobs", 0), 1)
        if request.get("format"):
            body["json_schema"] = _schema(request)
        last, repeats = "", 0
        async with aclosing(self._events("/completion", body)) as events:
            async for event in events:
                text = event.get("content", "")
                last, repeats = text.strip(), repeats + 1 if text.strip() == last else 0
                if self._names_repeats and repeats > 100:
                    raise Failure(500, "prediction aborted, token repeat limit reached")
                if not self._names_repeats and repeats > 30:
                    return
                if event.get("stop"):
                    yield {"response": text} | _ending(event, event["stop_type"] == "limit")
                elif text:  # an event without text goes, and its entry with it
                    yield {"response": text} | _entries(event.get("completion_probabilities"), request)

    async def chat(self, request, options):
        body = self._chat_body(request, options) | {"stream": True}
        calls = {}
        async with aclosing(self._events("/v1/chat/completions", body)) as events:
            async for event in events:
                if "error" in event:
                    raise Failure(500, f"llama-server chat error: {event['error']}")
                for choice in event["choices"]:
                    delta = choice["delta"]
                    message = {"role": "assistant", "content": delta.get("content") or ""}
                    if delta.get("reasoning_content"):
                        message["thinking"] = delta["reasoning_content"]
                    for part in delta.get("tool_calls", ()):
                        calls.setdefault(part["index"], []).append(part)
                    entries = _entries((choice.get("logprobs") or {}).get("content"), request)
                    if choice["finish_reason"]:
                        message |= {"tool_calls": list(map(_joined_call, calls.values()))} if calls else {}
                        yield {"message": message} | entries | _ending(event, choice["finish_reason"] == "length")
                    elif message["content"] or "thinking" in message or entries:
                        yield {"message": message} | entries

    def _sampling(self, options):
        most = _OPEN_ENDED * self.context_length
        passed = {name: value for name, value in options.items() if not name.startswith("num_")}
        wanted = options["num_predict"]
        return passed | {"n_predict": wanted if 0 <= wanted <= most else most, "cache_prompt": True}

    def _chat_body(self, request, options):
        body = self._sampling(options) | {"messages": list(map(_message, request["messages"]))}
        if request.get("tools"):
            body["tools"] = request["tools"]
        if request.get("logprobs"):
            body |= {"logprobs": True, "top_logprobs": max(request.get("top_logprobs", 0), 1)}
        if (think := request.get("think")) is not None:
            level = {"reasoning_effort": think} if isinstance(think, str) else {}
            body["chat_template_kwargs"] = {"enable_thinking": bool(think), **level}
        if request.get("format"):
            body["response_format"] = {"type": "json_schema", "json_schema": {"name": "s", "schema": _schema(request)}}
        return body

    async def _events(self, path, body):
        async with self._client.stream("POST", path, json=body) as reply:
            if reply.is_error:
                await reply.aread()
                _check(reply)
            rest = b""
            async for data in reply.aiter_bytes():
                *lines, rest = (rest + data).split(b"\n")
                for line in lines:
                    if line.startswith(b"data: {"):
                        yield json.loads(line.removeprefix(b"data: "))


def _check(reply):
    if reply.is_error:
        raise Failure(reply.status_code, reply.json()["error"]["message"])


def _schema(request):
    return {"type": "object"} if request["format"] == "json" else request["format"]


def _entries(listed, request):
    """Ids and true bytes stay behind. The bytes that Ollama sends are those of the spelling (server/logprob.go)."""

    def kept(entry):
        spelled = {"bytes": list(entry["token"].encode())} if entry["token"] else {}
        return {"token": entry["token"], "logprob": entry["logprob"], **spelled}

    def with_others(entry):
        others = entry.get("top_logprobs") if request.get("top_logprobs") else None
        return kept(entry) | ({"top_logprobs": list(map(kept, others))} if others else {})

    return {"logprobs": list(map(with_others, listed))} if listed else {}


def _ending(event, is_cut):
    counts = event["timings"]
    return {
        "done": True,
        "done_reason": "length" if is_cut else "stop",
        "prompt_eval_count": counts["cache_n"] + counts["prompt_n"],
        "eval_count": counts["predicted_n"],
    }


def _message(native):
    """An earlier thought is not passed on."""
    message = {"role": native["role"], "content": native.get("content", "")}
    for own, theirs in (("tool_call_id", "tool_call_id"), ("tool_name", "name")):
        if native.get(own):
            message[theirs] = native[own]
    for call in native.get("tool_calls", ()):
        function = {"name": call["function"]["name"], "arguments": json.dumps(call["function"]["arguments"])}
        message.setdefault("tool_calls", []).append({"id": call.get("id"), "type": "function", "function": function})
    return message


def _joined_call(parts):
    name, arguments = ("".join(part["function"].get(key, "") for part in parts) for key in ("name", "arguments"))
    try:
        parsed = json.loads(arguments.strip() or "{}")
    except ValueError:
        raise Failure(500, f"llama-server returned invalid tool call arguments for {name!r}") from None
    return {"id": "".join(part.get("id", "") for part in parts), "function": {"name": name, "arguments": parsed}}
