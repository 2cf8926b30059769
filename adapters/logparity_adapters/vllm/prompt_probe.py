"""vLLM renders some models' prompts with its own code, which ignores some flags, and which `/tokenize` may not use."""

from dataclasses import replace
from typing import NamedTuple

from logparity_adapters.client.reading import expected_shape
from logparity_adapters.common.probes import QUESTION, unless_objected
from logparity_adapters.common.server import PLAIN_CHAT_FIELDS
from logparity_adapters.formats import samples
from logparity_adapters.formats.finding import Findings
from logparity_adapters.tokenizing.endings import continuable
from logparity_adapters.vllm.driver import VllmDriver
from logparity_adapters.vllm.parts import Garbled
from logparity_contract import paths
from logparity_contract.caller import Caller
from logparity_contract.entries import Json
from logparity_contract.formats import REASONING_FIELDS, MessageStyle
from logparity_contract.profile import PlainChat
from logparity_contract.sampling import ENDING_FIELDS, IDENTITY_FIELDS, NEUTRAL_SAMPLING, TEMPLATE_FIELDS

_BEGUN = "It is"
_TOLD = [{"role": "system", "content": "Be brief."}, *QUESTION]
_EXCHANGE: list[Json] = [
    {"role": "assistant", "content": "", "tool_calls": [samples.CALL]},
    {"role": "tool", "content": "found", "tool_call_id": samples.CALL_ID},
]
_CONTINUED = {"messages": [*QUESTION, {"role": "assistant", "content": _BEGUN}], "continue_final_message": True}
_CONVERSATIONS: tuple[Json, ...] = (
    _CONTINUED,
    {"messages": _TOLD},
    {"messages": [*_TOLD, *_EXCHANGE], "tools": samples.TOOLS},
)


class Prompting(NamedTuple):
    driver: VllmDriver  # gives the prompts that generating reads
    continues: bool  # whether the server continues a message
    garbled: Garbled


async def probe_prompts(driver: VllmDriver, caller: Caller) -> Prompting:
    by_chat, continues, printed = replace(driver, tokenizes=False), True, set[str]()
    for fields in _CONVERSATIONS:
        if (read := await unless_objected(by_chat.encode_chat(fields, caller))) is None:
            continue
        if fields is _CONTINUED:
            continues = read.text.rstrip().endswith(_BEGUN)
        printed |= {turn["role"] for turn in fields["messages"] if f"'text': {turn['content']!r}" in read.text}
        given = await unless_objected(driver.encode_chat(fields, caller)) if driver.tokenizes else None
        if not continues or given is None or given.ids != read.ids:
            driver = by_chat
    misreads_empty = bool(printed) and await _tells_empty_from_none(by_chat, caller)
    return Prompting(driver, continues, Garbled(frozenset(printed), misreads_empty))


async def _tells_empty_from_none(driver: VllmDriver, caller: Caller) -> bool:
    calling, result = _EXCHANGE
    texts = set()
    for content in ("", None):
        fields = {"messages": [*QUESTION, calling | {"content": content}, result], "tools": samples.TOOLS}
        read = await unless_objected(driver.encode_chat(fields, caller))
        texts.add(read and read.text)
    return len(texts) > 1


async def takes_answer_for_thought(driver: VllmDriver, found: Findings, caller: Caller) -> bool:
    """Some parsers begin every reply in a thought, even one that continues an answer."""
    if found.format.thought is None:
        return False
    asked = {"model": caller.model, "max_tokens": 2, "min_tokens": 2, "temperature": 0}
    reply = await driver.upstream.try_post(paths.CHAT, continuable(_CONTINUED) | samples.THINKING_ON | asked, caller)
    with expected_shape():
        return reply is not None and any(map(reply["choices"][0]["message"].get, REASONING_FIELDS))


def continuing_chat(found: Findings) -> PlainChat:
    """The completions route takes these fields in the same sense."""
    fields = PLAIN_CHAT_FIELDS | TEMPLATE_FIELDS | ENDING_FIELDS | IDENTITY_FIELDS | NEUTRAL_SAMPLING.keys()
    style = MessageStyle(format=found.format, reasoning_field="reasoning")
    return PlainChat(
        fields=frozenset({*fields, "logit_bias", "min_tokens", "parallel_tool_calls"}),
        foreign_fields=frozenset() if found.calls else frozenset({"tools"}),
        continues_only=True,
        has_chat_defaults=True,
        style=style,
    )
