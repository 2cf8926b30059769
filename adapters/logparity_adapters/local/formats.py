"""Finds out how a model writes its thoughts and its tool calls.

Few tokenizers declare a response template, but a chat template shows the format: it writes an earlier reply as the
model was trained to. So sample replies are rendered, and a format counts only if it reads them back exactly.
"""

import json
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from logparity_adapters.local import call_formats
from logparity_adapters.local.calls import CallParser
from logparity_adapters.local.conversation import Renderer
from logparity_contract.entries import Json
from logparity_contract.errors import InvalidRequest
from logparity_contract.markup import REASONING_FIELDS, REASONING_MARKS
from logparity_contract.prompt import shared_length

_QUESTION = {"role": "user", "content": "Where is it?"}
_THOUGHT, _ANSWER = "\u16f0", "\u16ef"  # runes that no template holds
_THOUGHT_FIELDS = (*REASONING_FIELDS, "thinking")
_EFFORTS = ("none", "low", "high")
_NAME = "find_on_map"
_ARGUMENTS = {"floor": 3, "place": 'a "b"', "zones": ["c"]}
_PROPERTIES = {
    "floor": {"type": "integer", "description": "Which"},
    "place": {"type": "string", "description": "Where"},
    "zones": {"type": "array", "description": "Near", "items": {"type": "string"}},
}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": list(_PROPERTIES)}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "Finds it", "parameters": _PARAMETERS}}]
_CALL = {
    "id": "call12345",  # Mistral's templates want nine letters or digits
    "type": "function",
    "function": {"name": _NAME, "arguments": json.dumps(_ARGUMENTS)},
}


@dataclass(frozen=True, slots=True)
class Thought:
    opening: str
    closing: str


# gpt-oss ends a thought with the mark that ends any message, and its answer has a header of its own.
_KNOWN_THOUGHTS = [Thought(opening, closing) for opening, closing in REASONING_MARKS if closing != "<|end|>"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Syntax:
    """The text around a call's name and its arguments in JSON."""

    before: str
    middle: str
    after: str
    between: str | None  # from one call's arguments to the next one's name; None if a turn has only one


@dataclass(frozen=True, slots=True, kw_only=True)
class CallFormat:
    parser: CallParser
    sample: str
    mark: str  # with which the sample opens
    stands_alone: bool  # whether no text may come before a call
    syntax: Syntax | None  # None where the arguments are not JSON


@dataclass(frozen=True, slots=True, kw_only=True)
class Format:
    renderer: Renderer
    reads_effort: bool
    thought: Thought | None
    hides_thought: bool  # whether the model thinks between marks that are unknown
    shows_tools: bool  # whether the template puts them in the prompt
    writes_calls: bool  # and earlier calls too
    free_calls: CallFormat | None  # the model's own; None if it has none, or an unknown one
    forced_calls: CallFormat | None


def find_format(renderer: Renderer, source: str, declared: Any, ends: Collection[str]) -> Format:
    """`source` is the chat template, `declared` the tokenizer's response template; `ends` spell the end tokens."""
    fields = declared.get("fields") if isinstance(declared, dict) else None
    fields = fields if isinstance(fields, dict) else {}
    renderer, thinking = _sample_thought(renderer)
    thought = _find_thought(thinking, source, fields)
    reads_effort = len({_render(renderer, reasoning_effort=effort) for effort in _EFFORTS} - {""}) > 1
    hides_thought = thought is None and (thinking is not None or reads_effort)
    shows_tools = _NAME in _render(renderer, tools=_TOOLS)
    renderer, own = _find_calls(renderer, fields.get("tool_calls"), thought, ends)
    own = own if shows_tools and not hides_thought else None
    is_unknown = hides_thought or (shows_tools and own is None)
    return Format(
        renderer=renderer,
        reads_effort=reads_effort,
        thought=thought,
        hides_thought=hides_thought,
        shows_tools=shows_tools,
        writes_calls=_NAME in _sample_calls(renderer, 1, thought, ends),
        free_calls=own,
        forced_calls=None if is_unknown else own if own and own.syntax else _plain_calls(),
    )


def _plain_calls() -> CallFormat:
    return _call_format(CallParser(call_formats.PLAIN), call_formats.PLAIN_SAMPLE % (_NAME, json.dumps(_ARGUMENTS)), "")


def _render(renderer: Renderer, reply: Json | None = None, **fields: Any) -> str:
    """Empty where the template refuses."""
    messages = [_QUESTION] if reply is None else [_QUESTION, {"role": "assistant", **reply}]
    try:
        return renderer.render({"messages": messages, "add_generation_prompt": reply is None, **fields})
    except InvalidRequest:
        return ""


def _sample_thought(renderer: Renderer) -> tuple[Renderer, str | None]:
    """None where the template leaves earlier thoughts out."""
    for name in _THOUGHT_FIELDS:
        trying = replace(renderer, thought_field=name)
        reply = {REASONING_FIELDS[0]: _THOUGHT, "content": _ANSWER}
        if _THOUGHT in (text := _render(trying, reply, chat_template_kwargs={"enable_thinking": True})):
            return trying, text
    return renderer, None


def _find_thought(sample: str | None, source: str, declared: Json) -> Thought | None:
    stated = list(_declared_thoughts(declared))
    if sample is None:  # it may still open a thought in the prompt, or cut one out of the content
        return next(iter(stated + [t for t in _KNOWN_THOUGHTS if t.opening in source or t.closing in source]), None)
    before, _, rest = sample.partition(_THOUGHT)
    closing = rest.partition(_ANSWER)[0].strip()
    fitting = (t for t in stated + _KNOWN_THOUGHTS if before.rstrip().endswith(t.opening) and closing == t.closing)
    return next(fitting, None)


def _declared_thoughts(declared: Json) -> Iterator[Thought]:
    for name in _THOUGHT_FIELDS:
        match declared.get(name):
            case {"open": str(opening), "close": str(closing)} if opening.strip() and closing.strip():
                yield Thought(opening.strip(), closing.strip())


def _find_calls(
    renderer: Renderer, declared: Any, thought: Thought | None, ends: Collection[str]
) -> tuple[Renderer, CallFormat | None]:
    parsers = list(_parsers([declared, *call_formats.KNOWN]))
    for trying in (renderer, replace(renderer, decodes_arguments=False)):
        one, two = (_sample_calls(trying, count, thought, ends) for count in (1, 2))
        for parser in parsers:
            if _reads_back(parser, one, 1):
                return trying, _call_format(parser, one, two if _reads_back(parser, two, 2) else "")
    return renderer, None


def _parsers(fields: Sequence[Any]) -> Iterator[CallParser]:
    for field in fields:
        with suppress(ValueError, TypeError):  # it is malformed, or needs a later transformers
            yield CallParser(field)


def _sample_calls(renderer: Renderer, count: int, thought: Thought | None, ends: Collection[str]) -> str:
    """What the model would write for them, between its thought and its end token."""
    answering = _render(renderer, {"content": _ANSWER}, tools=_TOOLS).partition(_ANSWER)[0]
    calling = _render(renderer, {"content": "", "tool_calls": [_CALL] * count}, tools=_TOOLS)
    turn = calling[shared_length(answering, calling) :]
    turn = turn.rpartition(thought.closing)[2] if thought else turn
    return turn[: min((turn.index(end) for end in ends if end in turn), default=len(turn))].strip()


def _reads_back(parser: CallParser, sample: str, count: int) -> bool:
    stretches = list(parser.read(sample, {_NAME: _PARAMETERS}))
    calls = [(call.name, json.loads(call.arguments)) for stretch in stretches for call in stretch.calls]
    return calls == [(_NAME, _ARGUMENTS)] * count and not any(s.text.strip() for s in stretches if not s.calls)


def _call_format(parser: CallParser, one: str, two: str) -> CallFormat:
    return CallFormat(
        parser=parser,
        sample=one,
        mark=parser.opening.search(one)[0].partition(_NAME)[0].strip(),
        stands_alone=parser.opening.search(_ANSWER + one) is None,
        syntax=_syntax(one, two),
    )


def _syntax(one: str, two: str) -> Syntax | None:
    spellings = (json.dumps(_ARGUMENTS), json.dumps(_ARGUMENTS, separators=(",", ":")))
    arguments = next((spelling for spelling in spellings if spelling in one), None)
    if arguments is None:
        return None
    head, _, after = one.partition(arguments)
    if head.count(_NAME) != 1 or _NAME in after:
        return None
    before, _, middle = head.partition(_NAME)
    first, second = head + arguments, _NAME + middle + arguments + after
    repeats = two.startswith(first) and two.endswith(second)
    return Syntax(
        before=before, middle=middle, after=after, between=two[len(first) : -len(second)] if repeats else None
    )
