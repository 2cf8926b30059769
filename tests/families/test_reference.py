"""The judge's own reading of each family, on what that family's model is trained to write."""

import json

import pytest

from tests.families.formats import FORMATS
from tests.families.scripts import CALLS, FORECAST, NAME, Turn
from tests.families.table import FAMILIES
from tests.zoo.reading import Asked, spells

_PROMPTS = {"channels": "<|start|>assistant", "opener": "<think>\n", "r1": "<think>\n"}
_PROMPTS |= {"deepseek": "<think>", "glm": "<think>"}


def message_of(turn, name=NAME):
    calls = [{"function": {"name": name, "arguments": json.dumps(arguments)}} for arguments in turn.calls]
    return {"reasoning": turn.thought, "content": turn.text, "tool_calls": calls}


@pytest.mark.parametrize("calls", [[], CALLS[FORECAST][1]], ids=["answer", "call"])
def test_only_the_written_message_is_spelled(setup, calls):
    family = FAMILIES[setup.model]
    if calls and not family.has_tools:
        pytest.skip("the family has no tools")
    turn = Turn("Easy." if family.thinks else "", "" if calls else "It is not safe.", calls)
    text = family.write(turn)
    for end in family.ends.split():
        text = text.removesuffix(end)
    reading = FORMATS[setup.model].read(text, Asked(_PROMPTS.get(setup.model, ""), may_call=family.has_tools))
    assert reading.is_regular
    assert "".join(part for _, part in reading.spans) == text
    assert spells(reading, message_of(turn), (), ())

    others = [message_of(turn) | change for change in ({"content": "It is safe."}, {"reasoning": "Easy"})]
    if calls:
        others += [message_of(turn, "get_water"), message_of(Turn(turn.thought, "", [{"city": "東京", "days": 3}]))]
        others += [message_of(turn) | {"tool_calls": []}]
    assert not any(spells(reading, other, (), ()) for other in others)
