"""Reads the remedies in a refusal, and does to a request what one says."""

import re

_HELLO = [{"role": "user", "content": "Hello"}]
_ASKING = ("logprobs", "top_logprobs", "prompt_logprobs", "return_token_ids", "logprob_token_ids")
_GRAMMARS = ("response_format", "tools", "tool_choice")
_NEUTRAL = {
    "top_p": {"top_p": 1},
    "top_k": {"top_k": -1},
    "min_p": {"min_p": 0},
    "penalties": {"presence_penalty": 0, "frequency_penalty": 0, "repetition_penalty": 1},
    "bias": {"logit_bias": None},
    "grammar": dict.fromkeys(_GRAMMARS),
    "other": dict.fromkeys(("min_tokens", "vendor_field")),
}


def ways_in(message):
    """Each of the things that the message offers."""
    remedy = re.search(r"\(clause \w+\)\. (.*)\.$", message)[1]
    return [way[0].lower() + way[1:] for way in remedy.split(", or ")]


def changed_request(request, way, param):
    """Fails for a remedy that it does not know, so that a new one must be given a test."""
    fields = _changes(request, way, param)
    return {name: value for name, value in (request | fields).items() if value is not None}


def _changes(request, way, param):
    if count := re.fullmatch(r"ask for (\d+) or fewer", way):
        return {param: int(count[1])}
    if unwanted := re.fullmatch("use no (.*), not by the server's defaults either", way):
        return {name: value for kind in unwanted[1].split(", ") for name, value in _NEUTRAL[kind].items()}
    as_text = {"messages": _HELLO} if "messages" in request else {}
    as_completion = {"messages": None, "top_logprobs": None, "logprobs": None, "prompt": "Hello", "tools": None}
    return {
        "leave it out": {param: None} | ({"tool_choice": None} if param == "tools" else {}),
        "leave out tool_choice": {"tool_choice": None},
        "leave out include_reasoning": {"include_reasoning": None},
        "leave out the other parts": as_text,
        "send text": as_text,
        "send plain text": as_text,
        "send plain text without tools": as_text
        | dict.fromkeys((*_GRAMMARS, "vendor_field", "min_tokens", "include_reasoning")),
        "ask for no logprobs": dict.fromkeys(_ASKING),
        "ask for no logprobs or ids": dict.fromkeys(_ASKING),
        "set logprobs_mode to raw": {"logprobs_mode": "raw"},
        "set temperature": {"temperature": 0.5},
        "raise it": {"temperature": 0.5},
        "set it to 0": {"temperature": 0},
        "use temperature 0": {"temperature": 0},
        "use temperature 0 with no bias, penalty or grammar": {"temperature": 0}
        | {name: value for kind in ("bias", "penalties", "grammar", "other") for name, value in _NEUTRAL[kind].items()},
        "use chat": {"prompt": None, "echo": None, "logprobs": None, "logprob_token_ids": None, "messages": _HELLO},
        "use prompt_logprobs": {"echo": None, "prompt_logprobs": 0, "stream": None},
        "use /v1/completions": as_completion | {"logprob_token_ids": None, "tool_choice": None},
        "/v1/completions": as_completion | {"logprob_token_ids": None, "tool_choice": None},
        "shorten the prompt; POST /tokenize gives its ids": {param: None},
        "send text or token ids": {param: None},
    }[way]
