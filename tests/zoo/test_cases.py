"""Thinking, tools, odd tokens and odd endings through the proxy, against float32 transformers."""

import re

import pytest

from tests.live.verifying import refused_clause
from tests.support.responses import RESPONSES, as_response_request, entries_in, response_of, said_in
from tests.support.serving import client_for, proxy_in_process
from tests.support.wire import CHAT, LEGACY, events, reply_of
from tests.zoo.cases import BOTH, CASES, CHOICES, PIECES, THINKER, WEATHER, assistant, chat
from tests.zoo.judge import flags_of
from tests.zoo.refusals import may_be_refused
from tests.zoo.scripts import TOOLS
from tests.zoo.verifying import is_same_message, messages_of, without_alternatives, without_logprobs

NAMES = [*BOTH, *THINKER, *PIECES]
_SERVED_EVERYWHERE = {"greedy", "thinking off", "cut inside a thought", "stop in the answer", "stop token"}
_SERVED_EVERYWHERE |= {"the other end token", "continued message", "final assistant message", "legacy stop"}
_AS_RESPONSES = ["greedy", "several turns", "pieces of characters", "cut inside a character", "schema", "thinking off"]
_AS_RESPONSES += ["cut inside a thought", "tool call", "tool call, named", "tools that are not called"]
_OWN_ON_LLAMACPP = {"presence_penalty", "frequency_penalty", "response_format"}
_REPAIRS = "x-logparity-repairs"
_UNSPOKEN = ("", "<think>", "</think>")


def has_own_meaning(server, request):
    """Whether the server takes a field in another sense than F5's, which holds only with logprobs (F7)."""
    if server == "sglang":
        return (
            {"stop", "min_tokens"} <= request.keys()
            or {"stop_token_ids", "ignore_eos"} <= request.keys()
            or {"n", "seed"} <= request.keys()
        )
    is_cut_first = request.get("temperature") not in (0, 1)
    return server == "llamacpp" and (is_cut_first or not _OWN_ON_LLAMACPP.isdisjoint(request))


def case_for(bench, name, stream):
    case = CASES[bench.setup.model].get(name)
    if case is None or stream not in case.streams:
        pytest.skip("this is for the other model, or has no streamed form")
    return bench.request(case, stream=stream)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "stream"])
@pytest.mark.parametrize("name", NAMES)
def test_case(bench, name, stream):
    request = case_for(bench, name, stream)
    clause, reply, wrong = bench.outcome(request)
    if clause == "V2" and may_be_refused(bench.setup, request, clause):
        request = without_alternatives(request)
        clause, reply, wrong = bench.outcome(request)
    assert wrong == {}
    if clause is not None:
        assert may_be_refused(bench.setup, request, clause)
        assert name not in _SERVED_EVERYWHERE
        pytest.skip(f"refused, naming {clause}")
    plain = without_logprobs(request)
    if has_own_meaning(bench.setup.family, request) and (relayed := bench.send(plain)).headers[_REPAIRS] == "none":
        bare = bench.upstream.post(CHAT if "messages" in plain else LEGACY, json=plain)
        assert sorted(messages_of(reply_of(plain, relayed.text))) == sorted(messages_of(reply_of(plain, bare.text)))
        return
    for asked, bare in zip(messages_of(reply), messages_of(reply_of(plain, bench.send(plain).text)), strict=True):
        is_seeded = request.get("temperature") == 0 or bench.setup.server != "sglang-0.5.20"
        misspells_padding = name == "padding id" and bench.setup.family == "sglang"  # as "!", when it is relayed
        garbles_call = name == "tool call, stop" and stream and bench.setup.family == "vllm"  # when it is relayed
        assert (
            is_same_message(asked, bare, request.get("stop", ())) or not is_seeded or misspells_padding or garbles_call
        )


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "stream"])
@pytest.mark.parametrize("name", _AS_RESPONSES)
def test_a_response_says_what_chat_does(bench, name, stream):
    chat_request = without_alternatives(case_for(bench, name, stream))
    clause, reply, _ = bench.outcome(chat_request)
    request = as_response_request(chat_request)
    sent = bench.proxy.post(RESPONSES, json=request)
    assert refused_clause(request, sent) == clause
    if clause is not None:
        pytest.skip(f"refused like chat, naming {clause}")
    response = response_of(request, sent)
    ((*said, finish),) = messages_of(reply)
    assert [*said_in(response), response["status"]] == [*said, "incomplete" if finish == "length" else "completed"]

    assert flags_of(response) == flags_of(reply)
    if flags_of(reply):
        return

    # Only delimiters and the white space around them have no entry.
    listed, own = reply["choices"][0]["logprobs"]["content"], entries_in(response)
    chats, responses = ([e for e in entries if e["token"].strip() not in _UNSPOKEN] for entries in (listed, own))
    assert [entry["token"] for entry in responses] == [entry["token"] for entry in chats]
    assert [e["logprob"] for e in responses] == pytest.approx([e["logprob"] for e in chats], abs=bench.setup.tolerance)
    for part in (item["content"][0] for item in response["output"] if "content" in item):
        spelled = b"".join(bytes(entry["bytes"]) for entry in part["logprobs"]).decode(errors="replace")
        text, cut = part["text"].strip(), spelled.strip().removeprefix(part["text"].strip())
        stops = bench.setup.habits(bench.oracle).chat_stops  # one may cut the last token (C2)
        assert spelled.strip().startswith(text)
        assert not cut or any(stop.startswith(cut.strip()) for stop in stops)


def test_a_responses_output_can_be_sent_back(bench):
    if bench.setup.model != "thinker" or bench.setup.family == "ollama":
        pytest.skip("only where a call has logprobs")
    request = as_response_request(bench.request(chat(WEATHER, tools=TOOLS)))
    output = response_of(request, bench.proxy.post(RESPONSES, json=request))["output"]
    assert (output[0]["type"], output[-1]["type"]) == ("reasoning", "function_call")
    result = {"type": "function_call_output", "call_id": output[-1]["call_id"], "output": "sunny"}
    request["input"] = [*request["input"], *output, result]
    response = response_of(request, bench.proxy.post(RESPONSES, json=request | {"return_token_ids": True}))
    prompt = b"".join(bench.oracle.pieces[token] for token in response["prompt_token_ids"]).decode()
    assert re.search(r"<tool_call>.*get_weather.*Paris.*</tool_call>.*<tool_response>\s*sunny", prompt, re.DOTALL)


@pytest.mark.parametrize("tool_choice", ["auto", "none"])
def test_a_stop_that_never_comes_does_not_change_a_streamed_call(bench, tool_choice):
    if bench.setup.model != "thinker" or bench.setup.family == "ollama":
        pytest.skip("only where a call has logprobs")
    request = bench.request(chat(WEATHER, tools=TOOLS, tool_choice=tool_choice), stream=True)
    _, reply, wrong = bench.outcome(request | {"stop": ["zzzzzz"]})
    assert wrong == {}
    assert messages_of(reply) == messages_of(reply_of(request, bench.send(request).text))


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "stream"])
@pytest.mark.parametrize("name", ["greedy", "thinking off", "tool call", "tool call, cut in its arguments", "ban"])
def test_the_message_is_the_bare_servers(bench, name, stream):
    request = case_for(bench, name, stream) | {"top_logprobs": 0}
    if bench.upstream is None:
        pytest.skip("the engine has no server behind it")
    if bench.setup.server == "ollama-0.33":
        pytest.skip("the stand-in has no OpenAI routes")
    if bench.setup.server == "ollama" and name != "greedy":
        pytest.skip("refused, or a field that the bare server ignores")
    plain = without_logprobs(request)
    (asked,), (bare,) = (
        messages_of(reply_of(request, response.text))
        for response in (bench.send(request), bench.upstream.post(CHAT, json=plain))
    )
    assert is_same_message(asked, bare)


@pytest.mark.parametrize("name", NAMES)
def test_a_request_without_logprobs_is_served(bench, name):
    request = without_logprobs(case_for(bench, name, False))
    if bench.setup.server == "ollama-0.33" and name in ("tool call, stop", "tool call, cut in its arguments"):
        pytest.skip("the server itself fails on a call whose arguments are cut short")
    clause = refused_clause(request, bench.send(request))
    assert clause is None or may_be_refused(bench.setup, request, clause)


@pytest.mark.parametrize("tools", [{}, {"tools": TOOLS}], ids=["no tools", "free tools"])
@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.3, "top_p": 0.5}], ids=["greedy", "sampled"])
def test_a_thinking_stream_flows(bench, sampling, tools):
    if (
        bench.setup.model != "thinker"
        or bench.setup.server == "sglang-0.5.20"
        or (bench.setup.family == "ollama" and tools)
    ):
        pytest.skip("only where a thinking stream is promised to flow")
    request = bench.request(chat(WEATHER, top_logprobs=0, **sampling, **tools), stream=True)
    response = bench.send(request)
    assert "replay-stream" not in response.headers["x-logparity-repairs"]
    choices = [choice for event in events(response.text)[:-1] for choice in event["choices"]]
    thoughts = [
        at for at, c in enumerate(choices) if c["delta"].get("reasoning_content") or c["delta"].get("reasoning")
    ]
    listing = [at for at, choice in enumerate(choices) if choice["logprobs"]]
    assert len(thoughts) >= 3
    assert len([at for at in listing if at < thoughts[-1]]) >= 2  # entries come while the thought goes on


def test_a_reply_with_tools_has_vllm_read_a_long_prompt_only_once(bench):
    if (bench.setup.server, bench.setup.model) != ("vllm", "thinker"):
        pytest.skip("only for vLLM's scoring")

    def counted():
        """Calls, and prompt tokens that were not in the cache."""
        lines = bench.upstream.get("/metrics").text.splitlines()
        names = ("request_success", "prompt_tokens", "prompt_tokens_cached")
        calls, read, cached = (
            sum(float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{name}_total")) for name in names
        )
        return calls, read - cached

    long_talk = [assistant("Hi. " * 600), {"role": "user", "content": WEATHER}]
    unchecked = ["--canary-interval", 0, "--audit-rate", 0]  # the server would count those
    with (
        proxy_in_process("--upstream", bench.upstream.base_url, *unchecked, seconds=60) as url,
        client_for(url) as proxy,
    ):
        for choice, most_calls in (("auto", 1), ("required", 7)):
            before = counted()
            request = bench.request(chat(choice, *long_talk, tools=TOOLS, tool_choice=choice, max_tokens=6))
            prompt_tokens = proxy.post(CHAT, json=request).json()["usage"]["prompt_tokens"]
            calls, computed = (now - then for now, then in zip(counted(), before, strict=True))
            assert 1 <= calls <= most_calls
            assert 0 < computed <= 1.5 * prompt_tokens


@pytest.mark.parametrize("name", CHOICES)
def test_options_continue_the_message_as_the_template_does(bench, name):
    request, oracle = CHOICES[name], bench.oracle
    response = bench.proxy.post("/v1/choices", json=request)
    if (clause := refused_clause(request, response)) is not None:
        assert may_be_refused(bench.setup, request, clause)
        pytest.skip(f"refused, naming {clause}")
    *earlier, last = request["messages"]
    earlier, begun = (earlier, last["content"]) if last["role"] == "assistant" else (request["messages"], "")
    for option in response.json()["options"]:
        whole = oracle.encode_chat(
            {"messages": [*earlier, assistant(begun + option["text"])], "continue_final_message": True}
        )
        own = [token["id"] for token in option["tokens"]]
        assert whole[-len(own) :] == own
        truth = [float(row[token]) for row, token in zip(oracle.logprobs(whole)[-len(own) - 1 :], own, strict=False)]
        assert [token["logprob"] for token in option["tokens"]] == pytest.approx(truth, abs=bench.setup.tolerance)


def test_the_vocabulary(bench):
    listed = bench.proxy.get("/vocabulary").json()["tokens"]
    oracle = bench.oracle
    truth = [(oracle.spell(i), None if i in oracle.special else list(piece)) for i, piece in enumerate(oracle.pieces)]
    assert [(token["token"], token["bytes"]) for token in listed] == truth
