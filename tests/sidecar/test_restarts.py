"""A profile holds for one run of one server."""

import asyncio
import time

import httpx
import pytest

from logparity_adapters.client import restarts
from tests.faults.table import FAULTS
from tests.sidecar.probing import REBUILT, assert_right, failure_of, metric
from tests.support import captures
from tests.support.judge import violations
from tests.support.replaying import Connection, Replaying
from tests.support.serving import answers, proxy_in_thread, wait_until
from tests.support.wire import CHAT


def test_an_upstream_that_comes_back_with_other_semantics_is_probed_again(oracle):
    """No request fails in between, and the tempered values break no invariant."""
    (fault,) = (fault for fault in FAULTS if (fault.server, fault.name) == ("vllm-processed", "temperature"))
    first = Replaying().in_thread()
    port = int(first.__enter__().rpartition(":")[2])
    with proxy_in_thread(f"http://127.0.0.1:{port}") as proxy:
        assert "rescore" not in proxy.post(CHAT, json=REBUILT | {"temperature": 0.5}).headers["x-logparity-repairs"]
        first.__exit__(None, None, None)
        with Replaying("vllm-processed", "temperature").in_thread(port):
            wait_until(lambda: answers(f"{proxy.base_url}/readyz"))
            response = proxy.post(CHAT, json=fault.request(oracle))
            assert "rescore" in response.headers["x-logparity-repairs"]
            assert violations(oracle, fault.request(oracle), response.text) == {}
            assert metric(proxy, "reprobes_total", cause="restart") == 1


def test_while_the_upstream_is_away_the_proxy_is_alive_and_not_ready():
    first = Replaying().in_thread()
    with proxy_in_thread(first.__enter__()) as proxy:
        first.__exit__(None, None, None)
        wait_until(lambda: proxy.get("/readyz").status_code == 503)
        response = proxy.post(CHAT, json=REBUILT)
        assert (response.status_code, response.headers["retry-after"]) == (503, "1")
        assert proxy.get("/healthz").status_code == 200


def test_a_reply_is_never_rescored_by_a_later_run():
    """The old process finishes its last call, as it does when it drains."""

    async def drain(connection, reply):
        for other in server.connections - {connection}:
            other.transport.close()
        await asyncio.sleep(0.1)
        await connection.answer(reply)

    server = Replaying("vllm-processed")
    with server.in_thread() as url, proxy_in_thread(url) as proxy:
        server.script = drain
        assert failure_of(proxy.post(CHAT, json=REBUILT | {"temperature": 0.5})) == "upstream_restarted"


def test_a_running_upstream_is_never_taken_for_a_restarted_one(start, server, monkeypatch):
    monkeypatch.setattr(restarts, "_SHIFT_SECONDS", 0.02)
    proxy, seen = start(), set()
    wait_until(lambda: seen.update(server.connections.copy()) or len(seen) > 20)
    assert metric(proxy, "reprobes_total") == 0


def test_a_server_that_drops_silent_connections_is_still_served(start, monkeypatch):
    made = Connection.connection_made

    def impatient(self, transport):
        made(self, transport)
        asyncio.get_running_loop().call_later(0.05, lambda: hasattr(self, "_call") or transport.close())

    monkeypatch.setattr(Connection, "connection_made", impatient)
    proxy = start()
    for _ in range(8):
        proxy.post(CHAT, json=REBUILT)
        time.sleep(0.1)
    probes = metric(proxy, "reprobes_total")
    for _ in range(3):
        assert_right(REBUILT, proxy.post(CHAT, json=REBUILT).text)
        time.sleep(0.1)
    assert metric(proxy, "reprobes_total") == probes


def test_a_changed_model_list_drops_the_profile():
    replayer = captures.Replayer(captures.load("vllm", "probe")["exchanges"])
    with proxy_in_thread("http://upstream.invalid", transport=replayer) as proxy:
        assert proxy.get("/capabilities").json()["models"][0]["context_length"] == 2048
        listing = replayer.find("/v1/models", None)["response"]
        listing["text"] = listing["text"].replace('"max_model_len":2048', '"max_model_len":1024')
        assert proxy.get("/capabilities").json()["models"][0]["context_length"] == 1024
        assert metric(proxy, "reprobes_total", cause="model_changed") == 1


@pytest.mark.parametrize(("refusals", "status"), [(2, 200), (3, 502)])
def test_a_call_that_was_never_sent_is_tried_three_times(refusals, status):
    class Flaky(captures.Replayer):
        left = 0

        async def handle_async_request(self, request):
            if self.left:
                self.left -= 1
                raise httpx.ConnectError("refused")
            return await super().handle_async_request(request)

    flaky = Flaky(captures.load("vllm", "probe")["exchanges"])
    with proxy_in_thread("http://upstream.invalid", transport=flaky) as proxy:
        assert proxy.get("/v1/models").status_code == 200
        flaky.left = refusals
        assert proxy.get("/v1/models").status_code == status
