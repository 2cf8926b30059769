"""Tools and reasoning through the proxy. The model is tiny and random, so a bias makes it think and call."""

import json
import re
from contextlib import ExitStack
from functools import cache

import jsonschema
import pytest

from tests.localengine.support import tiny, true_logprobs
from tests.support.formats import DECLARED, TEMPLATES, tokenizer_with
from tests.support.responses import RESPONSES, as_response_request, response_of, said_in
from tests.support.serving import proxy_in_thread
from tests.support.wire import CHAT, events, reply_of

pytestmark = pytest.mark.model
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Köln"]}},
    "required": ["city"],
    "additionalProperties": False,
}
FUNCTION = {"name": "weather", "parameters": CITY}
TOOLS = [{"type": "function", "function": FUNCTION}]
STRICT = [{"type": "function", "function": FUNCTION | {"strict": True}}]
SCHEMA = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
USER = {"role": "user", "content": "Hi"}
ASKED = {"messages": [USER], "max_tokens": 150, "temperature": 0, "logprobs": True, "top_logprobs": 0}
TOKENIZER = tokenizer_with(TEMPLATES["tagged"])
FORMS = pytest.mark.parametrize("stream", [False, True], ids=["whole", "stream"])


def leaning(*tokens):
    """The model says each a few times where it may, in this order, until the penalty outweighs the bias."""
    biases = {str(TOKENIZER.convert_tokens_to_ids(token)): 100 - 15 * at for at, token in enumerate(tokens)}
    return {"logit_bias": biases, "frequency_penalty": 2}


@pytest.fixture(scope="module")
def model():
    return tiny(vocab_size=len(TOKENIZER), eos_token_id=TOKENIZER.eos_token_id, max_position_embeddings=1024)


@pytest.fixture(scope="module")
def served(model, tmp_path_factory):
    with ExitStack() as stack:

        @cache
        def serve(name="tagged", *, declares=False, **settings):
            folder = tmp_path_factory.mktemp("model")
            model.save_pretrained(folder)
            tokenizer_with(TEMPLATES[name], response_template=DECLARED if declares else None).save_pretrained(folder)
            return stack.enter_context(proxy_in_thread(model=str(folder), device="cpu", cache_tokens=2000, **settings))

        yield serve


def choice_of(client, request):
    sent = client.post(CHAT, json=request)
    assert sent.status_code == 200, sent.text
    for part in (event["choices"][0] for event in events(sent.text)[:-1]):  # V8; a special mark has no bytes
        said = part["delta"].get("reasoning_content") or part["delta"].get("content") or ""
        entries = (part["logprobs"] or {}).get("content", ())
        assert said.encode() in b"".join(bytes(entry["bytes"] or entry["token"].encode()) for entry in entries)
    return reply_of(request, sent.text)["choices"][0]


def assert_one_call(choice):
    (call,) = choice["message"]["tool_calls"]
    assert (call["function"]["name"], choice["finish_reason"]) == ("weather", "tool_calls")
    jsonschema.validate(json.loads(call["function"]["arguments"]), CITY)
    return call["function"]


@FORMS
@pytest.mark.parametrize(
    ("name", "marks", "fields"),
    [
        ("tagged", ("<think>", "a", "</think>"), {"tools": TOOLS, "tool_choice": "required"}),
        ("tagged", ("<think>", "</think>", "<tool_call>"), {"tools": STRICT}),
        ("marked", ("[THINK]", "a", "[/THINK]", "[TOOL_CALLS]"), {"tools": STRICT}),
        ("parameters", ("<think>", "</think>"), {"tools": TOOLS, "tool_choice": "required"}),
    ],
)
def test_a_thought_and_a_call_have_true_values(served, model, name, marks, fields, stream):
    request = ASKED | leaning(*marks) | fields | {"parallel_tool_calls": False, "stream": stream}
    choice = choice_of(served(name), request | {"return_token_ids": True})
    function, ids = assert_one_call(choice), choice["token_ids"]
    assert choice["message"]["reasoning_content"]
    assert choice["message"]["reasoning_content"] in TOKENIZER.decode(ids, skip_special_tokens=True)
    assert function["arguments"] in TOKENIZER.decode(ids)

    rendered = tokenizer_with(TEMPLATES[name]).apply_chat_template([USER], fields["tools"], add_generation_prompt=True)
    prompt = rendered["input_ids"]
    truth = true_logprobs(model, prompt + ids)[range(len(prompt) - 1, len(prompt + ids) - 1), ids]
    assert [entry["logprob"] for entry in choice["logprobs"]["content"]] == pytest.approx(truth.tolist(), abs=1e-4)

    asked = as_response_request(request)
    response = response_of(asked, served(name).post(RESPONSES, json=asked))
    thought, content, calls = said_in(response)
    entries = response["output"][0]["content"][0]["logprobs"]
    assert "".join(entry["token"] for entry in entries if entry["bytes"]) == thought
    assert (thought, calls) == (choice["message"]["reasoning_content"], [tuple(function.values())])
    assert content == choice["message"]["content"]


@FORMS
def test_a_schema_holds_after_the_thought(served, stream):
    request = ASKED | leaning("<think>", "a", "</think>") | {"response_format": SCHEMA, "stream": stream}
    message = choice_of(served(), request)["message"]
    assert "a" in message["reasoning_content"]
    jsonschema.validate(json.loads(message["content"]), CITY)


def test_a_mark_that_a_stop_string_cuts_keeps_its_entry(served):
    choice = choice_of(served(), ASKED | leaning("<think>") | {"stop": "think", "stream": True})
    assert (choice["message"]["content"], len(choice["logprobs"]["content"])) == ("<", 1)


def test_sampling_values_show_a_forced_call(served):
    request = ASKED | {"tools": TOOLS, "tool_choice": "required", "reasoning_effort": "none", "max_tokens": 1}
    (entry,) = choice_of(served(), request | {"logprobs_mode": "sampling", "top_logprobs": 20})["logprobs"]["content"]
    assert {other["token"] for other in entry["top_logprobs"]} == {"<", "<tool_call>"}


@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        ({"reasoning_effort": "none"}, False),
        ({"reasoning_effort": "high"}, True),
        ({"reasoning_effort": "high", "chat_template_kwargs": {"enable_thinking": False}}, False),
    ],
)
def test_one_prompt_in_generating_scoring_and_tokenizing(served, fields, thinks):
    def conversation(arguments):
        call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": arguments}}
        calling = {"role": "assistant", "content": "", "reasoning_content": "Hm", "tool_calls": [call]}
        return [USER, calling, {"role": "tool", "tool_call_id": "a", "content": "sunny"}]

    truth = TOKENIZER.apply_chat_template(
        conversation({"city": "Köln"}), TOOLS, add_generation_prompt=True, enable_thinking=thinks
    )["input_ids"]
    request = fields | {"messages": conversation('{"city":"K\\u00f6ln"}'), "tools": TOOLS, "tool_choice": "none"}
    request["messages"][1] |= {"content": None, "reasoning_content": None, "reasoning": "Hm"}
    reply = served().post(CHAT, json=request | {"max_tokens": 1, "return_token_ids": True, "prompt_logprobs": 0}).json()
    assert reply["prompt_token_ids"] == served().post("/tokenize", json=request).json()["tokens"] == truth
    assert [int(next(iter(listed))) for listed in reply["prompt_logprobs"][1:]] == truth[1:]

    scored = served().post("/v1/choices", json={"messages": request["messages"], "tools": TOOLS, "options": ["~", "^"]})
    with_an_empty_thought = TOKENIZER.apply_chat_template(
        conversation({"city": "Köln"}), TOOLS, add_generation_prompt=True, enable_thinking=False
    )
    assert scored.json()["usage"]["prompt_tokens"] == len(with_an_empty_thought["input_ids"])


def tool(**function):
    return {"tools": [{"type": "function", "function": FUNCTION | function}]}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "tools[0]"),
        (tool(name='a"b'), "tools[0].function.name"),
        (tool(strict="yes"), "tools[0].function.strict"),
        (tool(parameters={"type": "array"}), "tools[0].function.parameters"),
        ({"tools": TOOLS * 2}, "tools[1].function.name"),
        (tool() | {"tool_choice": "any"}, "tool_choice"),
        (tool() | {"tool_choice": {"type": "function", "function": {"name": "other"}}}, "tool_choice"),
        (tool() | {"parallel_tool_calls": 0}, "parallel_tool_calls"),
        (tool(strict=True, parameters={"properties": {"a": {"uniqueItems": True}}}), "tools"),
        (
            tool() | {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 1}}}},
            "response_format",
        ),
        ({"reasoning_effort": 3}, "reasoning_effort"),
        ({"messages": [USER, {"role": "assistant", "tool_calls": [1]}]}, "messages[1].tool_calls"),
    ],
)
def test_bad_input_is_named(served, fields, param):
    sent = served().post(CHAT, json=ASKED | fields | {"stream": True})
    assert (sent.status_code, sent.json()["error"]["param"]) == (400, param)


def test_a_forced_call_that_is_not_strict_skips_what_cannot_be_enforced(served):
    fields = tool(parameters=CITY | {"not": {"required": ["a"]}}) | {"tool_choice": "required"}
    assert_one_call(choice_of(served(), ASKED | fields | {"parallel_tool_calls": False, "reasoning_effort": "none"}))


_FORCE = {"tool_choice": "required", "parallel_tool_calls": False}


@pytest.mark.parametrize(
    ("name", "fields", "words", "declares"),
    [
        ("no tools", {"tools": TOOLS}, "no place for tools.*set tool_choice to required", False),
        ("keys", {"tools": STRICT}, "are not JSON.*set tool_choice to required", False),
        ("bare", {"tools": TOOLS, "response_format": SCHEMA}, "cannot be told.*set tool_choice to required", False),
        ("unknown calls", {"tools": TOOLS} | _FORCE, "tool calls of .*model.* is unknown.*response_template", True),
    ],
)
def test_a_refusals_remedy_helps(served, name, fields, words, declares):
    error = served(name).post(CHAT, json=ASKED | fields).json()["error"]
    assert error["code"] == "unsupported_by_backend"
    assert re.search(words, error["message"])
    assert_one_call(choice_of(served(name, declares=True) if declares else served(name), ASKED | fields | _FORCE))


@pytest.mark.parametrize(
    ("name", "fields"),
    [("unknown thoughts, never opened", {"response_format": SCHEMA}), ("no tools", {"reasoning_effort": "low"})],
)
def test_what_would_have_no_sure_effect_is_refused(served, name, fields):
    error = served(name).post(CHAT, json=ASKED | fields).json()["error"]
    assert (error["code"], error["param"]) == ("unsupported_by_backend", *fields)


def test_an_unknown_format_is_announced_and_never_parsed(served):
    clauses = served("unknown calls").get("/capabilities").json()["models"][0]["clauses"]
    assert clauses["C3"]["status"] == "refused"
    request = ASKED | leaning("<tool_call>") | {"tools": TOOLS, "max_tokens": 2}
    reply = served("unknown calls", on_inexact="mark").post(CHAT, json=request).json()
    assert (reply["choices"][0]["message"]["content"], reply["logparity"]) == ("<tool_call>" * 2, {"inexact": ["F1"]})
