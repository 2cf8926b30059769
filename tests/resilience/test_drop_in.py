"""What the bare server offers still works: its headers, its other routes, and other names for its model."""

import asyncio
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

import logparity
from logparity._server.settings import ServeSettings
from logparity_contract.errors import SetupError
from tests.resilience.asking import PLAIN_CHAT, TEMPERED, bearer, holding, is_ours, is_right
from tests.sidecar.probing import failure_of, metric
from tests.support.mock_vllm import NAME, MockVllm, answer
from tests.support.responses import LOGPROBS, RESPONSES, response_of
from tests.support.serving import client_for, in_thread, wait_until
from tests.support.wire import CHAT, LEGACY

OWN_ROUTES = ("/v1/models", "/tokenize", CHAT, LEGACY, "/metrics", "/weight_info", RESPONSES)
SENT = dict.fromkeys(("openai-project", "x-smg-routing-key", "cookie", "x-forwarded-for", "user-agent"), "v")
BACK = [("x-ratelimit-remaining-requests", "7"), ("set-cookie", "a=1"), ("set-cookie", "b=2")]
BROWSER = {"origin": "http://page.test"}


class Server:
    """The mock, with headers on every reply, and an echo on each route that it lacks."""

    def __init__(self, **settings):
        self.mock, self.seen, self.reply = MockVllm(**settings), [], None

    async def __call__(self, scope, receive, send):
        request = Request(scope, receive)
        self.seen.append(request)

        async def with_headers(message):
            added = [*BACK, ("keep-alive", "x"), ("x-logparity-repairs", "theirs")]
            await send(
                message | {"headers": [*message.get("headers", ()), *((n.encode(), v.encode()) for n, v in added)]}
            )

        if scope["path"] in OWN_ROUTES:
            await self.mock(scope, receive, with_headers)
        else:
            echo = Response(await request.body(), 201, media_type=request.headers.get("content-type"))
            await (await self.reply(request) if self.reply else echo)(scope, receive, with_headers)


@pytest.fixture
def server():
    return Server(processed=True)


@pytest.mark.parametrize(
    ("path", "asked", "calls"),
    [(CHAT, PLAIN_CHAT, 1), (LEGACY, TEMPERED, 2), (LEGACY, TEMPERED | {"stream": True}, 2), ("/v1/messages", {}, 1)],
)
def test_headers_pass_both_ways(start, server, path, asked, calls):
    proxy = start(server, canary_interval=0)
    assert proxy.post(CHAT, json=PLAIN_CHAT).is_success
    server.seen.clear()
    hops = {"proxy-authorization": "p", "te": "trailers", "connection": "x-hop", "x-hop": "1"}
    response = proxy.post(path, json=asked, headers=SENT | hops | {"idempotency-key": "k"})
    assert response.is_success
    assert [pair for pair in response.headers.multi_items() if pair in BACK] == BACK
    assert ("keep-alive" in response.headers, "theirs" in response.headers["x-logparity-repairs"]) == (False, False)
    assert [call.headers["idempotency-key"] for call in server.seen] == ["k", "k.2"][:calls]
    for call in server.seen:
        assert SENT.items() <= dict(call.headers).items()
        assert not hops.keys() & call.headers.keys()


@pytest.mark.parametrize(("status", "given"), [(402, 402), (409, 409), (429, 429), (451, 451), (503, 503), (500, 502)])
def test_an_error_keeps_its_advice(start, server, status, given):
    async def refuse(call):
        response = answer(
            {"error": {"message": "No", "type": "insufficient_quota", "code": "insufficient_quota"}}, status
        )
        response.headers.update({"retry-after": "30", "x-should-retry": "false"})
        return response if call.path == CHAT else None

    proxy, server.mock.override = start(server, canary_interval=0), refuse
    response = proxy.post(CHAT, json=PLAIN_CHAT)
    assert (response.status_code, response.headers["retry-after"], response.headers["x-should-retry"]) == (
        given,
        "30",
        "false",
    )
    assert response.json()["error"]["code"] == ("insufficient_quota" if status < 500 else "upstream_error")
    assert metric(proxy, "errors_total", code="insufficient_quota") == 0


@pytest.mark.parametrize("name", ["authorization", "x-api-key", "api-key"])
def test_our_key_is_taken_where_clients_put_it_and_goes_no_further(start, server, name):
    async def quoting(request):
        return Response("Bad: their-secret", 400, {"x-seen": "their-secret"})

    proxy, server.reply = start(server, api_key="ours", upstream_api_key="their-secret"), quoting
    assert proxy.post("/v1/messages", json={}, headers={name: "wrong"}).status_code == 401
    server.seen.clear()
    key = {name: "Bearer ours" if name == "authorization" else "ours"}
    replies = [proxy.post(path, json=PLAIN_CHAT, headers=key) for path in (CHAT, "/v1/messages")]
    assert [reply.status_code for reply in replies] == [200, 400]
    assert (replies[1].text, replies[1].headers["x-seen"]) == ("Bad: [key]", "[key]")
    assert not any("ours" in value for call in server.seen for value in call.headers.values())


@pytest.mark.parametrize("allowed", [True, False])
def test_cors_is_the_servers(start, server, allowed):
    origins = [BROWSER["origin"] if allowed else "http://other.test"]
    proxy = start(CORSMiddleware(server, origins, allow_methods=["*"], allow_headers=["*"]), api_key="k")
    asking = BROWSER | {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    replies = [
        proxy.options("/v1/choices", headers=asking),
        proxy.post(CHAT, json=PLAIN_CHAT, headers=BROWSER | bearer("k")),
        proxy.get("/tokenizer_info", headers=BROWSER | bearer("k")),
        proxy.post(CHAT, json={}, headers=BROWSER),
    ]
    assert [reply.status_code for reply in replies] == [200 if allowed else 400, 200, 200, 401]
    assert {reply.headers.get("access-control-allow-origin") for reply in replies} == {
        BROWSER["origin"] if allowed else None
    }


def test_a_passed_route_is_untouched_and_needs_the_key(start, server):
    assert start(server).post("/pause").status_code == 404
    proxy = start(server, pass_through=["/pause", "/admin/*"], api_key="k")
    server.seen.clear()
    assert (proxy.post("/pause").status_code, server.seen) == (401, [])
    headers = bearer("k") | {"content-type": "application/x-tensor"}
    for method, target, body in [("POST", "/pause?mode=keep&a=%2F", b""), ("PUT", "/admin/a/b", b"\xff" * 10**5)]:
        response = proxy.request(method, target, content=body, headers=headers)
        assert (response.status_code, response.content, response.headers["content-type"]) == (
            201,
            body,
            "application/x-tensor",
        )
        assert (server.seen[-1].method, str(server.seen[-1].url).endswith(target)) == (method, True)
    assert proxy.post("/resume", headers=headers).status_code == 404
    wait_until(lambda: metric(proxy, "requests_total", route="pass-through", status="201") == 2)


def test_a_passed_reply_flows_and_shows_a_cut(start, server):
    async def breaking(request):
        async def parts():
            yield b"first"
            await asyncio.sleep(1000)

        return StreamingResponse(parts())

    proxy, server.reply = start(server, idle_timeout=0.5), breaking
    with proxy.stream("POST", "/v1/messages", json={"stream": True}) as response:
        parts = response.iter_bytes()
        assert next(parts) == b"first"
        with pytest.raises(httpx.RemoteProtocolError):
            next(parts)


def raw_status(proxy, method, target):
    """httpx would tidy the path."""
    with socket.create_connection((proxy.base_url.host, proxy.base_url.port)) as connection:
        connection.sendall(f"{method} {target} HTTP/1.1\r\nhost: x\r\n\r\n".encode())
        return int(connection.recv(4096).split()[1])


def test_a_wildcard_reaches_neither_keys_nor_logprobs(start, server):
    proxy = start(server, pass_through=["*"], canary_interval=0)
    assert raw_status(proxy, "GET", "/is_paused") == 201
    server.seen.clear()
    hidden = [
        "/server_info",
        "/get_server_info",
        "/Server_Info/",
        "//server_info",
        "/a/../server_info",
        "/server%5Finfo",
    ]
    hidden += ["/server%255Finfo", "/server_info;a", "/prefix/server_info", "/collective_rpc", "/v1/completions/"]
    assert {raw_status(proxy, method, path) for path in hidden for method in ("GET", "POST")} == {404}
    assert (raw_status(proxy, "PUT", "/generate"), raw_status(proxy, "GET", "/v1/responses/..")) == (405, 400)
    assert server.seen == []
    assert start(server, pass_through=["/server_info"]).get("/server_info").status_code == 201


def test_naming_metrics_hands_them_to_the_server(start, server):
    proxy = start(server, pass_through=["/metrics"])
    assert (proxy.get("/metrics").status_code, server.seen[-1].url.path) == (404, "/metrics")
    assert "logparity_requests_total" in proxy.get("/logparity/metrics").text


def test_a_paused_server_is_resumed_though_every_slot_is_taken(start, server):
    proxy = start(server, pass_through=["/resume"], max_in_flight=1, max_queued=0)
    with ThreadPoolExecutor() as pool, holding(server.mock, is_ours) as held:
        waiting = pool.submit(proxy.post, LEGACY, json=TEMPERED)
        wait_until(lambda: held)
        assert (proxy.post(CHAT, json=PLAIN_CHAT).status_code, proxy.post("/resume").status_code) == (503, 201)
    assert is_right(waiting.result())


SCORING = [
    (LEGACY, TEMPERED),
    ("/v1/score", {"items": [TEMPERED["prompt"]], "label_token_ids": [7]}),
    ("/v1/choices", {"prompt": "\x05\x06", "options": ["a", "b"]}),
]


def during(proxy, server, path, asked, route):
    with ThreadPoolExecutor() as pool, holding(server.mock, is_ours) as held:
        reply = pool.submit(proxy.post, path, json=asked)
        wait_until(lambda: held)
        assert proxy.post(route, json={}).status_code == 201
    return reply.result()


@pytest.mark.parametrize(("path", "asked"), SCORING)
def test_a_weight_update_that_passes_fails_the_replies_under_way(start, server, path, asked):
    proxy = start(server, pass_through=["*"])
    assert during(proxy, server, path, asked, "/reset_prefix_cache").status_code == 200
    assert failure_of(during(proxy, server, path, asked, "/update_weights_from_disk")) == "weights_changed"
    assert proxy.post(path, json=asked).status_code == 200
    marking = start(server, pass_through=["*"], on_inexact="mark")
    assert during(marking, server, path, asked, "/update_weights").json()["logparity"] == {"inexact": ["F6"]}


def test_the_middleware_sees_a_weight_update_too(server, tokenizer):
    app = logparity.Middleware(server, tokenizer=tokenizer)
    with in_thread(app) as url, client_for(url) as proxy:
        assert failure_of(during(proxy, server, LEGACY, TEMPERED, "/update_weights")) == "weights_changed"
        assert proxy.get("/health").status_code == 201  # the app's own


def test_a_request_waits_for_an_update_that_is_under_way(start, server):
    begun, ended = [], []

    async def slowly(request):
        begun.append(True)
        await asyncio.sleep(0.5)
        ended.append(not any(map(is_ours, server.mock.received)))
        return Response()

    proxy, server.reply = start(server, pass_through=["/update_weights"]), slowly
    with ThreadPoolExecutor() as pool:
        pool.submit(proxy.post, "/update_weights")
        wait_until(lambda: begun)
        assert (is_right(proxy.post(LEGACY, json=TEMPERED)), ended) == (True, [True])


def test_an_alias_names_the_model_on_every_route(start, server):
    proxy = start(server, alias=[f"gpt-4o={NAME}", "gone=other"])
    named = {"model": "gpt-4o"}
    assert [model["id"] for model in proxy.get("/v1/models").json()["data"]] == [NAME, "gpt-4o"]
    assert proxy.get("/v1/models/gpt-4o").json()["id"] == proxy.post(LEGACY, json=TEMPERED | named).json()["model"]
    assert proxy.post(CHAT, json=PLAIN_CHAT | named).status_code == 200
    assert proxy.post("/v1/messages", json=named).json() == {"model": NAME}
    assert proxy.post(RESPONSES, json=named | {"input": "Hi", "max_output_tokens": 1}).status_code == 200
    assert "'other'" in proxy.post(CHAT, json=PLAIN_CHAT | {"model": "gone"}).json()["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_is_written_where_the_server_has_no_such_route(start, server, stream):
    proxy, asked = start(server), {"model": NAME, "input": "Hi", "max_output_tokens": 2, "stream": stream}
    assert response_of(asked, proxy.post(RESPONSES, json=asked))["output"][0]["content"][0]["text"] == " w300 w300"
    assert proxy.post(RESPONSES, json=asked | {"previous_response_id": "resp_1"}).status_code == 404
    assert proxy.post(RESPONSES, json=asked | {"store": True}).json()["error"]["param"] == "store"
    error = proxy.post(RESPONSES, json=asked | LOGPROBS | {"max_output_tokens": 0}).json()["error"]
    assert (error["param"], error["message"].startswith("max_output_tokens:")) == ("max_output_tokens", True)


def test_a_long_response_is_sent_in_pieces_under_the_right_names(start):
    asked = {"input": "Hi", "max_output_tokens": 1100, "stream": True} | LOGPROBS
    response = response_of(asked, start(MockVllm()).post(RESPONSES, json=asked))
    assert len(response["output"][0]["content"][0]["logprobs"]) == 1100


def test_the_rl_preset(start):
    server = MockVllm(processed=True, weight_version="7")
    proxy = start(server, preset="rl")
    response = proxy.post(LEGACY, json=TEMPERED)
    reply, (sent,) = response.json(), [call.body for call in server.received if is_ours(call)]
    assert (response.headers["x-logparity-mode"], sent["top_k"], sent["top_p"]) == ("temperature", -1, 1)
    assert (reply["choices"][0]["token_ids"], reply["weight_version"]) == ([300, 300], "7")
    assert proxy.post(LEGACY, json=TEMPERED | {"return_token_ids": False}).json()["choices"][0]["token_ids"] is None
    native = proxy.post("/inference/v1/generate", json={"token_ids": [5], "sampling_params": {"max_tokens": 2}}).json()
    assert native["choices"][0]["weight_versions"] == [{"version": "7", "start": 0, "end": 2}]
    assert ServeSettings.load(preset="rl", logprobs_mode="sampling").policy.mode == "sampling"


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"alias": ["gpt-4o"]}, "NAME=MODEL"),
        ({"alias": ["a=b", "a=c"]}, "two models"),
        ({"alias": ["a=b", "b=c"]}, "both as a name"),
        ({"pass_through": ["pause"]}, "such as /pause"),
        ({"pass_through": ["/v1/completions"]}, "must answer itself"),
        ({"pass_through": ["/pause"], "upstream": None}, "needs --upstream"),
        ({"pass_through": ["/update*"], "workers": 2}, "--workers"),
        ({"pass_through": ["*"], "scorer": "local"}, "--scorer"),
    ],
)
def test_a_bad_setting_is_named(settings, cause):
    with pytest.raises(SetupError, match=cause):
        ServeSettings.load(**{"upstream": "http://127.0.0.1:1"} | settings)


def test_a_variable_holds_several(monkeypatch):
    monkeypatch.setenv("LOGPARITY_ALIAS", "a=m, b = org/m:tag,")
    assert ServeSettings.load().aliases == {"a": "m", "b": "org/m:tag"}
