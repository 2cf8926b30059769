"""Anthropic's messages (J8) and Responses, through their makers' SDKs."""

import anthropic
import openai
import pytest

from tests.support.talking_vllm import text_of
from tests.trajectories.agent import CALL, RETRY, THOUGHT, WORD, user
from tests.zoo.scripts import CITY

TOOLS = [{"name": "get_weather", "description": "Weather now", "input_schema": CITY}]
ASK = [user("Weather?")]


def create(agent, messages, *, stream=False, **fields):
    asked = {"model": "mock", "messages": messages, "tools": TOOLS, "max_tokens": 500} | fields
    with anthropic.Anthropic(base_url=agent.url.removesuffix("/v1"), api_key="none", max_retries=0) as client:
        if not stream:
            return client.messages.create(**asked)
        with client.messages.stream(**asked) as events:
            return events.get_final_message()


@pytest.mark.parametrize("stream", [False, True])
def test_an_episode_as_a_coding_agent_sends_it(agent, server, stream):
    def system(number):
        billing = {"type": "text", "text": f"x-anthropic-billing-header: cch={number};"}
        return [billing, {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]

    agent.sampled = [server.will_say(THOUGHT, "Looking.\n", CALL), server.will_say("Sunny.")]
    first = create(agent, ASK, system=system(1), stream=stream, thinking={"type": "enabled", "budget_tokens": 1024})
    thought, text, call = first.content
    assert (thought.thinking, bool(thought.signature), text.text) == ("Hmm.", True, "Looking.")
    assert (call.input, first.stop_reason) == ({"city": "Paris", "metric": False, "days": 2.0}, "tool_use")
    done = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "sunny"}]}
    messages = [*ASK, {"role": "assistant", "content": [text, call]}, {"role": "user", "content": [done]}]
    messages.append({"role": "system", "content": "Little time is left."})
    second = create(agent, messages, system=system(2), stream=stream, thinking={"type": "adaptive"})
    assert (second.content[0].text, second.stop_reason, agent.reasons()) == ("Sunny.", "end_turn", ["start", None])
    (sample,) = agent.read()["samples"]
    assert second.usage.input_tokens + second.usage.output_tokens == len(sample["token_ids"])
    read = text_of(sample["token_ids"])
    assert ("billing" in read, "Be brief." in read, "Little time" in read) == (False, True, True)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("says", "ending"), [("A END", ("stop_sequence", "END")), ("A ", ("max_tokens", None))])
def test_how_a_message_ends(agent, server, says, ending, stream):
    server.will_say(says, ends=False)
    for headers in (None, RETRY):
        reply = create(agent, ASK, stop_sequences=["END"], stream=stream, extra_headers=headers)
        assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == ("A ", *ending)


def test_counting_and_switching_thinking_off(agent, server):
    off = {"thinking": {"type": "disabled"}}
    with anthropic.Anthropic(base_url=agent.url, api_key="none") as client:
        counted = client.messages.count_tokens(model="mock", messages=ASK, tools=TOOLS, **off)
    server.will_say("Fine.")
    assert create(agent, ASK, **off).usage.input_tokens == counted.input_tokens
    assert text_of(agent.read()["samples"][0]["token_ids"]).endswith("<think>\n\n</think>\n\nFine.</s>")


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": [{"role": "user", "content": [{"type": "image", "source": {}}]}]}, "'image'"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, r"tools\[0\]"),
        ({"messages": [user("x" * 140_000)]}, "prompt is too long"),
        ({"messages": [{"role": "user", "content": 3}]}, r"messages\[0\].content"),
    ],
)
def test_errors_have_anthropics_shape(agent, fields, named):
    with pytest.raises(anthropic.BadRequestError, match=named) as raised:
        create(agent, **{"messages": ASK} | fields)
    assert (raised.value.body["type"], raised.value.body["error"]["type"]) == ("error", "invalid_request_error")


def test_a_response_goes_on_without_its_thought_and_comes_again_with_its_entries(agent, server, request):
    client = openai.OpenAI(base_url=agent.url, api_key="none")
    request.addfinalizer(client.close)
    asked = {"model": "mock", "tools": [{"type": "function", "name": "get_weather", "parameters": CITY}], "store": True}
    agent.sampled = [server.will_say(THOUGHT, CALL), server.will_say(THOUGHT, "A", WORD)]
    thought, call = client.responses.create(input=ASK, **asked).output
    items = [*ASK, {"type": "reasoning", "id": thought.id, "summary": []}, call]
    items.append({"type": "function_call_output", "call_id": call.call_id, "output": "sunny"})
    for headers in (None, RETRY):
        reply = client.responses.create(input=items, top_logprobs=1, extra_headers=headers, **asked)
        assert [entry.token for entry in reply.output[1].content[0].logprobs] == ["A", " w300"]
    assert agent.reasons() == ["start", None]
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        client.responses.create(input="More", previous_response_id=reply.id, **asked)
