"""Sample conversations, as a model's chat template or its server renders them."""

import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from logparity_adapters.formats.conversation import Renderer
from logparity_contract.entries import Json
from logparity_contract.errors import InvalidRequest
from logparity_contract.formats import REASONING_FIELDS, THINKING_SWITCHES

QUESTION, THOUGHT, ANSWER = "\u16ee", "\u16f0", "\u16ef"  # runes that no template holds
NAME, CALL_ID = "find_on_map", "call12345"  # some templates want an id of nine letters or digits
ARGUMENTS = {"floor": 3, "place": 'a "b"', "zones": ["c"]}
_PROPERTIES = {
    "floor": {"type": "integer", "description": "Which"},
    "place": {"type": "string", "description": "Where"},
    "zones": {"type": "array", "description": "Near", "items": {"type": "string"}},
}
PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": list(_PROPERTIES)}
TOOLS = [{"type": "function", "function": {"name": NAME, "description": "Finds it", "parameters": PARAMETERS}}]
CALL = {"id": CALL_ID, "type": "function", "function": {"name": NAME, "arguments": json.dumps(ARGUMENTS)}}
THOUGHT_FIELDS = (*REASONING_FIELDS, "thinking")
THINKING_ON = {"chat_template_kwargs": dict.fromkeys(THINKING_SWITCHES, True) | {"reasoning_effort": "high"}}
_OFF = {"chat_template_kwargs": dict.fromkeys(THINKING_SWITCHES, False)}


def conversation(reply: Json | None = None, **fields: object) -> Json:
    messages = [{"role": "user", "content": QUESTION}, *([{"role": "assistant", **reply}] if reply else [])]
    return {"messages": messages, "add_generation_prompt": reply is None, **fields}


_CONVERSATIONS = {
    "asking": conversation(),
    "asking_to_think": conversation(**THINKING_ON),
    "asking_not_to_think": conversation(**_OFF),
    "answering": conversation({"content": ANSWER}),
    "thinking": conversation({REASONING_FIELDS[0]: THOUGHT, "content": ANSWER}, **THINKING_ON),
    "answering_with_tools": conversation({"content": ANSWER}, tools=TOOLS),
    "calling": conversation({"content": "", "tool_calls": [CALL]}, tools=TOOLS),
    "calling_twice": conversation({"content": "", "tool_calls": [CALL, CALL]}, tools=TOOLS),
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Samples:
    """Each is the text after the user's message. It is empty where the template refuses."""

    asking: str = ""
    asking_to_think: str = ""
    asking_not_to_think: str = ""
    answering: str = ""
    thinking: str = ""
    answering_with_tools: str = ""
    calling: str = ""
    calling_twice: str = ""
    words_are_thought: bool = False  # whether the template writes the words before a call as it writes a thought


def rendered(renderer: Renderer, fields: Json) -> str:
    """Empty where the template refuses."""
    try:
        return renderer.render(fields)
    except InvalidRequest:
        return ""


def fitted(renderer: Renderer) -> Renderer:
    """One that hands the template an earlier thought, and a call's arguments, in the form that it reads."""
    for name in THOUGHT_FIELDS:
        if THOUGHT in rendered(trying := replace(renderer, thought_field=name), _CONVERSATIONS["thinking"]):
            renderer = trying
            break
    shows_arguments = "zones" in _after_question(rendered(renderer, _CONVERSATIONS["calling"]))
    as_strings = replace(renderer, decodes_arguments=False)
    takes_strings = not shows_arguments and "zones" in _after_question(rendered(as_strings, _CONVERSATIONS["calling"]))
    return as_strings if takes_strings else renderer


def from_template(renderer: Renderer) -> Samples:
    texts = {name: _after_question(rendered(renderer, fields)) for name, fields in _CONVERSATIONS.items()}
    as_words, as_thought = (
        rendered(renderer, conversation({name: THOUGHT, "tool_calls": [CALL]}, tools=TOOLS))
        for name in ("content", REASONING_FIELDS[0])
    )
    return Samples(**texts, words_are_thought=THOUGHT in as_words and as_words == as_thought)


async def from_server(render: Callable[[Json], Awaitable[str | None]]) -> Samples:
    """`render` gives None where the server refuses."""
    texts = {}
    for name, fields in _CONVERSATIONS.items():
        texts[name] = _after_question(await render(fields) or "")
        if not texts["asking"]:
            break
    return Samples(**texts, words_are_thought=False)


def _after_question(text: str) -> str:
    return text.rpartition(QUESTION)[2] if QUESTION in text else ""
