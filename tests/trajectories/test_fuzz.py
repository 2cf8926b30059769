"""Seeded damage to a second turn. Any orderly answer will do, and what is stored must stay readable."""

import random

import pytest

from tests.sidecar.test_fuzz import ROUNDS, mutated
from tests.trajectories.agent import CALL, THOUGHT, result, user
from tests.zoo.scripts import CITY, TOOLS

ASK = [user("Weather?")]


def second_turns(call):
    (made,) = call["tool_calls"]
    function = made["function"]
    used = {"type": "tool_use", "id": made["id"], "name": "get_weather", "input": {"city": "Paris"}}
    done = {"type": "tool_result", "tool_use_id": made["id"], "content": [{"type": "text", "text": "sunny"}]}
    blocks = [{"role": "assistant", "content": [{"type": "thinking", "thinking": "Hmm."}, used]}, user([done])]
    items = [{"type": "function_call", "call_id": "a", **function}, {"type": "reasoning", "summary": []}]
    return {
        "/v1/chat/completions": {"messages": [*ASK, call, result(call)], "tools": TOOLS, "max_tokens": 2, "n": 2},
        "/v1/responses": {"input": [*ASK, *items], "max_output_tokens": 2, "top_logprobs": 1},
        "/v1/messages": {"messages": [*ASK, *blocks], "max_tokens": 2, "system": "a", "stop_sequences": ["x"]}
        | {"tools": [{"name": "get_weather", "input_schema": CITY}], "tool_choice": {"type": "auto"}}
        | {"thinking": {"type": "enabled"}, "output_config": {"effort": "low"}, "chat_template_kwargs": {"a": 1}},
        "/verify": {"max_tokens": 2},
    }


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses", "/v1/messages", "/verify"])
def test_requests(agent, path):
    chance, body = random.Random(0), second_turns(agent.turn(ASK, THOUGHT, CALL))[path]
    assert agent.proxy.post(agent.root + path, json=body).status_code == 200
    for _ in range(ROUNDS):
        reply = agent.proxy.post(agent.root + path, json=(sent := mutated(body, chance)))
        assert reply.status_code in (200, 400), (sent, reply.text)
    assert {turn["status"] for turn in agent.read()["turns"]} == {"done"}
