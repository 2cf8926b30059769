"""The server renders a conversation up to its last usual point, and the model's template gives the rest."""

import pytest

from logparity_adapters.tokenizing.endings import render_ending
from logparity_adapters.tokenizing.template import ChatTemplate
from logparity_contract.errors import Unsupported

pytestmark = pytest.mark.anyio

TEMPLATE = ChatTemplate(
    "{% for m in messages %}<|{{ m.role }}|>{{ '<think></think>' if m.role == 'assistant' }}{{ m.content }}<|end|>"
    "{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}",
    {},
)
MESSAGES = [{"role": "user", "content": "Is snow cold?"}, {"role": "assistant", "content": "Yes"}]
OPENING = "[tools as the server spells them]<|user|>Is snow cold?<|end|><|assistant|><think></think>Yes"


async def on_server(fields):
    assert fields["messages"] == MESSAGES[:1]
    return "[tools as the server spells them]" + TEMPLATE.render(fields)


@pytest.mark.parametrize(
    ("flags", "ending"),
    [
        ({"continue_final_message": True}, ""),
        ({"add_generation_prompt": False}, "<|end|>"),
        ({}, "<|end|><|assistant|>"),
    ],
)
async def test_each_ending(flags, ending):
    assert await render_ending({"messages": MESSAGES, **flags}, TEMPLATE, on_server) == OPENING + ending


async def test_a_server_with_another_template_is_refused():
    async def otherwise(_fields):
        return "USER: Is snow cold?\nASSISTANT:"

    with pytest.raises(Unsupported, match="clause C6"):
        await render_ending({"messages": MESSAGES}, TEMPLATE, otherwise)
