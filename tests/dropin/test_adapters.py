"""LoRA adapters: no call ends the server, and no value comes from another adapter or its cache."""

import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tests.dropin.adapters import RANK
from tests.dropin.asking import FRANCE, best_after, documents_of
from tests.support.wire import LEGACY, fold
from tests.zoo.random_requests import TOPICS, random_request

# Longer than a block of vLLM's cache.
PROMPT = "Green, like grass. It is Paris, on the Seine. I cannot see the sky. " * 8 + "Is snow cold? What is the"
WITH_ADAPTERS = ("--enable-lora", "--max-lora-rank", str(RANK))


def ask(bench, **fields):
    return bench.proxy.post(LEGACY, json={"prompt": PROMPT, "max_tokens": 1, "temperature": 0, "logprobs": 3} | fields)


def best(bench, **fields):
    return list(documents_of(ask(bench, **fields))[0]["choices"][0]["logprobs"]["top_logprobs"][0].values())


@pytest.mark.server("vllm")
def test_vllm_from_no_adapter_to_one_that_is_replaced(launch, trained, tmp_path):
    passing = ["--pass-through", "/v1/load_lora_adapter"]
    bench = launch(*WITH_ADAPTERS, options=passing, VLLM_ALLOW_RUNTIME_LORA_UPDATING="1")
    bound = {"n": 2, "stream": True, "max_tokens": 4, "logprobs": True, "return_token_ids": True, "temperature": 1}
    reply = fold(documents_of(bench.send(FRANCE | bound | {"structured_outputs": {"choice": ["Red", "Blue"]}})))
    true = bench.oracle.logprobs(reply["prompt_token_ids"])[-1]
    for choice in reply["choices"]:
        assert choice["logprobs"]["content"][0]["logprob"] == pytest.approx(
            float(true[choice["token_ids"][0]]), abs=1e-3
        )
    assert best(bench, model="thinker") == best_after(bench.oracle, PROMPT)

    for adapter, loader in zip([*trained.values()] * 2, [bench.proxy] * 2 + [bench.upstream] * 2, strict=True):
        shutil.copytree(adapter.folder, tmp_path, dirs_exist_ok=True)
        loading = {"lora_name": "policy", "lora_path": str(tmp_path), "load_inplace": True}
        assert loader.post("/v1/load_lora_adapter", json=loading).is_success
        assert "/v1/load_lora_adapter" in bench.upstream.get("/openapi.json").text
        assert ask(bench, model="thinker").json()["error"]["param"] == "model"
        assert (
            best(bench, model="policy")
            == best_after(adapter.oracle, PROMPT)
            != best_after(bench.oracle, PROMPT).expected
        )
    assert ask(bench, model="thinker", logprobs=None).is_success


@pytest.mark.server("vllm")
def test_random_requests_to_two_adapters_from_eight_callers(request, launch, trained):
    modules = [f"{name}={adapter.folder}" for name, adapter in trained.items()]
    bench = launch(*WITH_ADAPTERS, "--max-loras", "2", "--lora-modules", *modules)
    benches = {name: replace(bench, oracle=adapter.oracle) for name, adapter in trained.items()} | {"thinker": bench}
    (seed, *_), count = request.config.getoption("--seed") or [0], request.config.getoption("--random") or 120
    chance = random.Random(seed)
    names = chance.choices(list(benches), [5, 5, 1], k=count)
    requests = [random_request(chance, bench.oracle, TOPICS["thinker"]) | {"model": name} for name in names]

    def finding(asked):
        clause, _, wrong = benches[asked["model"]].outcome(asked)
        is_expected = clause == ("V6" if asked["model"] == "thinker" else None)
        return None if is_expected and not wrong else f"{json.dumps(asked)}\n    {clause} {wrong}"

    with ThreadPoolExecutor(8) as pool:
        findings = list(filter(None, pool.map(finding, requests)))
    print(f"\n{count} requests, {names.count('thinker')} of them to the base model", *findings, sep="\n")
    assert not findings
    schema = bench.upstream.get("/openapi.json").text  # by which these adapters kept their cache
    assert ('"return_tokens_as_token_ids"' in schema, "/v1/load_lora_adapter" in schema) == (True, False)
    assert bench.upstream.get("/health").is_success


@pytest.mark.server("llamacpp")
def test_llamacpp_under_changing_scales(launch, trained):
    files = ",".join(str(adapter.gguf) for adapter in trained.values())
    bench = launch("--lora", files, "--cache-ram", "64", options=["--pass-through", "/lora-adapters"])
    scales = {name: [{"id": at, "scale": float(other == name)} for at, other in enumerate(trained)] for name in trained}
    for name, other in ("ab", "ba", "ab"):
        assert bench.proxy.post("/lora-adapters", json=scales[name]).is_success
        assert ask(bench, logprobs=None).is_success
        assert best(bench) == best_after(trained[name].oracle, PROMPT)
        assert best(bench, lora=scales[other]) == best_after(trained[other].oracle, PROMPT)
        scored = documents_of(ask(bench, prompt="Is snow cold?", echo=True, lora=scales[other]))[0]["choices"][0]
        ids = bench.oracle.encode("Is snow cold?")
        true = trained[other].oracle.logprobs(ids)[range(len(ids) - 1), ids[1:]].tolist()
        assert scored["logprobs"]["token_logprobs"][1 : len(ids)] == pytest.approx(true, abs=1e-3)
        assert ask(bench, logprobs=None, lora=scales[other]).is_success
        assert best(bench) == best_after(trained[name].oracle, PROMPT)
