"""What the published template makes of a request, and where an answer begins after it."""

import json
import re

from tests.families.scripts import NAME

# A generation prompt's last words, and what stands in their place before an answer without a thought.
_BEFORE_AN_ANSWER = {
    "channels": ("<|start|>assistant", "<|start|>assistant<|channel|>final<|message|>"),
    "opener": ("<think>\n", "<think>\n\n</think>\n\n"),
    "gemma": ("<|turn>model\n", "<|turn>model\n<|channel>thought\n<channel|>"),
    "r1": ("<think>\n", "<think>\n\n</think>\n\n"),
    "deepseek": ("<think>", "<think></think>"),
    "glm": ("<think>", "</think>"),  # as its template writes every answer without a thought
    "mistral": ("", "[THINK][/THINK]"),  # after a question, and after a tool's result
}


def before_an_answer(name, prompt):
    end, instead = _BEFORE_AN_ANSWER.get(name, ("", ""))
    return prompt.removesuffix(end) + instead if prompt.endswith(end) else prompt


def renderings(oracle, request):
    """Servers differ on whether a model thinks unasked, and on whether it is shown tools that it may not call."""
    request = request | {"messages": list(map(_with_parsed_arguments, request["messages"]))}
    is_said = "chat_template_kwargs" in request
    defaults = [{}] if is_said else [dict.fromkeys(oracle.family.switches, is_on) for is_on in (False, True)]
    requests = [request, request | {"tools": None}] if request.get("tool_choice") == "none" else [request]
    return [oracle.render({"chat_template_kwargs": default} | each) for each in requests for default in defaults]


def _with_parsed_arguments(message):
    calls = [
        call | {"function": call["function"] | {"arguments": json.loads(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message


def is_the_templates(oracle, request, ids):
    """Only a server knows how it spells a tool and a call, so there the prompt must hold the same conversation."""
    text, expected = oracle.text(ids), renderings(oracle, request)
    if "tools" not in request:
        return any(_plain(text) == _plain(own) for own in expected) and ids == oracle.encode_rendered(text)
    last = request["messages"][-1]["content"]
    ends_alike = any(_after(last, text) == _after(last, own) for own in expected)
    shows_all = all(message["content"] in text for message in request["messages"])
    return ends_alike and shows_all and any((NAME in text) == (NAME in own) for own in expected)


def _plain(text):
    """llama.cpp gives Llama's template today's date. The harmony library ends instructions without a blank line."""
    return re.sub(r"Today Date: .*", "", text).replace("\n\n<|end|>", "<|end|>")


def _after(words, text):
    return text.rpartition(words)[2].removeprefix('"')
