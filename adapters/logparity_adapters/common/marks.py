"""Finds the marks of reasoning and of tool calls in what a server makes of sample conversations."""

import re
from dataclasses import dataclass

from logparity_adapters.common.probes import QUESTION, unless_objected
from logparity_contract.backend import Caller, Driver
from logparity_contract.markup import REASONING_MARKS
from logparity_contract.prompt import shared_length
from logparity_contract.vocabulary import Vocabulary

TOOL_NAME = "look_up"
_PARAMETERS = {"type": "object", "properties": {"word": {"type": "string"}}, "required": ["word"]}
TOOLS = [
    {"type": "function", "function": {"name": TOOL_NAME, "description": "Finds a word", "parameters": _PARAMETERS}}
]
_CALL_ID = "call12345"  # Mistral's templates want nine letters or digits
_CALL = {"id": _CALL_ID, "type": "function", "function": {"name": TOOL_NAME, "arguments": '{"word": "a"}'}}
_EXCHANGE = [
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "found", "tool_call_id": _CALL_ID},
]
_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")


@dataclass(frozen=True, slots=True)
class SampleCall:
    mark: str
    text: str  # from the mark to the end of the turn
    special_tokens: frozenset[int]


def reasoning_marks(template: str) -> tuple[str, str] | None:
    return next((pair for pair in REASONING_MARKS if pair[1] in template and pair[0] in template), None)


async def sample_call(
    driver: Driver, vocabulary: Vocabulary, end_tokens: frozenset[int], caller: Caller
) -> SampleCall | None:
    """None unless the template opens a call with a tag."""
    asking = await unless_objected(driver.encode_chat({"messages": QUESTION, "tools": TOOLS}, caller))
    calling = await unless_objected(driver.encode_chat({"messages": [*QUESTION, *_EXCHANGE], "tools": TOOLS}, caller))
    if asking is None or calling is None:
        return None
    turn = list(calling.ids[shared_length(asking.ids, calling.ids) :])
    turn = turn[: next((at for at, token in enumerate(turn) if token in end_tokens), 0)]
    text = b"".join(map(vocabulary.literal, turn)).decode(errors="replace")
    for _, closing in REASONING_MARKS:
        text = text.rpartition(closing)[2]
    mark = _TAG.match(text := text.strip())
    if mark is None or TOOL_NAME not in text:
        return None
    return SampleCall(mark[0], text, vocabulary.special_among(turn))
