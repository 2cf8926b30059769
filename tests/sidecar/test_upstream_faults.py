"""Over real sockets: an upstream that dies, stalls or talks nonsense never yields a reply that looks complete."""

import asyncio

import orjson
import pytest

from tests.sidecar.probing import (
    REBUILT,
    STREAM,
    assert_nothing_is_held,
    assert_right,
    both_paths,
    failure_of,
    metric,
    silence,
)
from tests.support.judge import violations
from tests.support.replaying import END, LONG_REQUEST, STREAM_HEAD, framed, whole
from tests.support.serving import wait_until
from tests.support.wire import CHAT


def sending(make, then="die"):
    async def script(connection, reply):
        await connection.write(make(reply))
        await asyncio.sleep(0.02)
        if then == "stall":
            await silence()
        connection.transport.close()

    return script


def _streamed(events, end=b""):
    return STREAM_HEAD + b"".join(map(framed, events)) + end


STREAM_FAULTS = {
    "before headers": lambda events: b"",
    "inside headers": lambda events: STREAM_HEAD[:30],
    "after headers": lambda events: STREAM_HEAD,
    "mid-event": lambda events: _streamed([*events[:3], events[3][:40]]),
    "between events": lambda events: _streamed(events[:3]),
    "before [DONE]": lambda events: _streamed(events[:-1]),
    "ended properly without [DONE]": lambda events: _streamed(events[:-1], END),
    "[DONE] without a finish": lambda events: _streamed([*events[:3], events[-1]], END),
    "an event that is not JSON": lambda events: _streamed([events[0], events[1][:40] + b"\n\n", *events[2:]], END),
    "an event that is no object": lambda events: _streamed([events[0], b"data: [1]\n\n", *events[2:]], END),
    "a line that lost its start": lambda events: _streamed([events[0], events[1][9:], *events[2:]], END),
    "a broken frame": lambda events: _streamed(events[:3]) + b"zz\r\n" + _streamed(events[3:], END),
    "a page": lambda events: whole(b"<html>Sign in</html>\n"),
}
WHOLE_FAULTS = {
    "before headers": lambda body: b"",
    "mid-body": lambda body: whole(body)[:-9],
    "cut, with no length given": lambda body: b"HTTP/1.1 200 OK\r\n\r\n" + body[:-9],
    "empty": lambda body: whole(b""),
    "no choices": lambda body: whole(b"{}"),
    "no finish": lambda body: whole(body.replace(b'"length"', b"null")),
    "not HTTP": lambda body: body,
    "a redirect": lambda body: whole(b"", 307, b"location: /health\r\n"),
}


def test_the_long_capture_is_true(start, oracle):
    response = start().post(CHAT, json=LONG_REQUEST)
    assert violations(oracle, LONG_REQUEST | {"ignore_eos": True}, response.text) == {}
    assert_right(LONG_REQUEST, response.text)


@both_paths
@pytest.mark.parametrize(("faults", "form"), [(STREAM_FAULTS, STREAM), (WHOLE_FAULTS, {})], ids=["stream", "whole"])
def test_a_broken_reply_is_an_error_and_is_not_asked_for_again(start, server, asked, faults, form):
    proxy = start(max_in_flight=1)
    for name, make in faults.items():
        server.script, server.received = sending(make), []
        assert failure_of(proxy.post(CHAT, json=asked | form)) in ("upstream_error", "upstream_unreachable"), name
        assert len(server.chats()) == 1, name
        assert_nothing_is_held(proxy, server)


def test_a_lost_event_is_noticed(start, server):
    server.script = sending(lambda events: _streamed([*events[:2], *events[3:]], END))
    assert failure_of(start().post(CHAT, json=REBUILT | STREAM)) == "upstream_error"


@both_paths
@pytest.mark.parametrize(
    ("make", "form", "option"),
    [
        (lambda reply: b"", {}, "first_byte_timeout"),
        (lambda events: STREAM_HEAD, STREAM, "first_byte_timeout"),
        (lambda events: _streamed(events[:3]), STREAM, "idle_timeout"),
        (lambda body: whole(body)[:-9], {}, "idle_timeout"),
    ],
)
def test_each_silence_has_its_own_time_out(start, server, asked, make, form, option):
    proxy, server.script = start(**{option: 0.8}), sending(make, then="stall")
    response = proxy.post(CHAT, json=asked | form)
    assert failure_of(response) == "upstream_timeout"
    assert option.replace("_", "-") in response.text
    assert_nothing_is_held(proxy, server)


@both_paths
@pytest.mark.parametrize("form", [{}, STREAM], ids=["whole", "stream"])
def test_an_endless_reply_is_cut_off(start, server, asked, form):
    async def endless(connection, reply):
        await connection.write(STREAM_HEAD + framed(b"data: "))
        while True:
            await connection.write(framed(b"x" * 60_000))
            await asyncio.sleep(0)

    proxy, server.script = start(max_reply_bytes=10**6), endless
    assert failure_of(proxy.post(CHAT, json=asked | form)) == "reply_too_large"
    assert_nothing_is_held(proxy, server)


def _all_positive(entry):
    for listed in (entry, *entry["top_logprobs"]):
        listed["logprob"] += 20


def _too_much_mass(entry):
    for listed in (entry, *entry["top_logprobs"]):
        listed["logprob"] /= 100


def _two_values(entry):
    entry["logprob"] -= 3


@pytest.mark.parametrize(("distort", "clause"), [(_all_positive, "V4"), (_too_much_mass, "V2"), (_two_values, "V3")])
def test_values_that_no_distribution_has_fail_and_set_off_a_probe(start, server, distort, clause):
    def distorted(body):
        reply = orjson.loads(body)
        distort(reply["choices"][0]["logprobs"]["content"][2])
        return whole(orjson.dumps(reply))

    proxy, server.script = start(), sending(distorted)
    server.received.clear()
    response = proxy.post(CHAT, json=REBUILT)
    assert (failure_of(response), clause in response.text) == ("upstream_drift", True)
    assert_nothing_is_held(proxy, server)
    assert metric(proxy, "reprobes_total", cause="upstream_drift") == 1
    wait_until(lambda: "/version" in [call.path for call in server.received])  # the probe runs in the background
