import pytest
from starlette.responses import StreamingResponse

from logparity_contract.sampling import NEUTRAL_SAMPLING
from tests.support.judge import violations
from tests.support.serving import ROOT, proxy_in_thread
from tests.support.simulated_sglang import event
from tests.support.wire import CHAT, LEGACY, events

ASK = {"prompt": "Hi", "logprobs": 1, "max_tokens": 3, "temperature": 0.5}
RESPONSES = "/v1/responses"
WITH_LOGPROBS = {"input": "Hi", "include": ["message.output_text.logprobs"]}


def test_the_default_mode_is_the_operators(server_url, tiny):
    with proxy_in_thread(server_url, logprobs_mode="temperature") as proxy:
        tempered, raw = (proxy.post(LEGACY, json=ASK | fields) for fields in ({}, {"logprobs_mode": "raw"}))
    assert (tempered.headers["x-logparity-mode"], raw.headers["x-logparity-mode"]) == ("temperature", "raw")
    assert violations(tiny, ASK | {"logprobs_mode": "temperature"}, tempered.text) == {}
    assert violations(tiny, ASK, raw.text) == {}


def test_a_miss_is_refused_or_marked(server_url, proxy):
    request = ASK | {"logprobs_mode": "sampling", "top_p": 0.5, "best_of": 2}
    assert proxy.post(LEGACY, json=request).json()["error"]["code"] == "unsupported_by_backend"
    with proxy_in_thread(server_url, on_inexact="mark") as marking:
        assert marking.post(LEGACY, json=request).json()["logparity"] == {"inexact": ["F1", "V7"]}
        *earlier, last, _ = events(marking.post(LEGACY, json=request | {"stream": True}).text)
        assert last["logparity"] == {"inexact": ["F1", "V7"]}
        assert not any("logparity" in chunk for chunk in earlier)
        assert "logparity" not in marking.post(LEGACY, json=ASK).json()


def test_sampling_defaults_are_the_servers_unless_pinned(server_url, server, proxy):
    request = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, "top_p": 0.5}
    proxy.post(CHAT, json=request)
    with proxy_in_thread(server_url, sampling_defaults="openai") as pinning:
        pinning.post(CHAT, json=request)
    left, *_, pinned = server.bodies(CHAT)
    assert left.keys() & NEUTRAL_SAMPLING.keys() == {"top_p"}
    assert pinned.items() >= (dict(NEUTRAL_SAMPLING) | {"top_p": 0.5}).items()


def test_a_budget_is_checked_before_generating_and_while_calling(server_url, server):
    with proxy_in_thread(server_url, max_upstream_calls=4, max_upstream_tokens=100) as proxy:
        proxy.post(LEGACY, json=ASK)
        server.reset()
        assert "--max-upstream-calls" in proxy.post(LEGACY, json=ASK | {"n": 3}).text
        assert "--max-upstream-tokens" in proxy.post(LEGACY, json=ASK | {"max_tokens": 60}).text
        assert not server.received
        with proxy_in_thread(server_url, max_upstream_calls=6, max_upstream_tokens=200) as raised:
            assert {raised.post(LEGACY, json=ASK | more).status_code for more in ({"n": 3}, {"max_tokens": 60})} == {
                200
            }
        server.reset()
        last = events(proxy.post(LEGACY, json=ASK | {"max_tokens": 40, "stream": True, "ignore_eos": True}).text)[-1]
        assert ("--max-upstream-calls" in last["error"]["message"], len(server.received)) == (True, 4)


def test_with_scoring_off_no_route_gives_a_chosen_tokens_value(server_url):
    select = {"text": ["a b c", "a b d"], "sampling_params": {"max_new_tokens": 0}, "return_logprob": True}
    with proxy_in_thread(server_url, scoring=False, on_inexact="mark") as proxy:
        for path, body in [
            *(
                (LEGACY, ASK | f)
                for f in ({"echo": True}, {"prompt_logprobs": 0}, {"logit_bias": {"5": 100}}, {"regex": "a"})
            ),
            ("/v1/choices", {"prompt": "a", "options": ["b"]}),
            ("/generate", select),
            ("/generate", select | {"logprob_start_len": 1}),
            (LEGACY, ASK | {"logprob_token_ids": [5]}),
            (RESPONSES, WITH_LOGPROBS | {"logit_bias": {"5": 100}}),
            (RESPONSES, WITH_LOGPROBS | {"previous_response_id": "resp_1"}),
            ("/v1/score", {"items": ["a"], "label_token_ids": [5]}),
            ("/v1/score", {"items": ["a"], "label_token_ids": [5], "score_extraction_token": "a"}),
            ("/inference/v1/generate", {"token_ids": [5], "sampling_params": {"prompt_logprobs": 0}}),
            ("/inference/v1/generate", {"token_ids": [5], "sampling_params": {"logprobs": 0}, "features": {"a": 1}}),
            ("/v1/messages", {"messages": [], "n_probs": 5}),
        ]:
            assert "--no-scoring" in proxy.post(path, json=body).json()["error"]["message"]
        assert proxy.post(LEGACY, json=ASK).status_code == 200


@pytest.mark.parametrize("path", ["/v1/embeddings", RESPONSES])
def test_other_routes_are_relayed(proxy, server, path):
    server.override = lambda call: {"object": "reply", "error": None}
    assert proxy.post(path, json={"input": "Hi", "extra": 1}).json() == {"object": "reply", "error": None}
    assert server.bodies(path) == [{"input": "Hi", "extra": 1}]


def test_an_embedding_of_a_stray_id_never_reaches_the_server(proxy, server):
    assert (proxy.post("/v1/embeddings", json={"input": [[10**6]]}).status_code, server.received) == (400, [])


@pytest.mark.parametrize(
    ("path", "asked", "field"),
    [
        (RESPONSES, WITH_LOGPROBS, "previous_response_id"),
        ("/v1/score", {"items": ["a"], "label_token_ids": [5]}, "score_extraction_token"),
        ("/inference/v1/generate", {"token_ids": [5], "sampling_params": {"logprobs": 0}}, "features"),
    ],
)
def test_logprobs_that_only_the_server_can_give_fall_under_the_policy(server_url, proxy, server, path, asked, field):
    error = proxy.post(path, json=asked | {field: "1"}).json()["error"]
    assert (error["code"], error["param"], server.received) == ("unsupported_by_backend", field, [])
    with proxy_in_thread(server_url, on_inexact="mark") as marking:
        server.override = lambda call: {"object": "reply"}
        assert marking.post(path, json=asked | {field: "1"}).json()["logparity"] == {"inexact": ["V1"]}
        assert server.bodies(path) == [asked | {field: "1"}]


@pytest.mark.parametrize(("sent", "last"), [(["created", "completed"], "response.completed"), (["created"], "error")])
def test_a_responses_stream_keeps_its_names_and_shows_a_cut(proxy, server, sent, last):
    server.override = lambda call: StreamingResponse(iter(event({"type": f"response.{name}"}) for name in sent))
    text = proxy.post(RESPONSES, json={"input": "Hi", "stream": True}).text
    assert [line for line in text.split("\n") if line.startswith("event: ")] == [
        "event: response.created",
        f"event: {last}",
    ]


def test_the_proxy_package_names_no_backend():
    """Apart from the routes that imitate a server's API, and the table that lists them."""
    files = [path for path in (ROOT / "proxy").rglob("*.py") if "routes" not in path.parts and path.name != "app.py"]
    source = " ".join(path.read_text().lower() for path in files)
    assert [name for name in ("vllm", "sglang", "llama", "tgi") if name in source] == []
