"""Addresses, refusals, failures and replies that make no sense."""

import json

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from logparity_conformance.replies import read_reply
from logparity_conformance.reports.json_file import as_json
from logparity_conformance.results import Report
from logparity_conformance.verdicts import CannotRun, Refused, UsageError, Verdict
from logparity_conformance.wire import CHAT, Exchange, Target
from tests.conformance.faults import broken
from tests.conformance.harness import URL, alarms, check, result_of
from tests.conformance.server import Server


def reply_to(text, status=200, **body):
    return read_reply(Exchange(Target.at(URL), CHAT, body, status, text))


@pytest.mark.parametrize("suffix", ["", "/", "/v1", "/v1/", "/v1/chat/completions", "/v1/models"])
def test_a_url_may_end_in_a_route(suffix):
    assert Target.at(f" https://host.test/llm{suffix}").url == "https://host.test/llm"


@pytest.mark.parametrize(
    "url", ["localhost:8000", "ftp://a", "http://", "http://a:x", "http://a:99999", "http://a\x1b"]
)
def test_a_bad_url_is_a_usage_error(url):
    with pytest.raises(UsageError, match="not a URL"):
        Target.at(url)


@pytest.mark.parametrize(
    "given", [{"url": "http://me:secret@a"}, {"url": "http://a?key=secret"}, {"api_key": "a\nsecret"}]
)
def test_a_misplaced_secret_is_not_repeated(given):
    with pytest.raises(UsageError) as raised:
        Target.at(**{"url": URL} | given)
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_events_split_only_at_line_ends(newline):
    chunk = json.dumps({"choices": [{"delta": {"content": "a\u2028b\x85"}}]}, ensure_ascii=False)
    text = f": keep-alive\n\ndata:{chunk}\n\nevent: x\ndata: {chunk}\n\ndata: [DONE]\n\n".replace("\n", newline)
    assert reply_to(text, stream=True).choice.text == "a\u2028b\x85" * 2


@pytest.mark.parametrize(
    ("status", "text", "finding"),
    [
        (400, '{"error": {"message": "why"}}', Refused),
        (400, '{"object": "error", "message": "why"}', Refused),
        (422, "why", Refused),
        (200, 'data: {"error": {"message": "why", "code": 400}}\n\n', Refused),
        (200, 'data: {"error": {"message": "why", "type": "invalid_request_error"}}\n\n', Refused),
        (200, 'data: {"choices": [{}], "logparity": {"inexact": ["why"]}}\n\n', Refused),
        (200, 'data: {"error": {"message": "why", "type": "server_error"}}\n\n', CannotRun),
        (500, '{"error": "why"}', CannotRun),
        (302, "why", CannotRun),
        (200, "data: why\n\n", CannotRun),
    ],
)
def test_a_refusal_is_told_from_a_failure(status, text, finding):
    with pytest.raises(finding, match="why"):
        reply_to(text, status, stream=True)


def test_a_busy_server_is_asked_again(monkeypatch):
    monkeypatch.setattr("logparity_conformance.wire._PAUSES", (0, 0))
    busy = broken("respond", lambda s, honest, path, r: (429, {}) if len(s.requests) % 3 else honest(path, r))
    assert result_of(busy, "C1.zero").verdict is Verdict.PASS


def test_a_server_that_goes_away_is_left_alone():
    server, failures = httpx.ASGITransport(app := Server()), []

    async def dying(request):
        if len(app.requests) < 20:
            return await server.handle_async_request(request)
        failures.append(request)
        raise httpx.ConnectError("gone")

    run = check(httpx.MockTransport(dying))
    assert len(failures) == 3
    assert Verdict.WRONG not in {result.verdict for result in run.results}
    assert any("stopped answering" in reason for reason in alarms(run).values())


@pytest.mark.parametrize(
    ("server", "options", "problem"),
    [
        (Server(models=("a", "b")), {}, "lists 2 models"),
        (Server(), {"model": "other"}, "no such model"),
        (Server(api_key="right"), {}, "Check --api-key"),
        (httpx.MockTransport(lambda _: httpx.Response(200, text="<html>")), {}, "no list of models"),
        (httpx.MockTransport(lambda _: httpx.Response(200, text="<html>")), {"model": "m"}, "cannot be read"),
    ],
)
def test_a_server_that_cannot_be_checked_says_why_once(server, options, problem):
    run = check(server, **options)
    assert problem in run.problem
    assert run.load.requests <= 3


def test_a_server_that_drops_logprobs_is_wrong_not_unreachable():
    def deaf(server, honest, path, request):
        return honest(path, {name: value for name, value in request.items() if "logprobs" not in name})

    wrong = {result.case.id for result in check(broken("respond", deaf)).results if result.verdict is Verdict.WRONG}
    assert wrong >= {"C1.shape", "L1.shape"}


def test_a_chat_route_that_fails_does_not_stop_the_other():
    server = broken("respond", lambda s, honest, path, r: (500, {}) if path == CHAT else honest(path, r))
    verdicts = [result.verdict for result in check(server, "V1.temperature", "C1.shape").results]
    assert verdicts == [Verdict.PASS, Verdict.ERROR]


def places(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from places(node[key])


ODD = [None, [], {}, "", "\ud800", "x", -1, 0, 1e308, -1e308, 10**400, float("nan"), float("-inf"), True, [None], [[]]]


@settings(max_examples=50)
@given(st.randoms(use_true_random=True), st.sampled_from(ODD), st.integers(0, 4))
def test_no_reply_crashes_the_checker(random, odd, mode):
    def garbled(server, honest, path, request):
        try:
            status, answer = honest(path, request)
        except (IndexError, ValueError):  # a garbled id or text has come back as a request
            return 500, {}
        spots = list(places(answer))
        name = random.choice(sorted({key for _, key in spots if isinstance(key, str)}))
        if len(server.requests) > mode * 4:
            for node, key in [spot for spot in spots if spot[1] == name][: 10**mode]:
                node[key] = odd
        return status, answer

    run = check(broken("respond", garbled), model="toy")
    assert len(json.loads(as_json(Report([run])))["cases"]) == len(run.results)
