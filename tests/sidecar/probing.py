"""What the sidecar's tests share: requests, a client that can misbehave, and a look at the metrics."""

import asyncio
import socket

import httpx
import orjson
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.replaying import LONG_REQUEST, long_reply, positions
from tests.support.serving import wait_until
from tests.support.wire import CHAT, events, reply_of

REBUILT = LONG_REQUEST | {"max_tokens": 8, "top_logprobs": 5}
RELAYED = {name: value for name, value in REBUILT.items() if "logprobs" not in name}
STREAM = {"stream": True}
both_paths = pytest.mark.parametrize("asked", [RELAYED, REBUILT], ids=["relayed", "rebuilt"])


def assert_right(asked, text):
    """Against the long capture, which `test_the_long_capture_is_true` holds against transformers."""
    recorded = long_reply(False)["choices"][0]["logprobs"]["content"]
    expected = [recorded[at] for at in positions(asked.get("seed", 0), asked["max_tokens"])]
    (choice,) = reply_of(asked, text)["choices"]
    assert choice["message"]["content"] == "".join(entry["token"] for entry in expected)
    if asked.get("logprobs"):
        for given, true in zip(choice["logprobs"]["content"], expected, strict=True):
            pairs = zip(
                [given, *given["top_logprobs"]], [true, *true["top_logprobs"][: asked["top_logprobs"]]], strict=True
            )
            for ours, theirs in pairs:
                assert abs(ours["logprob"] - theirs["logprob"]) < 1e-3
                assert ours["token"] == theirs["token"] or "\ufffd" in theirs["token"] or not theirs["token"]


def failure_of(response):
    """The code of the error, as a status or as a stream's last event."""
    if response.status_code != 200:
        return response.json()["error"]["code"]
    sent = events(response.text)
    assert "[DONE]" not in sent
    return sent[-1]["error"]["code"]


def metric(proxy, name, **labels):
    samples = (s for family in text_string_to_metric_families(proxy.get("/metrics").text) for s in family.samples)
    return sum(s.value for s in samples if s.name == f"logparity_{name}" and labels.items() <= s.labels.items())


def assert_nothing_is_held(proxy, server):
    wait_until(lambda: metric(proxy, "requests_in_flight") + metric(proxy, "requests_queued") == 0)
    wait_until(lambda: not server.running)
    server.script = None
    assert_right(REBUILT, proxy.post(CHAT, json=REBUILT).text)


def wire_form(asked):
    body = orjson.dumps(asked)
    return b"POST %s HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n%s" % (CHAT.encode(), len(body), body)


def connect(proxy, data):
    url, connection = httpx.URL(proxy.base_url), socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(20)
    connection.connect((url.host, url.port))
    connection.sendall(data)
    return connection


async def silence(connection=None, reply=None):
    await asyncio.Event().wait()
