"""The real command, as an operator meets it."""

import json
import os
import re
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from logparity._cli import app
from logparity._server.settings import ServeSettings, flag_of
from logparity_contract.errors import SetupError
from logparity_proxy.web.metrics import Metrics
from tests.support.readme import assert_first_example_prints_what_it_shows
from tests.support.serving import (
    ROOT,
    answers,
    client_for,
    free_port,
    in_process,
    in_thread,
    proxy_in_process,
    proxy_in_thread,
    wait_until,
)
from tests.support.simulated_sglang import SimulatedSglang
from tests.support.wire import LEGACY

REQUEST = {"prompt": "Hi", "logprobs": 1, "max_tokens": 1}


def test_it_waits_for_its_upstream_then_prints_what_it_repairs(tiny, tmp_path):
    port, upstream_port, log = free_port(), free_port(), tmp_path / "log"
    url = f"http://127.0.0.1:{port}"
    variables = {"LOGPARITY_UPSTREAM": f"http://127.0.0.1:{upstream_port}/v1/", "LOGPARITY_PORT": str(port)}
    command = [sys.executable, "-m", "logparity", "serve"]
    with (
        log.open("w") as stderr,
        in_process(command, f"{url}/healthz", env=os.environ | variables, stderr=stderr),
        client_for(url) as proxy,
    ):
        early = proxy.post(LEGACY, json=REQUEST)
        assert (early.status_code, early.headers["retry-after"]) == (503, "1")
        assert proxy.get("/readyz").status_code == 503
        with in_thread(SimulatedSglang(tiny), port=upstream_port):
            wait_until(lambda: answers(f"{url}/readyz"))
            assert proxy.post(LEGACY, json=REQUEST).status_code == 200
            wait_until(lambda: "curl" in log.read_text())
            said = "\n".join(json.loads(line)["message"] for line in log.read_text().splitlines())
            pasted = subprocess.run(re.search("curl .*", said)[0], shell=True, capture_output=True, check=True)
            assert len(json.loads(pasted.stdout)["choices"][0]["logprobs"]["top_logprobs"][0]) >= 3
    assert re.findall(r"\b[VTCLRBSF]\d\b", said) == []
    assert re.search(r"tiny on sglang 1\.0\.1.*This server can give logprobs that are not the", log.read_text(), re.S)
    assert "To spare the server work: SGLANG_RETURN_ORIGINAL_LOGPROB=1" in log.read_text()
    assert "--incremental-streaming-output" not in log.read_text()  # which this server has


def test_before_another_logparity_it_says_so_and_states_nothing_that_it_does_not_know(tiny, tmp_path):
    port, log = free_port(), tmp_path / "log"
    command = [sys.executable, "-m", "logparity", "serve", "--port", str(port), "--tokenizer", tiny.name]
    with (
        in_thread(SimulatedSglang(tiny)) as server,
        proxy_in_process("--upstream", server) as inner,
        log.open("w") as stderr,
        in_process([*command, "--upstream", inner], f"http://127.0.0.1:{port}/readyz", stderr=stderr),
    ):
        wait_until(lambda: "curl" in log.read_text())
    assert "The upstream is logparity itself." in log.read_text()
    assert "does not know this server's faults" in log.read_text()
    assert re.findall("misspells|drops logprobs|1,048,576", log.read_text()) == []


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["--upstream", "localhost:8000"], "http://HOST:PORT"),
        (["--backend", "nope"], "--backend"),
        (["--backend", "vllm"], "--upstream"),
        (["--backend", "engine", "--upstream", "http://127.0.0.1:1"], "--upstream"),
        (["--upstream", "http://127.0.0.1:1", "--upstream-api-key", "key\n"], "--upstream-api-key"),
        (["--upstream", "http://127.0.0.1:1", "--api-key", ""], "--api-key"),
        (["--upstream", "http://127.0.0.1:1", "--idle-timeout", "nan"], "--idle-timeout"),
        (["--workers", "2"], "--workers"),
        (["--engine", "a", "--model", "b"], "--engine"),
        (["--engine", "a", "--upstream", "http://127.0.0.1:1"], "--upstream"),
    ],
)
def test_a_bad_option_is_named(arguments, named):
    result = CliRunner().invoke(app, ["serve", *arguments])
    assert (result.exit_code, named in result.output) == (2, True), result.output


@pytest.mark.parametrize(
    ("settings", "named"),
    [({"model": "other"}, "--model"), ({"upstream_api_key": "x"}, "key")],
)
def test_what_waiting_cannot_mend_is_fatal(tiny, settings, named):
    with in_thread(SimulatedSglang(tiny, key="k")) as url, pytest.raises(SetupError, match=named):
        proxy_in_thread(url, **{"upstream_api_key": "k"} | settings).__enter__()


@pytest.mark.parametrize("probe_key", [None, "k"])
def test_the_callers_key_decides_whoever_probed(tiny, probe_key):
    with in_thread(SimulatedSglang(tiny, key="k")) as url, proxy_in_thread(url, upstream_api_key=probe_key) as proxy:
        assert proxy.get("/readyz").status_code == 200
        for headers, status in [({}, 401), ({"authorization": "Bearer k"}, 200), ({"authorization": "Bearer x"}, 401)]:
            for path in (LEGACY, "/tokenize"):
                assert proxy.post(path, json=REQUEST, headers=headers).status_code == status
            assert proxy.post(LEGACY, json=REQUEST | {"max_tokens": 0}, headers=headers).status_code == status
            assert proxy.get("/capabilities", headers=headers).status_code == status


@pytest.mark.model
def test_the_readmes_first_example_prints_what_it_shows():
    with proxy_in_process() as url:
        assert_first_example_prints_what_it_shows(url)


def test_help_lists_every_option_under_a_heading():
    shown = CliRunner().invoke(app, ["serve", "--help"], env={"COLUMNS": "200"}).output
    headings = re.findall(r"╭─ (.+?) ─", shown)
    first_panel, _, grouped = shown.partition(f"╭─ {headings[1]} ─")
    assert re.findall(r"│ (--[\w-]+)", first_panel) == ["--help"]
    assert sorted(re.findall(r"│ (--[\w-]+)", grouped)) == sorted(map(flag_of, [*ServeSettings.model_fields, "engine"]))


def test_variables_yield_to_flags_and_a_bad_one_is_named(monkeypatch):
    monkeypatch.setenv("LOGPARITY_PORT", "tcp://10.0.0.1:8080")  # as Kubernetes sets it
    monkeypatch.setenv("LOGPARITY_SCORING", "0")
    monkeypatch.setenv("LOGPARITY_MAX_QUEUED", "many")
    settings = ServeSettings.load(max_queued=3)
    assert (settings.port, settings.scoring, settings.max_queued) == (8080, False, 3)
    with pytest.raises(SetupError, match="LOGPARITY_MAX_QUEUED"):
        ServeSettings.load()
    monkeypatch.setenv("LOGPARITY_API_KEY", "")
    with pytest.raises(SetupError, match="LOGPARITY_API_KEY is empty"):
        ServeSettings.load(max_queued=3)


def test_the_operations_page_has_every_option_and_metric():
    page = (ROOT / "docs/operations.md").read_text()
    assert [name for name in ServeSettings.model_fields if not re.search(f"`{flag_of(name)}[` ]", page)] == []
    metrics = re.findall(r"# TYPE (\w+)", Metrics().as_text().decode())
    assert metrics
    assert [name for name in metrics if f"`{name}`" not in page and not name.endswith("_created")] == []
