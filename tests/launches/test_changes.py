"""A real server changes behind a gateway that shows nothing of it."""

import shutil
from contextlib import ExitStack

import huggingface_hub
import pytest
import safetensors.torch

from tests.launches.gateway import Gateway
from tests.live.targets import launched
from tests.sidecar.probing import metric
from tests.support.judge import Judge, violations
from tests.support.oracle import SMOL, Oracle
from tests.support.serving import client_for, in_thread, proxy_in_process, wait_until
from tests.support.wire import LEGACY, events, fold

PROCESSED = ("--logprobs-mode", "processed_logprobs")
TRAINERS = "/pause,/resume,/collective_rpc,/update_weight*"
ASKED = {"prompt": "Once upon a time", "logprobs": 2, "temperature": 0.7, "max_tokens": 4, "seed": 1}


@pytest.mark.server("vllm")
def test_a_change_of_flags(oracle):
    with ExitStack() as stack:
        with launched("vllm") as first:
            gateway = Gateway(first)
            url = stack.enter_context(in_thread(gateway))
            url = stack.enter_context(proxy_in_process("--upstream", url, "--audit-rate", 1, "--no-access-log"))
            proxy = stack.enter_context(client_for(url))
            before = proxy.post(LEGACY, json=ASKED)
            assert violations(oracle, ASKED, before.text) == {}
            assert "rescore" not in before.headers["x-logparity-repairs"]
            wait_until(lambda: metric(proxy, "audits_total", outcome="agreed") == 1)

        gateway.upstream = stack.enter_context(launched("vllm", PROCESSED))
        for _ in range(3):
            assert violations(oracle, ASKED, proxy.post(LEGACY, json=ASKED).text) == {}
        # Only the new launch has this mode, so it shows that the probe has ended.
        wait_until(lambda: proxy.post(LEGACY, json=ASKED | {"logprobs_mode": "sampling"}).status_code == 200, 120)
        assert metric(proxy, "reprobes_total") == metric(proxy, "reprobes_total", cause="canary") == 1
        assert metric(proxy, "audits_total", outcome="differed") == 0


@pytest.mark.server("vllm")
def test_a_weight_update(tmp_path, oracle):
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copy(huggingface_hub.hf_hub_download(SMOL, name), tmp_path)
    weights = safetensors.torch.load_file(huggingface_hub.hf_hub_download(SMOL, "model.safetensors"))
    weights["model.norm.weight"] /= 2
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})

    with (
        launched("vllm", PROCESSED, variables={"VLLM_SERVER_DEV_MODE": "1"}) as upstream,
        proxy_in_process("--upstream", upstream, "--return-weight-version", "--pass-through", TRAINERS) as url,
        client_for(url) as proxy,
    ):
        with proxy.stream("POST", LEGACY, json=ASKED | {"stream": True, "max_tokens": 60, "ignore_eos": True}) as reply:
            parts = reply.iter_text()
            text = next(parts)
            update(proxy, tmp_path)
            *sent, last = events(text + "".join(parts))
        assert last["error"]["code"] == "weights_changed"
        (choice,) = fold(sent)["choices"]  # what was sent before that is the first model's
        before = ASKED | {"max_tokens": len(choice["logprobs"]["tokens"]), "ignore_eos": True}
        assert Judge(oracle, before, 1e-3).judge({"choices": [choice | {"finish_reason": "length"}]}) == {}
        after = proxy.post(LEGACY, json=ASKED)
        assert (violations(Oracle(str(tmp_path)), ASKED, after.text), after.json()["weight_version"]) == ({}, "2")


@pytest.mark.server("sglang")
def test_a_trainers_loop_on_sglang(oracle):
    rollout = {"input_ids": oracle.encode("Once"), "sampling_params": {"max_new_tokens": 2}, "return_logprob": True}
    with (
        launched("sglang", ["--admin-api-key", "k"]) as upstream,  # without one it refuses to pause
        proxy_in_process("--upstream", upstream, "--preset", "rl", "--pass-through", "*") as url,
        client_for(url, headers={"authorization": "Bearer k"}) as proxy,
    ):
        proxy.post("/pause_generation", json={}).raise_for_status()
        proxy.post("/update_weight_version", json={"new_version": "7"}).raise_for_status()
        proxy.post("/continue_generation", json={}).raise_for_status()
        reply = proxy.post("/generate", json=rollout).json()
        assert (len(reply["output_ids"]), reply["meta_info"]["weight_version"]) == (2, "7")
        reply = proxy.post(LEGACY, json=ASKED)
        assert violations(oracle, ASKED | {"logprobs_mode": "temperature", "return_token_ids": True}, reply.text) == {}
        assert reply.json()["weight_version"] == "7"
        assert {proxy.get(path).status_code for path in ("/server_info", "/get_server_info")} == {404}


def update(server, folder):
    reload = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
    server.post("/pause?mode=keep&clear_cache=false").raise_for_status()
    server.post("/collective_rpc", json=reload).raise_for_status()
    server.post("/update_weight_version", json={"new_version": "2"}).raise_for_status()
    server.post("/resume").raise_for_status()
