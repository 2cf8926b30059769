"""Keys, traces and TLS."""

import ssl

import pytest
import trustme
from starlette.responses import JSONResponse

from logparity_contract.errors import SetupError
from tests.sidecar.probing import REBUILT, STREAM, assert_right
from tests.support.replaying import Replaying
from tests.support.serving import (
    answers,
    client_for,
    free_port,
    in_process,
    in_thread,
    proxy_in_thread,
    serve_command,
    wait_until,
)
from tests.support.simulated_sglang import SimulatedSglang
from tests.support.wire import CHAT, LEGACY

POSTS = [CHAT, LEGACY, "/v1/embeddings", "/v1/responses", "/v1/choices", "/generate", "/tokenize", "/detokenize"]
POSTS += ["/v1/score", "/inference/v1/generate", "/v1/messages", "/v1/rerank", "/v1/responses/resp_1/cancel"]
GETS = ["/v1/models", "/v1/models/tiny", "/get_model_info", "/tokenizer_info", "/vocabulary", "/capabilities"]
TRACE = {"traceparent": "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01", "tracestate": "a=b"}
RESCORED = {"prompt": "Hi", "logprobs": 1, "temperature": 0.5, "max_tokens": 2}


def bearer(key):
    return {"authorization": f"Bearer {key}"}


@pytest.mark.parametrize(("settings", "right"), [({}, "theirs"), ({"api_key": "ours"}, "ours")])
def test_every_route_but_the_probes_needs_the_key(tiny, settings, right):
    server = SimulatedSglang(tiny, key="theirs")
    with in_thread(server) as url, proxy_in_thread(url, upstream_api_key="theirs", **settings) as proxy:
        assert proxy.post(LEGACY, json=RESCORED, headers=bearer(right)).status_code == 200
        assert {call.headers["authorization"] for call in server.received} == {"Bearer theirs"}
        server.reset()
        wrong = [{}, bearer("x"), bearer(right + "x"), {"authorization": right}, {"authorization": b"Bearer \xe9"}]
        for headers in [*wrong, *([bearer("theirs")] if settings else [])]:
            assert {proxy.post(path, json={}, headers=headers).status_code for path in POSTS} == {401}
            assert {proxy.get(path, headers=headers).status_code for path in GETS} == {401}
        assert server.received == []
        assert {proxy.get(path, headers=bearer(right)).status_code for path in GETS} == {200}
        assert {proxy.get(path).status_code for path in ("/health", "/healthz", "/readyz", "/metrics")} == {200}


def test_the_upstreams_key_never_reaches_a_caller(tiny):
    server = SimulatedSglang(tiny)
    with in_thread(server) as url, proxy_in_thread(url, api_key="ours", upstream_api_key="secret") as proxy:
        for code in (None, "invalid_api_key"):
            refusal = JSONResponse({"error": {"message": "Bad key: secret", "code": code}}, 401)
            server.override = lambda call, refusal=refusal: refusal
            response = proxy.post(LEGACY, json=RESCORED, headers=bearer("ours"))
            assert (response.status_code, "secret" in response.text) == (502, False)


def test_every_call_carries_the_trace_and_an_id_of_its_own(tiny):
    server = SimulatedSglang(tiny)
    with in_thread(server) as url, proxy_in_thread(url) as proxy:
        server.reset()
        response = proxy.post(LEGACY, json=RESCORED, headers=TRACE | {"x-request-id": "abc"})
        assert response.headers["x-request-id"] == "abc"
        assert [call.headers["x-request-id"] for call in server.received] == ["abc", "abc.2"]
        assert all(TRACE.items() <= call.headers.items() for call in server.received)
        unfit = proxy.post(LEGACY, json=RESCORED, headers={"x-request-id": 'a" b', "baggage": b"\xff"})
        assert (unfit.status_code, unfit.headers["x-request-id"].isalnum()) == (200, True)


def test_only_listed_routes_are_served(start, server):
    proxy = start()
    server.received.clear()
    for path in ("/server_info", "/sleep", "/v1/load_lora_adapter", "/v1/chat/completions/"):
        assert {proxy.get(path).status_code, proxy.post(path, json={}).status_code} == {404}
    assert proxy.get(CHAT).status_code == 405
    assert server.received == []


def test_a_tls_upstream_needs_its_authority(tmp_path):
    authority, context, port = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), free_port()
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with Replaying().in_thread(tls=context) as url:
        with proxy_in_thread(url, upstream_ca=str(tmp_path / "ca.pem")) as proxy:
            assert_right(REBUILT | STREAM, proxy.post(CHAT, json=REBUILT | STREAM).text)
        own = f"http://127.0.0.1:{port}"
        with in_process(serve_command(port, "--upstream", url), f"{own}/healthz"), client_for(own) as untrusting:
            wait_until(lambda: "--upstream-ca" in untrusting.get("/readyz").text)
            assert not answers(f"{own}/readyz")
        with pytest.raises(SetupError, match="--upstream-ca"):
            proxy_in_thread(url, upstream_ca=str(tmp_path / "missing.pem")).__enter__()
