"""A tokenizer that is missing, unreadable or wrong costs only the requests that need it, and only until it appears."""

import shutil
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path

import pytest

from logparity._server.proxy import Proxy
from logparity._server.settings import ServeSettings
from logparity_adapters.tokenizing import files
from logparity_contract.errors import NoTokenizer
from logparity_proxy.models import retry
from tests.resilience.asking import PLAIN_CHAT, TEMPERED, bearer, is_right
from tests.sidecar.probing import metric
from tests.support.mock_hub import REPOSITORY, MockHub, as_the_hub
from tests.support.mock_vllm import NAME, answer
from tests.support.serving import client_for, free_port, in_process, in_thread, serve_command, wait_until
from tests.support.simulated_sglang import SimulatedSglang
from tests.support.tgi import VERSIONS, create_app
from tests.support.tokenizer_files import save_tiktoken
from tests.support.wire import CHAT, LEGACY, events

PLAIN_TEXT = {"prompt": "Hi", "max_tokens": 2}
PLAIN = [(CHAT, PLAIN_CHAT), (LEGACY, PLAIN_TEXT)]


@pytest.fixture(autouse=True)
def _quick_retries(monkeypatch):
    monkeypatch.setattr(retry, "_FIRST_PAUSE", 0.05)
    monkeypatch.setattr(retry, "_LONGEST_PAUSE", 0.4)


@pytest.fixture
def folder(tmp_path):
    """Where the tokenizer should be."""
    return tmp_path / "model"


@pytest.fixture
def hub(tokenizer, tmp_path, monkeypatch):
    with as_the_hub(
        MockHub({"tokenizer.json": Path(tokenizer, "tokenizer.json").read_bytes()}), tmp_path, monkeypatch
    ) as hub:
        yield hub


def assert_serves_plain_text(proxy, requests=PLAIN, **fields):
    assert proxy.get("/readyz").status_code == 200
    for path, body in requests:
        whole, streamed = (proxy.post(path, json=body | fields | {"stream": stream}) for stream in (False, True))
        assert (whole.status_code, streamed.status_code) == (200, 200), (whole.text, streamed.text)
        assert whole.json()["choices"][0]["finish_reason"]
        assert streamed.text.endswith("data: [DONE]\n\n")


def refusal(proxy, path=LEGACY, body=TEMPERED, **options):
    reply = proxy.post(path, json=body, **options)
    assert (reply.status_code, reply.json()["error"]["code"]) == (503, "tokenizer_unavailable"), reply.text
    return reply.json()["error"]["message"]


def assert_recovers(proxy):
    wait_until(lambda: metric(proxy, "models_without_tokenizer") == 0)  # with no request to prompt it
    assert is_right(proxy.post(LEGACY, json=TEMPERED))


def damaged(folder):
    folder.mkdir()
    (folder / "tokenizer.json").write_text("{")


def another_models(folder):
    folder.mkdir()
    save_tiktoken(folder, {bytes([255 - byte]): byte for byte in range(256)}, {256: ("</s>", True)})


@pytest.mark.parametrize(
    ("prepare", "cause"),
    [
        (str, "no such file or folder"),
        (Path.mkdir, "it has no"),
        (damaged, "damaged"),
        (another_models, "not the upstream's"),
    ],
)
def test_it_relays_names_the_cause_once_and_recovers(server, start, tokenizer, folder, prepare, cause, caplog):
    prepare(folder)
    proxy = start(server, tokenizer=str(folder))
    assert_serves_plain_text(proxy)
    assert cause in refusal(proxy)
    assert "--tokenizer" in refusal(proxy)
    assert metric(proxy, "models_without_tokenizer") == 1
    listed = proxy.get("/capabilities").json()
    assert (listed["models"], listed["without_tokenizer"]) == ([], [{"id": NAME, "problem": refusal(proxy)}])
    wait_until(lambda: sum(call.path == "/version" for call in server.received) > 3)
    assert caplog.text.count(cause) == 1

    shutil.copytree(tokenizer, folder, dirs_exist_ok=True)
    assert_recovers(proxy)


def test_the_real_command_stays_up_and_stops_when_asked(server, folder):
    port = free_port()
    with in_thread(server) as upstream:
        command, url = serve_command(port, "--upstream", upstream, "--tokenizer", folder), f"http://127.0.0.1:{port}"
        with in_process(command, f"{url}/readyz", seconds=60) as process, client_for(url) as proxy:
            assert_serves_plain_text(proxy)
    assert process.returncode == 0


def test_a_command_that_needs_the_tokenizer_ends_with_the_remedy(server, folder):
    with in_thread(server) as upstream:
        command = [sys.executable, "-m", "logparity", "score", "Hi", "--url", upstream, "--tokenizer", folder]
        result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.returncode, "Found no tokenizer" in result.stderr) == (2, True), result.stderr


def test_the_generic_backend_relays(server, start, folder):
    assert_serves_plain_text(start(server, tokenizer=str(folder), backend="openai"), top_k=5)


def test_sglang_gets_no_field_that_would_end_it(tiny, start, folder):
    server = SimulatedSglang(tiny, version="0.5.20", enable_deterministic_inference=True)
    server.override = lambda call: answer({"choices": [{"finish_reason": "stop"}]}) if call.path == LEGACY else None
    proxy = start(server, tokenizer=str(folder))
    assert proxy.post(LEGACY, json=PLAIN_TEXT | {"top_k": 5}).status_code == 200
    refusal(proxy, LEGACY, PLAIN_TEXT | {"min_p": 0.1})


def test_a_server_that_cuts_prompts_is_marked(tiny, start, folder):
    server = SimulatedSglang(tiny, allow_auto_truncate=True)
    server.override = lambda call: answer({"choices": [{"finish_reason": "stop"}]}) if call.path == CHAT else None
    assert start(server, tokenizer=str(folder)).post(CHAT, json=PLAIN_CHAT).json()["logparity"] == {"inexact": ["C6"]}


@pytest.mark.parametrize("version", VERSIONS)
def test_tgi_gets_the_fields_in_its_own_terms(tiny, start, folder, version):
    proxy = start(create_app(tiny.model, tiny.tokenizer, version=version, model_id=str(folder)), tokenizer=None)
    # 2.0.4 never says that a streamed completion is whole.
    assert_serves_plain_text(proxy, PLAIN[:1] if version == "2.0.4" else PLAIN, top_p=1, presence_penalty=0)
    assert proxy.post(CHAT, json=PLAIN_CHAT | {"frequency_penalty": 1}).json()["logparity"] == {"inexact": ["F5"]}
    refusal(proxy, CHAT, PLAIN_CHAT | {"n": 2})


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, PLAIN_CHAT | {"logprobs": True}),
        (CHAT, PLAIN_CHAT | {"logit_bias": {"5": 1}}),
        (CHAT, PLAIN_CHAT | {"stop_token_ids": [10**9]}),
        (CHAT, PLAIN_CHAT | {"n_probs": 5}),
        (LEGACY, PLAIN_TEXT | {"max_tokens": 0}),
        (LEGACY, PLAIN_TEXT | {"best_of": 2}),
        ("/v1/choices", {"prompt": "Hi", "options": ["a", "b"]}),
        ("/tokenize", {"prompt": "Hi"}),
    ],
)
def test_what_needs_it_never_reaches_the_server(server, start, folder, path, body):
    refusal(start(server, tokenizer=str(folder)), path, body)
    assert not [call for call in server.received if "Hi" in str(call.body) or str(10**9) in str(call.body)]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, PLAIN_CHAT | {"return_token_ids": True}),
        (CHAT, PLAIN_CHAT | {"n": 2, "temperature": 1, "use_beam_search": True}),
        (LEGACY, PLAIN_TEXT | {"prompt": [5, 6]}),
        (LEGACY, PLAIN_TEXT | {"echo": True, "truncate_prompt_tokens": 1}),
    ],
)
def test_what_the_server_can_do_alone_needs_none(server, start, folder, path, body):
    assert start(server, tokenizer=str(folder)).post(path, json=body).status_code == 200
    assert body | {"model": NAME} in [call.body for call in server.received]


def test_an_unusual_ending_is_sent_and_marked(server, start, folder):
    body = PLAIN_CHAT | {"messages": [*PLAIN_CHAT["messages"], {"role": "assistant", "content": "So"}]}
    proxy = start(server, tokenizer=str(folder))
    assert proxy.post(CHAT, json=body).json()["logparity"] == {"inexact": ["C6"]}
    assert events(proxy.post(CHAT, json=body | {"stream": True}).text)[-2]["logparity"] == {"inexact": ["C6"]}


def test_the_operators_rules_still_hold(server, start, folder):
    proxy = start(server, tokenizer=str(folder), steering=False, sampling_defaults="openai")
    assert "--no-steering" in proxy.post(LEGACY, json=PLAIN_TEXT | {"presence_penalty": 1}).text
    assert proxy.post(LEGACY, json=PLAIN_TEXT | {"n": 2}).status_code == 200
    (sent,) = (call.body for call in server.received if call.body and call.body.get("prompt") == "Hi")
    assert (sent["temperature"], sent["n"]) == (1, 2)


def test_attempts_slow_down_and_requests_cause_none(server, start, folder):
    times = []

    async def note(call):
        if call.path == "/version":
            times.append(time.monotonic())

    server.override = note
    proxy = start(server, tokenizer=str(folder))
    wait_until(lambda: refusal(proxy) and len(times) > 5)
    pauses = [later - earlier for earlier, later in pairwise(times)]
    assert all(pause >= least for pause, least in zip(pauses, [0.05, 0.1, 0.2, 0.4, 0.4], strict=False))


def test_it_recovers_where_only_callers_have_keys(server, start, tokenizer, folder):
    keys = {"first", "second"}
    server.models_of = lambda key: [NAME] if key in keys else None
    proxy = start(server, tokenizer=str(folder))
    refusal(proxy, headers=bearer("first"))
    keys.remove("first")
    refusal(proxy, headers=bearer("second"))
    shutil.copytree(tokenizer, folder)
    proxy.headers.update(bearer("second"))
    assert_recovers(proxy)


def test_a_model_that_goes_is_tried_no_more(server, start, folder):
    proxy = start(server, tokenizer=str(folder))
    server.models_of = lambda _key: ["other"]
    wait_until(lambda: metric(proxy, "models_without_tokenizer") == 0)


def test_it_recovers_from_a_hub_that_was_down(server, start, hub):
    hub.fault = lambda _method, _name: 503
    server.models_of = lambda _key: [REPOSITORY]
    proxy = start(server, tokenizer=None)
    assert_serves_plain_text(proxy)
    assert "status 503" in refusal(proxy)
    hub.fault = lambda _method, _name: None
    assert_recovers(proxy)


def test_nothing_waits_for_a_download_that_hangs(server, start, hub, monkeypatch):
    monkeypatch.setattr(files, "_PATIENCE_SECONDS", 0.3)
    hub.fault = lambda method, _name: "hang" if method == "GET" else None
    proxy = start(server, tokenizer=REPOSITORY)
    assert_serves_plain_text(proxy)
    wait_until(lambda: hub.downloaded() and sum(call.path == "/version" for call in server.received) > 2)
    assert "still being fetched" in refusal(proxy)
    hub.fault = lambda _method, _name: None
    assert_recovers(proxy)
    assert hub.downloaded() == ["tokenizer.json"]


@pytest.mark.anyio
async def test_a_command_waits_for_a_slow_download_but_not_for_a_missing_one(server, hub, monkeypatch):
    monkeypatch.setattr(files, "_PATIENCE_SECONDS", 0.3)
    until = time.monotonic() + 2
    hub.fault = lambda method, _name: "hang" if method == "GET" and time.monotonic() < until else None

    async def start_once(upstream, source):
        proxy = Proxy(ServeSettings(upstream=upstream, tokenizer=source))
        try:
            await proxy.start(once=True)
        finally:
            await proxy.aclose()

    with in_thread(server) as upstream:
        await start_once(upstream, REPOSITORY)
        with pytest.raises(NoTokenizer, match="HF_TOKEN"):
            await start_once(upstream, "someone/else")


def test_the_servers_own_tokenizer_route_can_stand_in(server, start, folder):
    proxy = start(server, tokenizer=str(folder), pass_through=["/tokenize", "/detokenize"])
    assert proxy.post("/tokenize", json={"model": NAME, "prompt": "Hi"}).json() == {"tokens": list(b"Hi")}
