"""A failure never looks like a reply, and work ends when its client leaves."""

import socket

import httpx
import orjson
import pytest
from starlette.responses import JSONResponse, PlainTextResponse

from tests.support.serving import wait_until
from tests.support.simulated_sglang import stream_of
from tests.support.wire import LEGACY, events

RELAYED = {"prompt": "Hi", "temperature": 0}
REBUILT = RELAYED | {"logprobs": 0}
FIRST = {
    "choices": [{"index": 0, "text": "a"}],
    "meta_info": {"output_token_logprobs": [[-1.0, 70, None]], "finish_reason": None},
}
both_paths = pytest.mark.parametrize("request_body", [RELAYED, REBUILT], ids=["relayed", "rebuilt"])


@both_paths
@pytest.mark.parametrize("ending", [(), ({"error": {"message": "out of memory", "code": 500}}, "[DONE]")])
def test_a_stream_that_fails_late_ends_with_an_error_and_no_done(proxy, server, request_body, ending):
    server.override = lambda call: stream_of(FIRST, *ending)
    first, last = events(proxy.post(LEGACY, json=request_body | {"stream": True}).text)
    assert first["choices"][0]["text"]
    assert last["error"]["type"] == "server_error"


@both_paths
def test_an_error_in_the_first_event_gets_its_status(proxy, server, request_body):
    server.override = lambda call: stream_of({"error": {"message": "bad regex", "code": 400}}, "[DONE]")
    response = proxy.post(LEGACY, json=request_body | {"stream": True})
    assert (response.status_code, response.json()["error"]["message"]) == (400, "bad regex")


@both_paths
@pytest.mark.parametrize(
    ("answer", "status"),
    [
        (PlainTextResponse("Internal Server Error", 500), 502),
        (PlainTextResponse("<html>"), 502),
        (JSONResponse({"choices": [{"finish_reason": None}]}), 502),
        (JSONResponse({"error": "slow down"}, 429), 429),
        (JSONResponse({"object": "error", "message": 'bad\n  File "/srv/secret.py", line 1'}, 400), 400),
    ],
)
def test_every_error_shape_becomes_openais(proxy, server, request_body, answer, status):
    server.override = lambda call: answer
    response = proxy.post(LEGACY, json=request_body)
    assert response.status_code == status
    assert response.json()["error"].keys() - {"clause", "remedy"} == {"message", "type", "param", "code"}
    assert "secret" not in response.text


def test_a_positive_value_is_never_passed_on(proxy, server):
    meta = {"output_token_logprobs": [[31.3, 70, None]], "finish_reason": {"type": "length"}, "completion_tokens": 1}
    server.override = lambda call: {"meta_info": meta}
    assert proxy.post(LEGACY, json=REBUILT).status_code == 502


def test_one_failing_choice_ends_the_others(proxy, server):
    server.pause = 0.05
    server.override = lambda call: PlainTextResponse("no", 500) if len(server.received) == 3 else None
    assert proxy.post(LEGACY, json=REBUILT | {"n": 3, "max_tokens": 900, "ignore_eos": True}).status_code == 502
    wait_until(lambda: not server.running)
    assert server.generated < 900


@pytest.mark.parametrize("fields", [{}, {"logprobs": 0}, {"logprobs": 1, "temperature": 0.5, "n": 2, "stream": True}])
def test_a_client_that_leaves_cancels_the_upstream_work(proxy, server, fields):
    server.pause = 0.05
    body = orjson.dumps(RELAYED | {"max_tokens": 900, "ignore_eos": True} | fields)
    url = httpx.URL(proxy.base_url)
    with socket.create_connection((url.host, url.port)) as connection:
        connection.sendall(
            b"POST %s HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n%s" % (LEGACY.encode(), len(body), body)
        )
        wait_until(lambda: server.generated > 9)
    wait_until(lambda: not server.running)
    assert server.generated < 900
