"""The chat requests that each family is sent, in groups."""

import json

from tests.families import scripts
from tests.families.scripts import AS_JSON, COMPARE, FORECAST, FRANCE, LETTER, OCTOPUS, SNOW, TOOLS, WEATHER
from tests.zoo.cases import SAMPLED, SCHEMA, assistant, user

NAMED = {"type": "function", "function": {"name": scripts.NAME}}
SYSTEM = {"role": "system", "content": scripts.SYSTEM}
AFTER_A_CALL = [user(WEATHER), *scripts.call_and_result(json.dumps({"city": "Paris"}))]


def thinking(family, is_on):
    return {"chat_template_kwargs": dict.fromkeys(family.switches, is_on)} if family.switches else {}


def chat(family, *messages, **fields):
    """With thinking on, unless the fields say otherwise. Text stands for a user's message."""
    messages = [user(message) if isinstance(message, str) else message for message in messages]
    body = {"messages": messages, "logprobs": True, "top_logprobs": 2, "max_tokens": 70, "temperature": 0}
    return body | thinking(family, True) | fields


def answers(family):
    found = [
        chat(family, FRANCE, return_token_ids=True),
        chat(family, OCTOPUS, top_logprobs=20),
        chat(family, LETTER),
        chat(family, AS_JSON, top_logprobs=0),
        chat(family, SYSTEM, "Hello", assistant("Hi."), SNOW, return_token_ids=True),
        chat(family, SNOW, **SAMPLED),
    ]
    if family.switches:
        off = thinking(family, False)
        found += [chat(family, LETTER, **off), chat(family, OCTOPUS, return_token_ids=True, **off)]
        found += [{name: value for name, value in chat(family, SNOW).items() if name not in off}]
    return found


def calls(family):
    if not family.has_tools:
        return []
    found = [chat(family, question, tools=TOOLS) for question in (WEATHER, FORECAST, COMPARE, LETTER, AS_JSON)]
    found += [chat(family, WEATHER, tools=TOOLS, tool_choice=choice) for choice in ("required", NAMED)]
    found += [chat(family, WEATHER, tools=TOOLS, tool_choice="required", ignore_eos=True)]  # the grammar may end it
    found += [chat(family, WEATHER, tools=TOOLS, ignore_eos=True)]
    found += [chat(family, SNOW, tools=TOOLS, tool_choice="none")]
    found += [chat(family, *AFTER_A_CALL, tools=TOOLS, return_token_ids=True)]
    if family.switches:
        found += [chat(family, WEATHER, tools=TOOLS, return_token_ids=True, **thinking(family, False))]
    return found


def stops(family):
    found = [chat(family, FRANCE, stop=[stop]) for stop in ("ser asks", "ital of", " Paris", " capital of Spain")]
    found += [chat(family, OCTOPUS, stop=["🐙"])]  # in several tokens
    if family.has_tools:
        found += [chat(family, WEATHER, tools=TOOLS, stop=["Paris"]), chat(family, FRANCE, tools=TOOLS, stop=[" of"])]
    return found


def schemas(family):
    found = [chat(family, AS_JSON, response_format=SCHEMA, max_tokens=30)]
    return found + [found[0] | thinking(family, False)] * bool(family.switches)


def endings(family):
    begun = (FRANCE, assistant("The capital of"))
    return [
        chat(family, *begun, continue_final_message=True),
        chat(family, *begun, continue_final_message=True, return_token_ids=True, **thinking(family, False)),
    ]


GROUPS = {group.__name__: group for group in (answers, calls, stops, schemas, endings)}
