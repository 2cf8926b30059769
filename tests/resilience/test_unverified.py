"""Doubt about the upstream is no outage."""

import gc
import resource
import socket
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest

from logparity._server.proxy import Proxy
from logparity_adapters.client import restarts
from tests.resilience.asking import GREEDY, PLAIN_CHAT, TEMPERED, holding, is_ours, is_rescored, is_right
from tests.sidecar.probing import failure_of, metric
from tests.support.mock_vllm import MockVllm, answer, error
from tests.support.serving import answers, client_for, free_port, in_process, in_thread, serve_command, wait_until
from tests.support.wire import CHAT, LEGACY


def failing_once(server, response, condition=lambda call: call.body):
    left = [response]

    async def override(call):
        return left.pop() if left and condition(call) else None

    server.override = override


@pytest.fixture
def profiles(monkeypatch):
    """Those of every probe that ends."""
    found, probed = [], Proxy._probed
    monkeypatch.setattr(Proxy, "_probed", lambda self, n, m: (found.append(m.profile), probed(self, n, m)))
    return found


@pytest.fixture
def end_a_replica(monkeypatch):
    """Breaks the proxy's silent connection, and no other. Proxies that earlier tests share have theirs too."""
    watches, create = [], restarts.RestartWatch.__init__
    monkeypatch.setattr(restarts, "_SHIFT_SECONDS", 1000)
    monkeypatch.setattr(
        restarts.RestartWatch, "__init__", lambda self, *args: watches.append(self) or create(self, *args)
    )

    def end(proxy):
        before = metric(proxy, "reprobes_total", cause="restart")
        with watches[-1]._line.transport.get_extra_info("socket").dup() as line:
            line.shutdown(socket.SHUT_RDWR)
        wait_until(lambda: metric(proxy, "reprobes_total", cause="restart") > before)

    return end


@pytest.mark.parametrize("status", [502, 503])
def test_a_gateways_error_fails_one_request_and_the_probe_stops_no_other(start, server, status):
    proxy = start(server)
    failing_once(server, answer(b"no healthy upstream", status), lambda call: call.path == CHAT)
    failing = server.override
    with holding(server, lambda call: call.path == "/version") as probes:
        held = server.override

        async def both(call):
            return await failing(call) or await held(call)

        server.override = both
        assert proxy.post(CHAT, json=PLAIN_CHAT).status_code == status
        wait_until(lambda: probes)
        assert (proxy.get("/readyz").status_code, proxy.post(CHAT, json=PLAIN_CHAT).status_code) == (200, 200)
        assert not is_rescored(proxy)


def test_what_needs_no_repair_is_relayed_before_the_first_probe_has_finished(server, tokenizer):
    port = free_port()
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        command = serve_command(port, "--upstream", stack.enter_context(in_thread(server)), "--tokenizer", tokenizer)
        proxy = stack.enter_context(client_for(f"http://127.0.0.1:{port}"))
        with holding(server, lambda call: call.path == "/version") as probes:
            stack.enter_context(in_process(command, f"http://127.0.0.1:{port}/healthz"))
            wait_until(lambda: probes)
            waiting = [pool.submit(proxy.post, LEGACY, json=TEMPERED)]
            waiting.append(pool.submit(proxy.post, CHAT, json=PLAIN_CHAT | {"logit_bias": {"5": 1}}))
            for form in ({}, {"stream": True}, {"min_p": 0.1, "echo": True}):
                assert proxy.post(CHAT, json=PLAIN_CHAT | form).headers["x-logparity-repairs"] == "none"
            assert proxy.get("/readyz").status_code == 503
            assert not any(request.done() for request in waiting)
        assert is_right(waiting[0].result())
        assert waiting[1].result().status_code == 200


@pytest.mark.parametrize("status", [429, 502, 503, 504])
def test_a_probe_asks_again_and_keeps_its_progress(start, profiles, status):
    calm, busy = MockVllm(), MockVllm()

    async def every_other(call):
        return error(status, "later") if len(busy.received) % 2 else None

    busy.override = every_other
    start(calm, canary_interval=0), start(busy, canary_interval=0)
    assert profiles[0] == profiles[1]
    assert busy.received[1::2] == calm.received


def test_a_server_that_sheds_load_fails_only_first_calls(start):
    server, shed = MockVllm(processed=True), []
    server.sheds = {429: 0.2}
    proxy = start(server)
    statuses = [proxy.post(LEGACY, json=TEMPERED | {"user": f"{n}"}).status_code for n in range(60)]
    server.sheds = {}

    async def shed_rescoring(call):
        if is_ours(call) and "prompt_logprobs" in call.body and len(shed) < 3:
            shed.append(call)
            return error(429, "Slow down")
        return None

    server.override = shed_rescoring
    assert (set(statuses), is_rescored(proxy), len(shed)) == ({200, 429}, True, 3)
    assert sum("user" in (call.body or ()) for call in server.received) == len(statuses)


def test_a_good_key_outlasts_a_check_that_is_turned_away(start, server, end_a_replica):
    proxy = start(server)
    assert proxy.post(CHAT, json=PLAIN_CHAT).status_code == 200

    async def no_listing(call):
        return error(429, "Slow down") if call.path == "/v1/models" else None

    server.override = no_listing
    end_a_replica(proxy)  # after which every key is checked again
    assert proxy.post(CHAT, json=PLAIN_CHAT).status_code == 200


def test_a_reply_of_another_shape_starts_no_probe_if_the_canary_agrees(start, server):
    proxy = start(server)
    failing_once(server, answer({"choices": [{}]}), is_ours)
    assert failure_of(proxy.post(LEGACY, json=TEMPERED)) == "upstream_error"
    assert (proxy.get("/readyz").status_code, is_rescored(proxy), metric(proxy, "reprobes_total")) == (200, False, 0)


@pytest.mark.parametrize(("change", "status"), [({}, 200), ({"steepness": 1}, 503), ({"processed": False}, 503)])
def test_a_request_outlives_the_end_of_a_replica_unless_another_model_answers(start, end_a_replica, change, status):
    server = MockVllm(processed=True)
    proxy = start(server)
    with ThreadPoolExecutor() as pool:
        with holding(server, is_ours) as generating:
            reply = pool.submit(proxy.post, LEGACY, json=TEMPERED)
            wait_until(lambda: generating)
            end_a_replica(proxy)
            vars(server).update(change)
        assert (reply.result().status_code, proxy.get("/readyz").status_code) == (status, 200)
    assert is_right(reply.result()) if status == 200 else failure_of(reply.result()) == "upstream_restarted"


def test_only_a_request_that_rests_on_the_unverified_fact_waits(start, end_a_replica):
    server = MockVllm(processed=True)
    proxy = start(server)
    with ThreadPoolExecutor() as pool:
        with holding(server, lambda call: call.body and call.body.get("top_p") == 1e-5) as canaries:
            end_a_replica(proxy)
            wait_until(lambda: canaries)
            resting = pool.submit(proxy.post, LEGACY, json=TEMPERED | {"logprobs_mode": "sampling"})
            assert is_right(proxy.post(LEGACY, json=GREEDY))
            assert is_rescored(proxy)
            assert proxy.post(CHAT, json=PLAIN_CHAT).status_code == 200
            assert not resting.done()
        assert resting.result().status_code == 200


def test_an_old_profiles_tokenizer_is_freed_without_the_collector(start, server, monkeypatch):
    tokenizers, probed = [], Proxy._probed

    def note(self, name, model):
        tokenizers.append(weakref.ref(model.driver.tokenizer))
        probed(self, name, model)

    monkeypatch.setattr(Proxy, "_probed", note)
    gc.disable()  # as for what the real process has frozen
    try:
        proxy = start(server)
        assert proxy.post(LEGACY, json=TEMPERED | {"echo": True, "n": 2}).status_code == 200
        failing_once(server, answer(b"Bad Gateway", 502), is_ours)
        proxy.post(LEGACY, json=TEMPERED)
        wait_until(lambda: len(tokenizers) == 2 and tokenizers[0]() is None)
    finally:
        gc.enable()


def test_running_out_of_file_descriptors_leaves_it_ready(server, tokenizer):
    def few_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))

    port = free_port()
    url = f"http://127.0.0.1:{port}"
    with ExitStack() as stack:
        command = serve_command(port, "--upstream", stack.enter_context(in_thread(server)), "--tokenizer", tokenizer)
        stack.enter_context(in_process(command, f"{url}/readyz", preexec_fn=few_files))
        proxy = stack.enter_context(client_for(url, limits=httpx.Limits(max_keepalive_connections=0)))
        for _ in range(20):
            for _ in range(10):
                stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            assert answers(f"{url}/readyz")

        with ThreadPoolExecutor() as pool, holding(server, is_ours):  # 128 calls at once
            fanned = [pool.submit(proxy.post, LEGACY, json=TEMPERED | {"n": 32}) for _ in range(4)]
            wait_until(lambda: any(request.done() for request in fanned))
        assert "file descriptors" in " ".join(request.result().text for request in fanned)
        wait_until(lambda: answers(f"{url}/healthz"))
        assert (proxy.get("/readyz").status_code, metric(proxy, "reprobes_total")) == (200, 0)
        assert not is_rescored(proxy)
