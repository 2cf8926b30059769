"""Keys see only their own models, nobody sees the operator's key, and private weights stay private."""

import logging

import pytest
from starlette.responses import StreamingResponse

from logparity_proxy.config import without_key
from tests.resilience.asking import GREEDY, PLAIN_CHAT, TEMPERED, bearer, is_right
from tests.sidecar.probing import metric
from tests.support.mock_vllm import answer, error
from tests.support.serving import client_for, free_port, in_process, in_thread, serve_command, wait_until
from tests.support.wire import CHAT, LEGACY

KEY = "sk-0perator/s3cret+Key"
RESPONSES, EMBEDDINGS = "/v1/responses", "/v1/embeddings"
MODELS = {"a": ["shared", "of-a"], "b": ["shared", "of-b"], KEY: ["shared"]}


@pytest.mark.parametrize("settings", [{}, {"upstream_api_key": KEY}], ids=["no key of its own", "a key for probes"])
def test_tenants_neither_see_nor_disturb_each_other(start, server, settings):
    server.models_of = MODELS.get
    proxy = start(server, **settings)
    turns = [("a", "of-a"), ("b", "of-b"), ("a", "shared"), ("b", "shared")]
    for key, model in turns * 3:
        assert is_right(proxy.post(LEGACY, json=TEMPERED | {"model": model}, headers=bearer(key)))
    probes = [call.key for call in server.received if call.path == "/version"]
    assert (probes, metric(proxy, "reprobes_total")) == ([KEY, "a", "b"] if settings else ["a", "b", "a"], 0)

    server.forget_calls()
    asking = [
        "/v1/models/of-b",
        *(f"/{route}?model=of-b" for route in ("vocabulary", "tokenizer_info", "capabilities")),
    ]
    assert {proxy.get(path, headers=bearer("a")).status_code for path in asking} == {404}
    assert proxy.post("/tokenize", json={"model": "of-b", "prompt": "x"}, headers=bearer("a")).status_code == 404
    for path in ("/v1/models", "/capabilities", "/v1/models/other", "/metrics"):
        assert "of-b" not in proxy.get(path, headers=bearer("a")).text
    assert {call.key for call in server.received} <= {"a", KEY}
    assert "of-b" not in [call.body["model"] for call in server.received if call.body]


def test_a_model_that_one_key_loses_stays_probed_for_the_others(start, server):
    lists = {"a": ["shared", "of-a"], "b": ["shared"]}
    server.models_of = lists.get
    proxy = start(server)
    for key in lists:
        proxy.post(LEGACY, json=GREEDY, headers=bearer(key))
    lists["a"] = ["of-a"]
    proxy.get("/v1/models", headers=bearer("a"))
    asked = GREEDY | {"model": "shared"}
    assert [proxy.post(LEGACY, json=asked, headers=bearer(key)).status_code for key in lists] == [404, 200]
    assert [call.path for call in server.received].count("/version") == 1


@pytest.mark.parametrize(
    ("quoted", "shown"),
    [
        (f"Limit reached for Bearer {KEY}.", "Limit reached for Bearer [key]."),
        (f"{KEY[:12]}...", "[key]..."),
        (f"{KEY}, {KEY}", "[key], [key]"),
        (KEY.replace("/", "%2F"), "[key]%2F[key]"),
        ("The key is sk-0...", "The key is sk-0..."),
    ],
)
def test_a_key_is_struck_out_however_it_is_quoted(quoted, shown):
    assert without_key(quoted, f"Bearer {KEY}") == shown


def _events(*lines):
    return StreamingResponse(iter(f"data: {line}\n\n" for line in lines))


QUOTING = {
    **{status: lambda status=status: error(status, f"For {KEY}") for status in (400, 401, 404, 429, 500, 503)},
    "a page": lambda: answer(f"<h1>{'x' * 185}{KEY}</h1>".encode(), 502),
    "a param": lambda: answer({"error": {"message": "no", "param": KEY}}, 400),
    "status 200": lambda: error(200, KEY),
    "an event": lambda: _events(f'{{"error": {{"message": "{KEY}"}}}}'),
    "a failure of the Responses API": lambda: _events(f'{{"type": "response.failed", "response": {{"why": "{KEY}"}}}}'),
    "an error of the Responses API": lambda: _events(f'{{"type": "error", "message": "{KEY}"}}'),
}


def test_the_operators_key_reaches_no_caller_and_no_log(start, server, caplog):
    caplog.set_level(logging.INFO, "logparity")
    proxy = start(server, api_key="ours", upstream_api_key=KEY)
    for name, response in QUOTING.items():

        async def quote(call, response=response):
            return response() if call.body and "user" in call.body else None

        server.override = quote
        for path, body in ((CHAT, PLAIN_CHAT), (LEGACY, TEMPERED), (RESPONSES, {"input": "Hi"})):
            for form in ({}, {"stream": True}) if path == RESPONSES or "Responses" not in str(name) else ():
                text = proxy.post(path, json=body | form | {"user": "u"}, headers=bearer("ours")).text
                assert KEY[:10] not in text, (name, path)
    assert KEY[:10] not in caplog.text


def test_nor_readyz_when_a_probe_fails(server, tokenizer, tmp_path):
    async def quote(call):
        return error(500, f"For {call.key}")

    server.override, port = quote, free_port()
    url = f"http://127.0.0.1:{port}"
    with in_thread(server) as upstream, (tmp_path / "log").open("w") as log, client_for(url) as proxy:
        command = serve_command(port, "--upstream", upstream, "--tokenizer", tokenizer, "--upstream-api-key", KEY)
        with in_process(command, f"{url}/healthz", stderr=log):
            wait_until(lambda: "For [key]" in proxy.get("/readyz").text)
    assert "For [key]" in (tmp_path / "log").read_text()


_TOOLS = [{"type": "function", "function": {"name": "f"}}]
STEERING = [
    {"logit_bias": {"5": 3.5}},
    {"allowed_token_ids": [5, 6]},
    {"bad_words": ["a"]},
    {"repetition_penalty": 0.5},
    {"presence_penalty": -1},
    {"frequency_penalty": -1},
    {"min_tokens": 1, "stop_token_ids": [300]},
    {"response_format": {"type": "json_object"}},
    {"grammar": 'root ::= "a" | "b"'},
    {"vendor_bias": [[5, 3.5]]},
]


@pytest.mark.parametrize("switch", ["scoring", "steering"])
def test_without_scoring_no_route_moves_a_chosen_token(start, server, switch):
    proxy = start(server, on_inexact="mark", canary_interval=0, **{switch: False})
    server.received.clear()
    asked = [(CHAT, PLAIN_CHAT | {"tools": _TOOLS}), (RESPONSES, {"input": "a", "tools": _TOOLS})]
    asked += [(LEGACY, GREEDY | {"echo": True}), ("/v1/choices", {"prompt": "a", "options": ["b"]})]
    for fields in STEERING:
        asked += [(CHAT, PLAIN_CHAT | fields), (LEGACY, {"prompt": "a"} | fields)]
        asked += [("/generate", {"text": "a", "sampling_params": fields})]
        asked += [(path, {"input": "a"} | fields) for path in (RESPONSES, EMBEDDINGS)]
    for path, body in asked:
        assert "--no-steering" in proxy.post(path, json=body).text, (path, body)
    assert not [call for call in server.received if call.body]
    assert is_right(proxy.post(LEGACY, json=TEMPERED | {"top_p": 0.5, "seed": 1, "stop": "x", "presence_penalty": 0}))


def test_without_scoring_a_servers_own_values_are_not_served(start, server):
    proxy = start(server, scoring=False)
    for fields in ({"logprobs": True}, {"n_probs": 2, "verbose": True}):
        assert "--no-scoring" in proxy.post(RESPONSES, json={"input": "a"} | fields).text
