"""Sends a case of the live suite. It must be right, or be refused exactly if its target lists it."""

import json
import re

import pytest

from tests.live.cases import CASES, CHOICES, FORCED_CALL
from tests.support.choices import assert_right
from tests.support.judge import violations
from tests.support.wire import events, out_of_step, reply_of


def send(proxy, oracle, name, stream):
    request = CASES[name].request(oracle, stream=stream)
    return request, proxy.post(CASES[name].path, json=request)


def refused_clause(request, response):
    """None for a reply. Any other error fails."""
    if response.status_code != 200:
        error = response.json()["error"]
    elif request.get("stream") and (last := events(response.text)[-1]) != "[DONE]" and "response" not in last:
        error = last["error"]
    else:
        return None
    assert error["code"] == "unsupported_by_backend", error
    return re.search(r"\(clause (\w+)\)", error["message"])[1]


def assert_announced(proxy, clause, model=None):
    """`/capabilities` must say of a clause that is refused that it is so, always or in some cases."""
    found = proxy.get("/capabilities", params={"model": model} if model else {}).json()["models"][0]["clauses"][clause]
    assert found["status"] == "refused" or found["limit"], f"{clause} is refused, and is called {found['status']}"


def verify(target, oracle, name, request, response):
    """The reply, or None for a refusal."""
    assert refused_clause(request, response) == target.refusals.get(name), response.text[-500:]
    if name in target.refusals:
        return None
    cuts_first = target.name.startswith("ollama-0.33")  # the order of llama-server's samplers, which Ollama keeps
    assert violations(oracle, request, response.text, target.tolerance, cuts_before_tempering=cuts_first) == {}
    if request.get("stream") and "messages" in request:
        assert out_of_step(response.text) == []
    assert response.headers["x-logparity-mode"] == request.get("logprobs_mode", "raw")
    return reply_of(request, response.text)


def verify_case(target, proxy, oracle, name):
    case = CASES[name]
    if not target.runs(case):
        pytest.skip("the model has no chat template, or the simulator no grammar")
    replies = [verify(target, oracle, name, *send(proxy, oracle, name, stream)) for stream in case.streams]
    if name in target.refusals:
        assert_announced(proxy, target.refusals[name])
        return
    if case.body["temperature"] == 0:
        assert _endings(replies[-1]) == _endings(replies[0])
    for reply in replies:
        if "tools" in case.body:
            (call,) = reply["choices"][0]["message"]["tool_calls"]
            assert call["function"]["name"] == FORCED_CALL["tool_choice"]["function"]["name"]
            assert json.loads(call["function"]["arguments"])["city"] in ("Paris", "Rome")
        if "response_format" in case.body:
            assert reply["choices"][0]["message"]["content"].lstrip().startswith("{")


def verify_choices(target, proxy, oracle, name):
    request = CHOICES[name]
    if "messages" in request and not target.has_template:
        pytest.skip("the model has no chat template")
    response, expected = proxy.post("/v1/choices", json=request), target.refusals.get(f"choices: {name}")
    assert refused_clause(request, response) == expected, response.text
    if expected is None:
        assert_right(oracle, request, response.json(), target.tolerance)
    else:
        assert_announced(proxy, expected)


def _endings(reply):
    return [(_tokens_of(choice), choice["finish_reason"]) for choice in reply["choices"]]


def _tokens_of(choice):
    logprobs = choice["logprobs"] or {}
    return logprobs.get("tokens") or [entry["token"] for entry in logprobs.get("content", ())]
