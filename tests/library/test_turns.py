"""The assistant's tokens under published chat templates."""

import asyncio
from itertools import groupby

import pytest
import tokenizers
import transformers

from logparity._measuring.side import Side
from logparity._measuring.turns import Unscorable, assistants_tokens
from logparity_contract.vocabulary import Vocabulary, byte_level_bytes
from tests.families.table import FAMILIES
from tests.support.archive import template

pytestmark = pytest.mark.heavy

_HARMONY = "<|startoftext|> <|start|> <|channel|> <|constrain|> <|message|> <|end|> <|return|> <|call|>"
CALL = {"id": "call12345", "type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "description": "", "parameters": {"type": "object", "properties": {}}},
    }
]


class Rendering:
    """A side that only tokenizes, with a token for each byte and each of the family's delimiters."""

    text_of = Side.text_of

    def __init__(self, family):
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        core = tokenizers.Tokenizer(tokenizers.models.BPE({char: at for at, char in enumerate(alphabet)}, []))
        core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        special, plain = (family.special or _HARMONY).split(), family.plain.split()
        core.add_special_tokens(special)
        core.add_tokens(plain)
        named = {
            "bos_token": family.start,
            "eos_token": family.ends.split()[0],
            "chat_template": template(family.template),
        }
        self.tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, **named)
        pieces = [*map(byte_level_bytes, alphabet), *(name.encode() for name in special + plain)]
        self.vocabulary = Vocabulary(pieces, range(256, 256 + len(special)))

    async def tokenize(self, given):
        options = {name: given.get(name) for name in ("tools", "add_generation_prompt")}
        return self.tokenizer.apply_chat_template(given["messages"], return_dict=False, **options)


def turns_of(name, messages, **further):
    side, given = Rendering(FAMILIES[name]), {"messages": messages, "add_generation_prompt": False, **further}
    ids = asyncio.run(side.tokenize(given))
    mask = asyncio.run(assistants_tokens(side, given, ids))
    runs = groupby(zip(ids, mask, strict=True), key=lambda pair: pair[1])
    return [side.text_of([token for token, _ in run]) for counts, run in runs if counts]


def said(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


@pytest.mark.parametrize("name", FAMILIES)
def test_each_turn_has_its_answer_and_nothing_of_the_users(name):
    messages = said("QUESTION one", "First answer.", "QUESTION: First answer.", "Second answer.")
    messages[1] |= {"reasoning_content": "A thought.", "thinking": "A thought."}
    first, second = turns_of(name, messages)
    assert ("First answer." in first, "Second answer." in second) == (True, True)
    assert not any(word in first + second for word in ("QUESTION", "user", "User"))
    ends = (*FAMILIES[name].ends.split(), "<|end|>", "answer." if name == "glm" else "<|end|>")  # GLM closes no turn
    assert (first.endswith(ends), second.endswith(ends)) == (True, True), (first, second)


@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family.has_tools])
def test_a_call_counts_and_its_result_does_not(name):
    calling = {"role": "assistant", "content": "", "tool_calls": [CALL]}
    result = {"role": "tool", "tool_call_id": CALL["id"], "name": "weather", "content": "RESULT"}
    counted = "".join(turns_of(name, [*said("QUESTION"), calling, result, said("", "It rains.")[1]], tools=TOOLS))
    assert [word in counted for word in ("Oslo", "It rains.", "RESULT", "QUESTION")] == [True, True, False, False], (
        counted
    )


def test_turns_that_a_template_rewrites_are_refused():
    messages = said("One", "First.", "Two", "Second.")
    side = Rendering(FAMILIES["llama"])
    side.tokenizer.chat_template = "{{ messages | length }}{% for m in messages %}{{ m.content }}<|eot_id|>{% endfor %}"
    given = {"messages": messages}
    with pytest.raises(Unscorable, match="rewrites"):
        asyncio.run(assistants_tokens(side, given, asyncio.run(side.tokenize(given))))
