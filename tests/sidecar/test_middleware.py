"""`logparity.Middleware` around a simulated server. `scripts/test-live vllm-middleware` has the real vLLM."""

from contextlib import asynccontextmanager, contextmanager

import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Mount, Route

import logparity
from logparity_adapters.client import in_process
from tests.sidecar.probing import STREAM, connect, failure_of, wire_form
from tests.support.judge import violations
from tests.support.serving import client_for, in_thread, wait_until
from tests.support.simulated_sglang import SimulatedSglang, event
from tests.support.wire import CHAT, LEGACY

ASKED = {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True, "top_logprobs": 2, "temperature": 0.5}


@contextmanager
def wrapped(server, lifespan="on", **settings):
    @asynccontextmanager
    async def running(app):
        yield {"loaded": True}

    async def inner(scope, receive, send):
        assert scope["app"] is app
        assert lifespan == "off" or scope["state"]["loaded"]
        await server(scope, receive, send)

    app = Starlette(routes=[Route("/metrics", JSONResponse("the app's")), Mount("", inner)], lifespan=running)
    app.add_middleware(logparity.Middleware, **settings)
    with in_thread(app, lifespan=lifespan) as url, client_for(url) as client:
        yield client


@pytest.mark.parametrize("lifespan", ["on", "off"])
def test_it_repairs_its_routes_and_leaves_the_others(tiny, lifespan):
    with wrapped(SimulatedSglang(tiny), lifespan) as client:
        for asked in (ASKED | {"max_tokens": 9}, ASKED | {"max_tokens": 9} | STREAM):
            response = client.post(CHAT, json=asked)
            assert "rescore" in response.headers["x-logparity-repairs"]
            assert violations(tiny, asked, response.text) == {}
        assert client.get("/metrics").json() == "the app's"
        assert (
            'logparity_requests_total{route="/v1/chat/completions",status="200"} 2'
            in client.get("/logparity/metrics").text
        )


def test_the_apps_key_guards_its_routes(tiny):
    with wrapped(SimulatedSglang(tiny, key="k")) as client:
        for headers, status in (({}, 401), ({"authorization": "Bearer k"}, 200), ({}, 401)):
            assert client.post("/tokenize", json={"prompt": "Hi"}, headers=headers).status_code == status


@pytest.mark.parametrize("form", [{}, STREAM])
def test_the_app_learns_that_the_client_left(tiny, form, monkeypatch):
    monkeypatch.setattr(in_process, "_GRACE_SECONDS", 1000)  # or it would be cancelled instead
    server = SimulatedSglang(tiny)
    with wrapped(server) as client:
        client.get("/capabilities")
        server.reset()
        server.pause = 0.05
        with connect(client, wire_form(ASKED | form | {"max_tokens": 900, "ignore_eos": True})):
            wait_until(lambda: server.generated > 3)
        wait_until(lambda: not server.running)
        assert server.generated < 900


def test_an_app_that_raises_mid_stream_is_an_error(tiny):
    async def crash(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": event({"choices": []}).encode(), "more_body": True})
        raise RuntimeError

    server = SimulatedSglang(tiny)
    with wrapped(server) as client:
        client.get("/capabilities")
        server.override = lambda call: crash
        assert failure_of(client.post(LEGACY, json={"prompt": "Hi"} | STREAM)) == "upstream_unreachable"


def test_settings_come_from_arguments_and_then_variables(tiny, monkeypatch):
    monkeypatch.setenv("LOGPARITY_API_KEY", "ours")
    monkeypatch.setenv("LOGPARITY_MAX_BODY_BYTES", "nonsense")
    with pytest.raises(ValueError, match="LOGPARITY_MAX_BODY_BYTES"):
        logparity.Middleware(None)
    with pytest.raises(ValueError, match="--port"):
        logparity.Middleware(None, max_body_bytes=5, port=1)
    with wrapped(SimulatedSglang(tiny), max_body_bytes=5) as client:
        assert client.post(CHAT, json=ASKED).status_code == 401
        assert client.post(CHAT, json=ASKED, headers={"authorization": "Bearer ours"}).status_code == 413
