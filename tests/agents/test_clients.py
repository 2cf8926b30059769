"""Other people's clients call a tool, with nothing changed but their base URL."""

import anthropic
import openai
import pytest

from tests.clients.running import result_of
from tests.support.episodes import largest_gap, samples_of, trained

QUESTION = {"role": "user", "content": "What is the weather in Paris?"}
WAYS = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def check(stage, name, answer, written, *, may_split=False):
    """`written` are the counts of tokens in the client's own replies."""
    assert "sunny" in answer.lower()
    found = samples_of(stage.proxy, name)
    assert found["complete"]
    assert [turn["opens_segment"] for turn in found["turns"]] in (
        ["start", None],
        *[["start", "retokenized"]] * may_split,
    )
    assert [turn["end"] - turn["start"] for sample in found["samples"] for turn in sample["turns"]] == written
    assert "sunny" not in stage.text_of(trained(found["samples"][0])[: written[0]])
    gap = largest_gap(stage.oracle, found["samples"])
    print(f"\n{name}: {len(found['samples'])} sample, {sum(written)} tokens, largest difference {gap:.1e}")
    assert gap <= 1e-3
    verified = stage.proxy.post(f"/trajectories/{name}/verify").json()
    assert verified["verified_tokens"] == sum(written)
    assert verified["largest_gap"] <= 1e-3


@WAYS
def test_openai_chat(stage, stream, request):
    name, messages, written = f"chat-{stream}", [QUESTION], []
    client = openai.OpenAI(base_url=stage.url(name), api_key="none")
    request.addfinalizer(client.close)
    for _ in range(2):
        asked = {"model": stage.setup.served_name, "messages": messages, "tools": stage.tools, "temperature": 0}
        if stream:
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            for chunk in client.chat.completions.create(**asked, stream=True, stream_options={"include_usage": True}):
                state.handle_chunk(chunk)
            reply = state.get_final_completion()
        else:
            reply = client.chat.completions.create(**asked)
        message = reply.choices[0].message
        assert reply.choices[0].logprobs is None
        written.append(reply.usage.completion_tokens)
        results = [{"role": "tool", "tool_call_id": call.id, "content": "sunny"} for call in message.tool_calls or ()]
        messages += [message, *results]
    check(stage, name, message.content, written)


@WAYS
def test_openai_responses(stage, stream, request):
    name, items, written = f"responses-{stream}", [QUESTION], []
    client = openai.OpenAI(base_url=stage.url(name), api_key="none")
    request.addfinalizer(client.close)
    tools = [{"type": "function", **tool["function"]} for tool in stage.tools]
    for _ in range(2):
        asked = {"model": stage.setup.served_name, "input": items, "tools": tools, "temperature": 0}
        if stream:
            with client.responses.stream(**asked) as events:
                reply = events.get_final_response()
        else:
            reply = client.responses.create(**asked)
        written.append(reply.usage.output_tokens)
        calls = [item for item in reply.output if item.type == "function_call"]
        items += reply.output
        items += [{"type": "function_call_output", "call_id": call.call_id, "output": "sunny"} for call in calls]
    check(stage, name, reply.output_text, written)


@WAYS
def test_anthropic(stage, stream, request):
    name, messages, written, reasons = f"messages-{stream}", [QUESTION], [], []
    client = anthropic.Anthropic(base_url=stage.url(name), api_key="none")
    request.addfinalizer(client.close)
    functions = [tool["function"] for tool in stage.tools]
    tools = [{"name": f["name"], "description": f["description"], "input_schema": f["parameters"]} for f in functions]
    for _ in range(2):
        asked = {"model": stage.setup.served_name, "messages": messages, "tools": tools, "max_tokens": 100}
        asked["output_config"] = {"effort": "medium"}
        if stream:
            with client.messages.stream(**asked, extra_body={"temperature": 0}) as events:
                reply = events.get_final_message()
        else:
            reply = client.messages.create(**asked, extra_body={"temperature": 0})
        assert reply.content[0].type == "thinking"
        written.append(reply.usage.output_tokens)
        reasons.append(reply.stop_reason)
        calls = [block for block in reply.content if block.type == "tool_use"]
        assert [call.input for call in calls] in ([], [{"city": "Paris"}])
        results = [{"type": "tool_result", "tool_use_id": call.id, "content": "sunny"} for call in calls]
        messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    assert reasons == ["tool_use", "end_turn"]
    check(stage, name, reply.content[-1].text, written)


@pytest.mark.parametrize("way", ["whole", "streamed", "chat", "strict"])
def test_openai_agents_sdk(stage, way):
    if (stage.setup.server, stage.setup.model, way) == ("sglang", "channels", "strict"):
        pytest.skip("the bare server's parser, too, misses the call that its own grammar has bound")
    name = f"agents-{way}"
    result = result_of("openai-agents", "with_openai_agents.py", stage.url(name), stage.setup.served_name, way)
    assert result["asked"] == ["Paris"]
    # A strict tool needs the server's chat route, and of those only SGLang's takes ids.
    may_split = way == "strict" and stage.setup.server in ("vllm", "llamacpp")
    check(stage, name, result["answer"], result["written"], may_split=may_split)
