"""The ways in which models write a tool call, each as the `tool_calls` field of a transformers response template.

None is tied to a model's name or type: one is used only if it reads back what the model's chat template writes.
"""

import re

from logparity_contract.entries import Json

_NAME = r"(?P<name>[\w.:/-]+)"
_NAMED_BY_MARK = {"function": {"name": "{name}", "arguments": "{content}"}}
_LISTED = {"transform_each": True, "transform": {"function": {"name": "{name}", "arguments": "{arguments}"}}}


def _outside_strings(pattern: str) -> str:
    """An argument may well hold the mark that closes a call."""
    return rf'"(?:[^"\\\n]|\\.)*+"?(*SKIP)(*FAIL)|{pattern}'


def _tags(pattern: str) -> Json:
    """Text between the tags would be skipped, and an argument with it. Matched without a key, it fails the call."""
    return {"tag_pattern": rf"{pattern}|\S"}


def _whole_json(arguments: str) -> Json:
    """The answer is one object and nothing else."""
    return {
        "open_pattern": rf'\A\s*\{{\s*"name":\s*"{_NAME}",\s*"{arguments}":',
        "close_pattern": r"\}\s*\Z",
        "content": "json",
        "transform": _NAMED_BY_MARK,
    }


# Forced on a model that has no format of its own for a grammar to follow.
PLAIN = _whole_json("arguments")
PLAIN_SAMPLE = '{"name": "%s", "arguments": %s}'

KNOWN: tuple[Json, ...] = (
    {  # Hermes, Qwen2.5, Qwen3
        "open": "<tool_call>",
        "close_pattern": _outside_strings("</tool_call>"),
        "content": "json",
        "transform": {"function": "{content}"},
    },
    {  # Qwen3-Coder, Qwen3.5, Nemotron 3
        "open_pattern": rf"<tool_call>\s*<function={_NAME}>",
        "close_pattern": r"</function>\s*</tool_call>",
        "content": "xml-inline",
        "content_args": _tags(r"<parameter=(?P<key>[^<>\n]+)>\n?(?P<value>(?:(?!\n<parameter=).)*?)\n?</parameter>"),
        "transform": _NAMED_BY_MARK,
    },
    {  # GLM 4.5 and later
        "open_pattern": f"<tool_call>{_NAME}",
        "close": "</tool_call>",
        "content": "xml-inline",
        "content_args": _tags(
            r"<arg_key>(?P<key>[^<>]+)</arg_key>\s*<arg_value>(?P<value>(?:(?!<arg_key>).)*?)</arg_value>"
        ),
        "transform": _NAMED_BY_MARK,
    },
    _whole_json("parameters"),  # Llama 3.1 to 3.3
    {  # Mistral
        "open_pattern": rf"\[TOOL_CALLS\]{_NAME}\[ARGS\]",
        "close_pattern": _outside_strings(r"(?=\[TOOL_CALLS\])"),
        "content": "json",
        "transform": _NAMED_BY_MARK,
    },
    {"open": "[TOOL_CALLS]", "content": "json", **_LISTED},  # earlier Mistral
    {  # Gemma 4
        "open_pattern": re.escape("<|tool_call>call:") + _NAME,
        "close": "<tool_call|>",
        "content": "json",
        "content_args": {"string_delims": [['<|"|>', '<|"|>']], "unquoted_keys": True},
        "transform": _NAMED_BY_MARK,
    },
    {"open": "<|tool_call_start|>", "close": "<|tool_call_end|>", "content": "python-call-list", **_LISTED},  # LFM2
)
