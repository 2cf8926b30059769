"""Over real sockets: clients that leave, dawdle or crowd in hold nothing for long, and harm no other."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.sidecar.probing import (
    REBUILT,
    STREAM,
    assert_nothing_is_held,
    assert_right,
    both_paths,
    connect,
    failure_of,
    metric,
    silence,
    wire_form,
)
from tests.support.replaying import STREAM_HEAD, Replaying, framed
from tests.support.serving import in_thread, proxy_in_thread, wait_until
from tests.support.simulated_sglang import SimulatedSglang
from tests.support.streams import concurrent_streams
from tests.support.wire import CHAT


async def half_a_stream(connection, events):
    await connection.write(STREAM_HEAD + framed(events[0]))
    await silence()


def test_leaving_during_the_upload(start, server):
    proxy = start(max_in_flight=1, max_queued=0)
    with connect(proxy, wire_form(REBUILT)[:-5]):
        wait_until(lambda: metric(proxy, "requests_queued") == 1)
    assert_nothing_is_held(proxy, server)
    assert metric(proxy, "requests_total", status="499") == 1


def test_a_client_that_waits_for_leave_to_upload_gets_it(start, server):
    head, body = wire_form(REBUILT).split(b"\r\n\r\n")
    with connect(start(), head + b"\r\nexpect: 100-continue\r\nconnection: close\r\n\r\n") as client:
        assert client.recv(4096).startswith(b"HTTP/1.1 100 ")
        client.sendall(body)
        assert_right(REBUILT, client.makefile("rb").read().partition(b"\r\n\r\n")[2].decode())


def test_pipelined_requests_are_answered_in_order(start, server):
    last = b"GET /nowhere HTTP/1.1\r\nhost: x\r\nconnection: close\r\n\r\n"
    with connect(start(), wire_form(REBUILT) + b"HEAD /healthz HTTP/1.1\r\nhost: x\r\n\r\n" + last) as client:
        _, chat, health, unknown = client.makefile("rb").read().split(b"HTTP/1.1 ")
    assert [reply[:3] for reply in (chat, health, unknown)] == [b"200", b"200", b"404"]
    assert_right(REBUILT, chat.partition(b"\r\n\r\n")[2].decode())


def test_leaving_the_queue(start, server):
    proxy, server.script = start(max_in_flight=1), silence
    with connect(proxy, wire_form(REBUILT)):
        wait_until(lambda: server.running)
        with connect(proxy, wire_form(REBUILT)):
            wait_until(lambda: metric(proxy, "requests_queued") == 1)
        wait_until(lambda: metric(proxy, "requests_queued") == 0)
    assert len(server.chats()) == 1
    assert_nothing_is_held(proxy, server)


@both_paths
@pytest.mark.parametrize(("script", "form"), [(silence, {}), (silence, STREAM), (half_a_stream, STREAM)])
def test_leaving_while_the_upstream_works(start, server, asked, script, form):
    proxy, server.script = start(max_in_flight=1), script
    with connect(proxy, wire_form(asked | form)) as connection:
        wait_until(lambda: server.running)
        assert script is silence or connection.recv(12) == b"HTTP/1.1 200"
    assert_nothing_is_held(proxy, server)
    assert metric(proxy, "errors_total", code="client_left") == 1


@pytest.mark.parametrize("form", [{}, STREAM], ids=["whole", "stream"])
def test_leaving_during_a_rescore(tiny, form):
    server, scoring = SimulatedSglang(tiny), []

    def hold_scoring(call):
        if "logprob_start_len" in call.body:
            scoring.append(call)
            return lambda *asgi: silence()
        return None

    with in_thread(server) as url, proxy_in_thread(url) as proxy:
        server.override = hold_scoring
        with connect(proxy, wire_form(REBUILT | form | {"model": "tiny", "temperature": 0.5})):
            wait_until(lambda: scoring)
        wait_until(lambda: not server.running)
        wait_until(lambda: metric(proxy, "requests_in_flight") == 0)


@both_paths
def test_a_stalled_reader_slows_the_upstream_and_is_then_dropped(start, server, asked):
    sent = []

    async def flood(connection, events):
        await connection.write(STREAM_HEAD + framed(events[0]))
        block = framed(events[1] * 100)
        while True:
            await connection.write(block)
            sent.append(len(block))
            await asyncio.sleep(0)

    proxy, server.script = start(send_timeout=0.5), flood
    with connect(proxy, wire_form(asked | STREAM)):
        wait_until(lambda: sent)
        wait_until(lambda: not server.running, 60)
    assert sum(sent) < 40e6  # what the sockets' buffers can hold
    assert_nothing_is_held(proxy, server)


def test_a_slow_body_gets_408(start, server):
    proxy = start(upload_timeout=0.3)
    with connect(proxy, wire_form(REBUILT)[:-5]) as connection:
        assert connection.recv(12) == b"HTTP/1.1 408"
    assert_nothing_is_held(proxy, server)


@pytest.mark.parametrize("sent", [b"", b"POST / HTTP/1.1\r\nhost", b"GET /healthz HTTP/1.1\r\n\r\nGET /"])
def test_headers_that_never_end_lose_their_connection(start, sent):
    with connect(start(upload_timeout=0.3), sent) as connection, connection.makefile("rb") as received:
        try:
            assert received.read().count(b"HTTP/1.1") == sent.count(b"healthz")
        except ConnectionResetError:
            assert b"healthz" not in sent


def test_endless_headers_are_refused(start):
    with connect(start(), b"GET /healthz HTTP/1.1\r\nx: " + b"y" * 70_000) as connection:
        assert connection.recv(12) == b"HTTP/1.1 400"


def test_a_large_body_is_refused_whether_declared_or_not(start, server):
    proxy = start(max_body_bytes=1000)
    with connect(proxy, wire_form(REBUILT | {"user": "x" * 1000})[:100]) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"
    assert proxy.post(CHAT, content=iter([b" " * 600] * 2)).status_code == 413
    assert not server.chats()


def test_overload_is_refused_at_once_while_probes_answer(start, server):
    release = []

    async def held(connection, reply):
        while not release:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        await connection.answer(reply)

    proxy, server.script = start(max_in_flight=2, max_queued=1), held
    with ThreadPoolExecutor(3) as pool, ExitStack() as stack:
        stack.callback(release.append, True)
        admitted = [pool.submit(proxy.post, CHAT, json=REBUILT) for _ in range(3)]
        wait_until(lambda: len(server.running) == 2 and metric(proxy, "requests_queued") == 1)
        refused = proxy.post(CHAT, json=REBUILT)
        assert (refused.status_code, refused.headers["retry-after"], failure_of(refused)) == (503, "1", "overloaded")
        assert [proxy.get(path).status_code for path in ("/healthz", "/readyz")] == [200, 200]
        assert len(server.chats()) == 2
    for response in admitted:
        assert_right(REBUILT, response.result().text)
    assert_nothing_is_held(proxy, server)


def test_a_queued_request_does_not_wait_for_ever(start, server):
    proxy, server.script = start(max_in_flight=1, queue_timeout=0.2), silence
    with connect(proxy, wire_form(REBUILT)):
        wait_until(lambda: server.running)
        assert failure_of(proxy.post(CHAT, json=REBUILT)) == "overloaded"
    assert_nothing_is_held(proxy, server)


def test_concurrent_streams_each_get_their_own_entries():
    server = Replaying(pause=0.02)
    with server.in_thread() as url, proxy_in_thread(url) as proxy:
        for asked, text in concurrent_streams(str(proxy.base_url), 100, REBUILT):
            assert_right(asked, text)
        assert len([call for call in server.received if call.path == "/v1/models"]) < 5  # they share a key check
