"""Sends a request to a zoo model through the proxy, and says what is wrong with the reply."""

import json
import re
from dataclasses import dataclass, field, replace
from itertools import pairwise

import httpx

from tests.live.verifying import assert_announced, refused_clause
from tests.support.wire import CHAT, LEGACY, events, out_of_step, reply_of
from tests.zoo.judge import ZooJudge, decode, flags_of, squeezed
from tests.zoo.oracle import ZooOracle
from tests.zoo.servers import Setup

SHAPING = ("messages", "tools", "tool_choice", "reasoning_effort", "chat_template_kwargs")
SHAPING += ("continue_final_message", "add_generation_prompt")
_TOOL_LIST = re.compile(r"(?<=<tools>\n).*(?=\n</tools>)")


@dataclass(frozen=True)
class Bench:
    setup: Setup
    oracle: ZooOracle
    proxy: httpx.Client
    upstream: httpx.Client | None
    habits: dict = field(default_factory=dict)  # where the launch changes the server's usual ones

    def request(self, case, *, stream=False):
        return case.request(self.oracle, stream=stream) | {"model": self.setup.served_name}

    def send(self, request):
        return self.proxy.post(CHAT if "messages" in request else LEGACY, json=request, timeout=60)

    def outcome(self, request, tolerance=None):
        """The clause of a refusal, or else the reply and what is wrong with it. Any other error fails."""
        response = self.send(request)
        if (clause := refused_clause(request, response)) is not None:
            assert_announced(self.proxy, clause, self.setup.served_name)
            return clause, None, {}
        reply = reply_of(request, response.text)
        prompt = self.chat_prompt(request) if "messages" in request else None
        habits = replace(self.setup.habits(self.oracle), **self.habits)
        for split in self.splits_of(prompt):
            wrong = ZooJudge(self.oracle, request, tolerance or self.setup.tolerance, habits, split).judge(reply)
            if not wrong:
                break
        is_aligned = request.get("stream") and request.get("logprobs") is True and not flags_of(reply)
        if is_aligned and (apart := chunks_apart(response.text)):
            wrong["V8"] = apart
        return None, reply, wrong

    def splits_of(self, prompt):
        """Ollama's own engine merges a run of one character in no fixed order, so `}}}` may be `}` and then `}}`."""
        if prompt is not None and self.setup == Setup("ollama", "thinker"):
            for at, (first, second) in enumerate(pairwise(prompt)):
                if first != second and len(set(self.oracle.pieces[first] + self.oracle.pieces[second])) == 1:
                    yield [*prompt[:at], second, first, *prompt[at + 2 :]]
        yield prompt

    def chat_prompt(self, request):
        """The template's. Only a server knows how it spells a tool, and whether it shows one that may not be called."""
        asked = {name: request[name] for name in SHAPING if name in request}
        ids = self.proxy.post("/tokenize", json=asked).json()["tokens"]
        final = request["messages"][-1]
        is_closed = final["role"] == "assistant" and not request.get("continue_final_message")
        own_template = self.setup == Setup("ollama", "thinker") and (is_closed or "reasoning_content" in final)
        if "tools" not in request and not own_template:
            assert ids == self.oracle.encode_chat(request)
            return ids
        text = decode(b"".join(self.oracle.pieces[token] for token in ids))
        if listed := _TOOL_LIST.search(text):
            assert json.loads(listed[0])["function"]["name"] == request["tools"][0]["function"]["name"]
        else:
            assert request.get("tool_choice", "none") == "none"
        expected = self.oracle.render(request if listed else request | {"tools": None})
        given, true = (squeezed(_TOOL_LIST.sub("", prompt)) for prompt in (text, expected))
        assert given == true or (own_template and given == true.replace("<think></think>", "", 1))
        return ids


def chunks_apart(text, prompt="", ends=()):
    """V8. A special token has no bytes, but spells its name where the message leaves it in."""
    *chunks, _ = events(text)
    firsts = {}
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        if choice["delta"].get("reasoning_content"):
            firsts.setdefault(choice["index"], choice["delta"])
    for delta in firsts.values():  # C7 lets a thought begin with the white space that ends the prompt
        delta["reasoning_content"] = delta["reasoning_content"].removeprefix(prompt[len(prompt.rstrip()) :])
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        listed = [entry["token"] for entry in (choice["logprobs"] or {}).get("content") or ()]
        for end in (end for end in ends if end not in listed and choice["delta"].get("content")):  # it has no entry
            choice["delta"]["content"] = choice["delta"]["content"].removesuffix(end)
        said = "".join(choice["delta"].get(name) or "" for name in ("reasoning_content", "reasoning", "content"))
        for entry in (choice["logprobs"] or {}).get("content") or ():
            if entry["bytes"] is None and entry["token"] in said:
                entry["bytes"] = list(entry["token"].encode())
    return out_of_step("".join(f"data: {json.dumps(chunk)}\n" for chunk in chunks) + "data: [DONE]")


def messages_of(reply):
    """What each choice says, without the ids of its calls."""

    def said(choice):
        message = choice.get("message") or {"content": choice["text"]}
        calls = [
            (call["function"]["name"], call["function"].get("arguments")) for call in message.get("tool_calls") or ()
        ]
        thought = message.get("reasoning_content") or message.get("reasoning") or ""
        return thought, message.get("content") or "", calls, choice["finish_reason"]

    return [said(choice) for choice in reply["choices"]]


def without_logprobs(request):
    asking = ("logprobs", "top_logprobs", "prompt_logprobs", "return_token_ids", "logprobs_mode")
    return {name: value for name, value in request.items() if name not in asking}


def is_same_message(with_logprobs, without, stops=()):
    """C3 lets the message differ in two ways: by U+FFFD, and by ending at a stop string that the server overlooked."""
    (*texts, calls, _), (*bare_texts, bare_calls, _) = with_logprobs, without
    if "\ufffd" in "".join(texts + bare_texts):
        texts, bare_texts = ([text.replace("\ufffd", "").rstrip() for text in some] for some in (texts, bare_texts))
    if (texts, calls) == (bare_texts, bare_calls):
        return True
    if not any(stop in text for stop in stops for text in (*bare_texts, *(f"{n} {a}" for n, a in bare_calls))):
        return False
    is_shorter = all(bare.startswith(text.rstrip()) for text, bare in zip(texts, bare_texts, strict=True))
    return is_shorter and not any(stop in text for stop in stops for text in texts)


def without_alternatives(request):
    """Where alternatives are refused, the rest can still be judged."""
    return request | {"top_logprobs" if "messages" in request else "logprobs": 0}
