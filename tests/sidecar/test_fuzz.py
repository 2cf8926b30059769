"""Seeded fuzzing of what callers and servers send. Any orderly answer will do; a 500 or a hang will not."""

import os
import random

import httpx
import orjson
import pytest

from tests.faults.table import FAULTS
from tests.support import captures
from tests.support.serving import proxy_in_thread
from tests.support.wire import CHAT, LEGACY, events

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "120"))
_ODD = [None, True, False, 0, -1, 1, 2, 0.5, -1e308, 2**31, 2**63, 2**64 - 1, "", "a", "\x00", "🦙", "1", "-1", "²"]
_ODD += [[], [[]], [None], [""], [0], [-1], [[0], "a"], [{}], {}, {"": ""}, {"type": "text"}, {"1": None}, {"²": 1}]
_MESSAGES = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}, {"role": "assistant", "content": "The"}]
_SAMPLING = {"max_tokens": 2, "temperature": 0.5, "top_p": 0.9, "top_k": 3, "seed": 1, "stop": ["x"], "n": 2}
_SAMPLING |= {"logit_bias": {"5": 1}, "presence_penalty": 1, "stop_token_ids": [1], "logprobs_mode": "raw"}
_SCHEMA = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "boolean"}}}
_STREAM = {"stream": True, "stream_options": {"include_usage": True}}
_SCORED = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 0}
_RESPONSE = {"top_logprobs": 1, "max_output_tokens": 2}
_ITEMS = [
    {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
    {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm"}], "summary": []},
    {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "c", "output": "a"},
]
REQUESTS = [
    (CHAT, _SAMPLING | _STREAM | {"messages": _MESSAGES, "logprobs": True, "top_logprobs": 2}),
    (CHAT, {"messages": _MESSAGES, "max_tokens": 2, "response_format": _SCHEMA, "chat_template_kwargs": {"a": 1}}),
    (CHAT, {"messages": _MESSAGES, "max_tokens": 2, "continue_final_message": True, "prompt_logprobs": 1}),
    (LEGACY, _SAMPLING | {"prompt": [[5, 6], [7]], "echo": True, "logprobs": 1, "return_token_ids": True}),
    ("/v1/choices", {"prompt": "The ", "options": ["cat", "c"], "terminator": ".", "normalize": "bytes"}),
    ("/v1/choices", {"messages": _MESSAGES, "options": ["a"], "tools": [{}], "chat_template_kwargs": {"a": 1}}),
    ("/generate", _SCORED | {"text": ["a b", "a c"], "sampling_params": {"max_new_tokens": 0}}),
    ("/generate", _SCORED | {"input_ids": [5], "sampling_params": {"max_new_tokens": 2, "json_schema": "{}"}}),
    ("/tokenize", {"messages": _MESSAGES, "add_special_tokens": True, "return_token_strs": True}),
    ("/detokenize", {"tokens": [5, 6], "model": None}),
    ("/v1/embeddings", {"input": [[5], "a"]}),
    ("/v1/responses", {"input": "a", "include": ["x"], "top_logprobs": 0, "stream": True, "max_output_tokens": 2}),
    ("/v1/responses", _RESPONSE | {"input": _ITEMS, "instructions": "a", "reasoning": {"summary": "auto"}}),
    ("/v1/responses", _RESPONSE | {"input": "a", "text": {"format": {"type": "json_schema"} | _SCHEMA["json_schema"]}}),
    ("/v1/responses", _RESPONSE | {"input": "a", "tools": [{"type": "function", "name": "f"}], "tool_choice": "none"}),
    ("/v1/score", {"query": [5], "items": [[6], [7]], "label_token_ids": [[5], [6, 7]], "apply_softmax": True}),
    ("/v1/score", {"query": "a", "items": ["b"], "label_token_ids": [5], "item_first": True, "temperature": 1}),
    ("/inference/v1/generate", _STREAM | {"token_ids": [5], "sampling_params": _SAMPLING | {"logprobs": 1}}),
    (
        LEGACY,
        {"prompt": "a", "logprobs": 0, "logprob_token_ids": [5, 6], "max_tokens": 2, "logprobs_mode": "temperature"},
    ),
]


def mutated(value, chance):
    """With one part, at any depth, replaced, dropped or doubled."""
    if not (isinstance(value, dict | list) and value) or chance.random() < 0.08:
        return chance.choice(_ODD)
    copy = value.copy()
    place = chance.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    if (roll := chance.random()) < 0.12:
        del copy[place]
    elif roll < 0.2 and isinstance(copy, list):
        copy.insert(place, copy[place])
    else:
        copy[place] = mutated(copy[place], chance)
    return copy


def garbled(data, chance):
    at = chance.randrange(len(data) + 1)
    noise = chance.choice([b"", b"\n", b"\r", b"\n\n", b"\xff", b'"', b"[" * 2000, b"\\ud800", b"data: ", b"1e999"])
    return data[:at] + noise + data[at + chance.choice([0, 1, 9, len(data)]) :]


def damaged_reply(data, chance):
    if chance.random() < 0.3:
        return garbled(data, chance)
    if not data.startswith(b"data:"):
        return orjson.dumps(mutated(orjson.loads(data), chance))
    sent = events(data.decode())
    at = chance.randrange(len(sent))
    sent[at] = mutated(sent[at], chance)
    return b"".join(b"data: %s\n\n" % (b"[DONE]" if item == "[DONE]" else orjson.dumps(item)) for item in sent)


def assert_orderly(response, cause):
    streamed = response.headers["content-type"].startswith("text/event-stream")
    last = events(response.text)[-1] if streamed else response.json()
    error = last.get("error") if isinstance(last, dict) else None
    assert response.status_code != 500, cause
    assert error is None or error["code"] != "internal_error", cause
    assert error or (response.status_code == 200 and (not streamed or last == "[DONE]" or "response" in last)), cause


def test_requests(tiny):
    chance = random.Random(0)
    with proxy_in_thread(model=tiny.name, cache_tokens=2000) as proxy:
        for _ in range(3 * ROUNDS):
            path, valid = chance.choice(REQUESTS)
            asked = mutated(valid, chance)
            if path == CHAT and isinstance(asked, dict) and asked.get("max_tokens") is None:
                asked["max_tokens"] = 2  # or it would fill the context
            body = garbled(orjson.dumps(valid), chance) if chance.random() < 0.15 else orjson.dumps(asked)
            assert_orderly(proxy.post(path, content=body, timeout=60), (path, body[:600]))


class Damaging(httpx.AsyncBaseTransport):
    def __init__(self, exchanges, chance):
        self.victim, self.sent = None, None
        self._replayer, self._chance = captures.Replayer(exchanges), chance

    async def handle_async_request(self, request):
        try:
            recorded = self._replayer.find(*captures.path_and_body(request))["response"]
        except AssertionError:  # the damage led to another call
            return captures.canned(500, b"{}")
        data = recorded["text"].encode()
        if self.victim is not None and "x-request-id" in request.headers:
            self.victim -= 1
            if self.victim == -1:
                self.sent = data = damaged_reply(data, self._chance)
        cut = self._chance.randrange(len(data) + 1)
        return captures.canned(recorded["status"], data[:cut], data[cut:])


@pytest.mark.parametrize("server", ["vllm", "sglang", "sglang-0.3.0", "llamacpp"])
def test_replies(oracle, server):
    chance, faults = random.Random(0), [fault for fault in FAULTS if fault.server == server]
    calls = {fault.name: captures.load(server, fault.name)["proxied"] for fault in faults}
    faults = [fault for fault in faults if calls[fault.name]]
    transport = Damaging(captures.load(server, "probe")["exchanges"] + sum(calls.values(), []), chance)  # noqa: RUF017
    with proxy_in_thread("http://upstream.invalid", transport=transport) as proxy:
        for _ in range(ROUNDS):
            fault = chance.choice(faults)
            transport.victim = chance.randrange(len(calls[fault.name]))
            response = proxy.post(fault.case.path, json=fault.request(oracle), timeout=60)
            assert_orderly(response, (fault.name, transport.sent))
