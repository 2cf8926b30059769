"""What every server's signature has: how it splits a text, and how it renders conversations."""

import re
from collections.abc import Awaitable, Callable

from logparity_adapters.common.probes import CONVERSATION, QUESTION, unless_objected
from logparity_adapters.formats import samples
from logparity_adapters.tokenizing.tokenizer import ServerEncode
from logparity_contract.backend import TOKENIZER
from logparity_contract.caller import Caller
from logparity_contract.entries import Json

Render = Callable[[Json, Caller], Awaitable[str]]

SAMPLE = "  It's 1234567, extraordinarily so!\n\n\tcaf\u00e9 \u4f60\u597d \U0001f999 <s></s><|im_end|><|eot_id|><think>"
_CONVERSATIONS: tuple[Json, ...] = (
    {"messages": CONVERSATION},
    {"messages": [{"role": "system", "content": "Be brief."}, *QUESTION], "tools": samples.TOOLS},
)


async def prompt_signature(encode: ServerEncode, render: Render, caller: Caller) -> Json:
    ids = await unless_objected(encode(SAMPLE, caller))
    prompts = [await unless_objected(render(fields, caller)) for fields in _CONVERSATIONS]
    # A template may write the time.
    return {TOKENIZER: ids, "chat template": [prompt and re.sub(r"\d", "", prompt) for prompt in prompts]}
