"""The real command: its log, its metrics, its workers and how it stops."""

import json
import logging
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from logparity._server.logs import _Json, _Text
from tests.sidecar.probing import REBUILT, RELAYED, STREAM, assert_right, failure_of, metric, silence
from tests.support.replaying import Replaying
from tests.support.serving import answers, client_for, free_port, in_process, serve_command, wait_until
from tests.support.wire import CHAT

each_count = pytest.mark.parametrize("workers", [1, 2])


@contextmanager
def command(server, *arguments, **options):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    with (
        in_process(serve_command(port, "--upstream", server.url, *arguments), f"{url}/readyz", **options) as process,
        client_for(url, limits=httpx.Limits(max_keepalive_connections=0)) as proxy,
    ):
        yield process, proxy


def children(process):
    """The workers, apart from the helper that multiprocessing starts."""
    listed = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    return [int(pid) for pid in listed if b"spawn_main" in Path(f"/proc/{pid}/cmdline").read_bytes()]


@each_count
def test_sigterm_lets_a_stream_finish_and_takes_no_more(server, workers):
    server.pause = 0.2
    with command(server, "--workers", workers) as (process, proxy), ThreadPoolExecutor() as pool:
        streaming = pool.submit(proxy.post, CHAT, json=REBUILT | STREAM)
        wait_until(lambda: server.running)
        process.terminate()
        wait_until(lambda: not answers(f"{proxy.base_url}/healthz"))
        assert_right(REBUILT | STREAM, streaming.result().text)
        assert process.wait(20) == 0


def test_what_outlasts_the_deadline_ends_with_an_error(server):
    async def slowly(connection, reply):
        await (connection.answer(reply) if isinstance(reply, list) else silence())

    server.pause, server.script = 30, slowly
    with command(server, "--drain-timeout", 0.3) as (process, proxy), ThreadPoolExecutor() as pool:
        replies = [pool.submit(proxy.post, CHAT, json=asked) for asked in (REBUILT | STREAM, RELAYED | STREAM, REBUILT)]
        wait_until(lambda: len(server.running) == 3)
        process.terminate()
        assert [reply.result().status_code for reply in replies] == [200, 200, 503]
        assert {failure_of(reply.result()) for reply in replies} == {"shutting_down"}
        assert process.wait(20) == 0


@each_count
def test_metrics_count_every_request_and_the_log_holds_no_secret(server, tmp_path, workers):
    private = {"messages": [{"role": "user", "content": "PRIVATE"}]}
    sent = [REBUILT | {"n": 3}, RELAYED, REBUILT | {"echo": True}, REBUILT | {"model": "PRIVATE"}] * 10
    arguments = ("--workers", workers, "--api-key", "PRIVATE-1", "--upstream-api-key", "PRIVATE-2")
    with (tmp_path / "log").open("w") as log, command(server, *arguments, stderr=log) as (_, proxy):
        with ThreadPoolExecutor(8) as pool:
            headers = {"authorization": "Bearer PRIVATE-1"}
            replies = list(pool.map(lambda asked: proxy.post(CHAT, json=asked | private, headers=headers), sent))
        proxy.get("/PRIVATE?key=PRIVATE")
        wait_until(lambda: metric(proxy, "requests_total") == 41)
        for _ in range(4):
            assert metric(proxy, "requests_total", route=CHAT, status="200") == 20
            assert metric(proxy, "request_seconds_count", route=CHAT) == 40
            assert metric(proxy, "refusals_total", clause="F5") == 10
            assert metric(proxy, "repairs_total", repair="fan-out", clause="C4") == 10
            assert metric(proxy, "extra_upstream_calls_total") == 20
            assert metric(proxy, "requests_in_flight") == 0
        assert "PRIVATE" not in proxy.get("/metrics").text
    text = (tmp_path / "log").read_text()
    logged = {line.get("request_id"): line for line in map(json.loads, text.splitlines())}
    assert [logged[reply.headers["x-request-id"]]["status"] for reply in replies] == [200, 200, 400, 404] * 10
    assert "PRIVATE" not in text


@pytest.mark.parametrize("formatter", [_Json(), _Text()])
def test_a_traceback_leaves_out_the_exceptions_message(formatter):
    try:
        raise KeyError("private".upper())
    except KeyError:
        line = formatter.format(logging.LogRecord("x", logging.ERROR, "", 0, "failed", (), sys.exc_info()))
    assert ("KeyError" in line, "test_process.py" in line, "PRIVATE" in line) == (True, True, False)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("victim", ["worker", "parent"])
def test_no_process_outlives_another(server, victim):
    with command(server, "--workers", 2) as (process, proxy):
        os.kill(children(process)[0] if victim == "worker" else process.pid, signal.SIGKILL)
        assert process.wait(30) != 0
        wait_until(lambda: not answers(f"{proxy.base_url}/healthz"))


def test_workers_are_refused_where_scoring_needs_the_server_alone():
    server = Replaying("sglang-0.3.0")
    with server.in_thread() as server.url, pytest.raises(AssertionError, match="status 2"):
        command(server, "--workers", 2).__enter__()
