"""The checker on replies of OpenAI's own API, which other projects keep for their tests.

A recording answers one request, so only the cases that judge a reply by itself can run. Each gets that reply.
"""

import json

import httpx
import pytest
import yaml

from logparity_conformance.cases.case import Basis
from logparity_conformance.verdicts import Verdict
from logparity_conformance.wire import RESPONSES
from tests.conformance.harness import check
from tests.support.checkouts import checkout
from tests.support.wire import events

_TWINS = pytest.mark.parametrize("twin", ["", "Async"])
_WHOLE = ("C1.shape", "C2.join", "C2.end-token", "T1.bytes", "V1.mass")
_LISTS = ("V2.positions", "V2.count", "V2.order", "V3.same-float")


class Recorded(httpx.MockTransport):
    """Each reply is a document, or the text of a stream."""

    def __init__(self, chat, chat_stream=None, response=None, response_stream=None):
        def answer(request):
            whole, stream = (response, response_stream) if request.url.path == RESPONSES else (chat, chat_stream)
            if json.loads(request.content).get("stream"):
                return httpx.Response(200, text=stream)
            return httpx.Response(200, json=whole)

        super().__init__(answer)


def results(server, *names):
    return {result.case.id: result for result in check(server, *names, model="gpt").results}


def not_passed(server, *names):
    found = results(server, *names)
    assert found.keys() == set(names)
    return {name: each.detail or each.actual for name, each in found.items() if each.verdict is not Verdict.PASS}


@pytest.fixture
def dotnet(pytestconfig, monkeypatch):
    """Reads a reply with three alternatives, which the checker is then taken to have asked for."""
    repository = checkout(pytestconfig, "openai/openai-dotnet")
    monkeypatch.setattr("logparity_conformance.cases.alternatives.ALTERNATIVES", 3)

    def read(folder="ChatTests", kind="", twin=""):
        path = f"tests/SessionRecords/{folder}/TokenLogProbabilities{kind}(True){twin}.json"
        body = json.loads(repository.read(path))["Entries"][0]["ResponseBody"]
        return "".join(body) if isinstance(body, list) else body

    return read


@pytest.fixture
def in_json(pytestconfig):
    """It is all ASCII, as the first reply must be for the case on chunks."""
    repository = checkout(pytestconfig, "arena-ai/structured-logprobs")
    return json.loads(repository.read("tests/resources/simple_parsed_completion.json"))


@_TWINS
def test_a_chat_with_alternatives(dotnet, twin):
    assert not_passed(Recorded(dotnet(twin=twin)), *_WHOLE, *_LISTS) == {}


def test_openais_own_sentinel_fails_no_run(dotnet):
    result = results(Recorded(dotnet()), "V4.range")["V4.range"]
    assert (result.verdict, result.case.basis, "-9999" in result.actual) == (Verdict.WRONG, Basis.CHOICE, True)


@_TWINS
def test_a_chat_stream(dotnet, in_json, twin):
    server = Recorded(in_json, dotnet(kind="Streaming", twin=twin))
    assert not_passed(server, "V2.positions-stream", "V8.in-step") == {}


@_TWINS
def test_a_responses_stream_with_alternatives(dotnet, twin):
    stream = dotnet("ResponsesTests", "Streaming", twin)
    server = Recorded(dotnet(), response=events(stream)[-1]["response"], response_stream=stream)
    assert not_passed(server, "R2.bytes", "R3.order", "R3.deltas") == {}


def test_responses_without_alternatives(dotnet, pytestconfig):
    repository = checkout(pytestconfig, "pydantic/pydantic-ai")
    stem = "tests/models/cassettes/test_openai/test_openai_instructions_with_responses_logprobs"
    whole, streamed = (
        yaml.safe_load(repository.read(f"{stem}{ending}.yaml"))["interactions"][0]["response"]
        for ending in ("", "_streaming")
    )
    server = Recorded(dotnet(), response=whole["parsed_body"], response_stream=streamed["body"]["string"])
    assert not_passed(server, "R2.bytes", "R3.order") == {}
    # Every value is about 0, so entries in the wrong place would not show.
    assert results(server, "R3.deltas")["R3.deltas"].verdict is Verdict.INCONCLUSIVE


def test_a_chat_in_json(in_json):
    assert not_passed(Recorded(in_json), *_WHOLE, "C1.zero", "V4.range") == {}


@pytest.mark.parametrize("start", ["83b060bae42e", "569c877e6942"], ids=["text", "refusal"])
def test_streams_without_alternatives(in_json, pytestconfig, start):
    repository = checkout(pytestconfig, "openai/openai-python")
    (path,) = (path for path in repository.files_under(".inline-snapshot/external/") if start in path)
    assert not_passed(Recorded(in_json, repository.read(path)), "V8.in-step") == {}


def test_a_stream_may_leave_ascii_where_the_whole_reply_did_not():
    """As OpenAI's does, whose greedy replies differ from each other. This needs no recording."""

    def choice(key, *tokens):
        entries = [{"token": token, "logprob": -1.0, "bytes": list(token.encode())} for token in tokens]
        return {"choices": [{key: {"content": "".join(tokens)}, "logprobs": {"content": entries}}]}

    whole = choice("message", "Here", " is", " a", " list", " of", " good", " things", " to", " eat")
    stream = "".join(f"data: {json.dumps(choice('delta', token))}\n\n" for token in ("Here", "’s", " one"))
    assert not_passed(Recorded(whole, stream), "V8.in-step") == {}
