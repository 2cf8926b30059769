"""Delimiters and forms of calls that a chat template does not show well enough to be derived from it.

A call's `field` is the `tool_calls` field of a transformers response template. The models named are examples.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass

from logparity_adapters.formats.json_calls import FUNCTION_NAME as _NAME
from logparity_contract.entries import Json, Kind
from logparity_contract.formats import Call, Region, pattern

# For a template that opens a thought, or cuts one out of an earlier answer, but never writes one.
THOUGHTS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|channel>thought", "<channel|>"),
)

# A reply of several messages, each with a header that the model varies.
_AUTHOR = r"(?:<\|start\|>assistant)?"
_BODY = r" ?(?:<\|constrain\|>)? ?\w*<\|message\|>"
_ADDRESSED = rf"{_AUTHOR}(?: to=functions\.{_NAME}<\|channel\|>\w+|<\|channel\|>\w+ to=functions\.{_NAME}){_BODY}"
CHANNELS = (
    Region(Kind.REASONING, pattern(rf"{_AUTHOR}<\|channel\|>analysis<\|message\|>"), pattern(r"<\|end\|>")),
    Region(Kind.DELIMITER, pattern(rf"{_AUTHOR}<\|channel\|>(?:final|commentary){_BODY}|<\|end\|>")),
)


@dataclass(frozen=True, slots=True)
class CallForm:
    sign: str | None  # a template or a vocabulary that has this may well use the form
    opening: str  # patterns for the ends of a region of calls
    closing: str | None
    field: Json
    leads: bool = False
    own_spelling: str | None = None  # of a name and arguments, where the model's is not the template's


_NAMED_BY_OPENING = {"function": {"name": "{name}", "arguments": "{content}"}}
_LISTED = {"transform_each": True, "transform": {"function": {"name": "{name}", "arguments": "{arguments}"}}}


def _json(opening: str, closing: str, **options: object) -> Json:
    """The closing counts only at the region's end, since an argument may well hold it."""
    ends = {"open_pattern": opening, "close_pattern": rf"(?:{closing})\s*\Z"}
    return ends | {"content": "json", "content_args": options, "transform": _NAMED_BY_OPENING}


def _tags(opening: str, closing: str, argument: str) -> Json:
    """Text between the tags would be skipped, and an argument with it. Matched without a key, it fails the call."""
    ends = {"open_pattern": opening, "close_pattern": closing}
    return ends | {
        "content": "xml-inline",
        "content_args": {"tag_pattern": rf"{argument}|\S"},
        "transform": _NAMED_BY_OPENING,
    }


def _whole_json(arguments: str) -> CallForm:
    """The answer is one object and nothing else. The tag, which may be left out, opens a call whatever follows it."""
    tag, begun = r"<\|python_tag\|>", rf'\{{\s*(?:"type":\s*"function",\s*)?"name":\s*"{_NAME}",\s*"{arguments}":'
    return CallForm(None, f"(?:{tag}|{begun})", None, _json(f"(?:{tag})?{begun}", r"\}"), leads=True)


def _parameters(tag: str) -> CallForm:
    argument = r"<parameter=(?P<key>[^<>\n]+)>\n?(?P<value>(?:(?!\n<parameter=).)*?)\n?</parameter>"
    field = _tags(rf"<{tag}>\s*<function={_NAME}>", rf"</function>\s*</{tag}>", argument)
    return CallForm(f"<{tag}>", f"<{tag}>", f"</{tag}>", field)


def _invocations(sign: str, section: str, prefix: str) -> CallForm:
    argument = rf'<{prefix}parameter name="(?P<key>[^"]+)"[^<>]*>(?P<value>.*?)</{prefix}parameter>'
    opening, closing = rf'(?:<{section}>\s*)?<{prefix}invoke name="{_NAME}">', rf"</{prefix}invoke>(?:\s*</{section}>)?"
    return CallForm(sign, f"<{section}>", f"</{section}>", _tags(opening, closing, argument))


# Forced on a model that has no format of its own for a grammar to follow.
PLAIN = _whole_json("arguments")
PLAIN_SAMPLE = '{"name": "%s", "arguments": %s}'

_KEY_AND_VALUE = r"<arg_key>(?P<key>[^<>]+)</arg_key>\s*<arg_value>(?P<value>(?:(?!<arg_key>).)*?)</arg_value>"
_CALLS, _DSML = re.escape("[TOOL_CALLS]"), "\uff5cDSML\uff5c"
_CALL, _CALL_END = re.escape("<|tool_call>"), re.escape("<tool_call|>")
_LIST, _LIST_END = "<|tool_call_start|>", "<|tool_call_end|>"
CALL_FORMS = (
    CallForm(  # Hermes, Qwen3
        "<tool_call>",
        "<tool_call>",
        "</tool_call>",
        _json("<tool_call>", "</tool_call>") | {"transform": {"function": "{content}"}},
    ),
    _parameters("tool_call"),  # Qwen3.5
    _parameters("seed:tool_call"),
    CallForm(
        "<arg_key>", "<tool_call>", "</tool_call>", _tags(f"<tool_call>{_NAME}", "</tool_call>", _KEY_AND_VALUE)
    ),  # GLM
    _whole_json("parameters"),  # Llama 3
    CallForm("[ARGS]", _CALLS, f"(?={_CALLS})", _json(rf"{_CALLS}{_NAME}(?:\[CALL_ID\]\w+)?\[ARGS\]", "")),  # Mistral
    CallForm("[TOOL_CALLS]", _CALLS, None, {"open": "[TOOL_CALLS]", "content": "json", **_LISTED}),
    CallForm(  # Gemma 4
        "<|tool_call>",
        _CALL,
        _CALL_END,
        _json(f"{_CALL}call:{_NAME}", _CALL_END, string_delims=[['<|"|>', '<|"|>']], unquoted_keys=True),
    ),
    CallForm(  # LFM2
        _LIST,
        re.escape(_LIST),
        re.escape(_LIST_END),
        {"open": _LIST, "close": _LIST_END, "content": "python-call-list", **_LISTED},
    ),
    CallForm(  # gpt-oss
        "<|constrain|>",
        _ADDRESSED,
        r"<\|call\|>|<\|end\|>",
        _json(_ADDRESSED, r"<\|call\|>|<\|end\|>"),
        own_spelling="<|channel|>commentary to=functions.%s <|constrain|>json<|message|>%s",
    ),
    _invocations("<minimax:tool_call>", "minimax:tool_call", ""),
    _invocations(_DSML, f"{_DSML}(?:function|tool)_calls", _DSML),  # DeepSeek V3.2
)


def _listed_calls(text: str, _functions: Mapping[str, Json]) -> list[Call]:
    try:
        return [Call(call["name"], json.dumps(call["parameters"])) for call in json.loads(text)]
    except (ValueError, LookupError, TypeError, RecursionError):
        return []


def _bare_arguments(text: str, functions: Mapping[str, Json]) -> list[Call]:
    return [Call(name, text) for name in functions] if len(functions) == 1 else []


# Some servers force a call with a grammar for plain JSON, and take a code fence from around an answer in JSON.
FORCED_CALLS = (
    Region(Kind.CALL, pattern(r"\[(?=\s*\{)"), leads=True, parse=_listed_calls),
    Region(Kind.CALL, pattern(r"\{"), leads=True, parse=_bare_arguments),
)
FENCES = (
    Region(Kind.DELIMITER, pattern(r"```(?:json)?(?=[^j])"), leads=True),
    Region(Kind.DELIMITER, pattern(r"```\s*\Z")),
)
