"""vLLM renders some models' prompts with its own code, which ignores some flags, and which `/tokenize` may not use."""

from dataclasses import replace

from logparity_adapters.common.probes import QUESTION, unless_objected
from logparity_adapters.common.server import PLAIN_CHAT_FIELDS
from logparity_adapters.formats import samples
from logparity_adapters.formats.finding import Findings
from logparity_adapters.vllm.driver import VllmDriver
from logparity_contract.backend import Caller
from logparity_contract.formats import MessageStyle
from logparity_contract.influences import ENDING_FIELDS, IDENTITY_FIELDS, NEUTRAL_SAMPLING, TEMPLATE_FIELDS
from logparity_contract.profile import PlainChat

_BEGUN = "It is"
_TOLD = [{"role": "system", "content": "Be brief."}, *QUESTION]
_EXCHANGE = [
    {"role": "assistant", "content": "", "tool_calls": [samples.CALL]},
    {"role": "tool", "content": "found", "tool_call_id": samples.CALL_ID},
]
_CONTINUED = {"messages": [*QUESTION, {"role": "assistant", "content": _BEGUN}], "continue_final_message": True}
_CONVERSATIONS = (_CONTINUED, {"messages": _TOLD}, {"messages": [*_TOLD, *_EXCHANGE], "tools": samples.TOOLS})


async def probe_prompts(driver: VllmDriver, caller: Caller) -> tuple[VllmDriver, bool]:
    """A driver that gives the prompts which generating reads, and whether the server continues a message."""
    by_chat, continues = replace(driver, tokenizes=False), True
    for fields in _CONVERSATIONS:
        if (read := await unless_objected(by_chat.encode_chat(fields, caller))) is None:
            continue
        if fields is _CONTINUED:
            continues = read.text.rstrip().endswith(_BEGUN)
        given = await unless_objected(driver.encode_chat(fields, caller)) if driver.tokenizes else None
        if not continues or given is None or given.ids != read.ids:
            return by_chat, continues
    return driver, continues


def continuing_chat(found: Findings) -> PlainChat:
    """The completions route has chat's defaults, and takes these fields in the same sense."""
    fields = PLAIN_CHAT_FIELDS | TEMPLATE_FIELDS | ENDING_FIELDS | IDENTITY_FIELDS | NEUTRAL_SAMPLING.keys()
    style = MessageStyle(format=found.format, reasoning_field="reasoning")
    return PlainChat(
        fields=frozenset({*fields, "logit_bias", "min_tokens"}),
        foreign_fields=frozenset() if found.calls else frozenset({"tools"}),
        continues_only=True,
        style=style,
    )
