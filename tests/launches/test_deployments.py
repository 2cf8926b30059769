"""Routers, ingresses, old releases and other tokenizer files: the proxy serves what it can prove, and says so."""

import shutil

import pytest
import torch
import transformers
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from tests.launches import battery
from tests.launches.gateway import Gateway
from tests.live.cases import CASES
from tests.live.refusals import REFUSALS
from tests.live.targets import launched
from tests.live.verifying import assert_announced, refused_clause, send
from tests.support.judge import violations
from tests.support.serving import client_for, in_thread, proxy_in_process
from tests.support.tiny import mistral_tokenizer_file
from tests.support.wire import CHAT, LEGACY
from tests.zoo.cases import FRANCE, user
from tests.zoo.servers import Setup, model_folder


def ingress(upstream):
    return in_thread(Gateway(upstream, "/v1/"))


def router(upstream):
    return launched("sglang-router", ["--worker-urls", upstream])


def described(proxy):
    return proxy.get("/capabilities").json()["models"][0]


def case(server, front, backend):
    return pytest.param(server, front, backend, id=f"{server}-{front.__name__}", marks=pytest.mark.server(server))


@pytest.mark.parametrize(
    ("server", "front", "backend"),
    [
        case("vllm", ingress, "vllm"),
        case("vllm", router, "openai"),
        case("sglang", ingress, "openai"),
        case("sglang", router, "openai"),
        case("llamacpp", ingress, "openai"),
    ],
)
def test_behind(server, front, backend):
    setup = Setup(server, "thinker")
    with (
        setup.upstream() as upstream,
        front(upstream) as url,
        battery.bench_for(setup, url, setup.oracle(), "--tokenizer", model_folder("thinker")) as bench,
    ):
        about = described(bench.proxy)
        print(about.get("fallback"))
        assert (about["backend"], "fallback" in about) == (backend, backend == "openai")
        wrong, refused = battery.run(bench, by_spelling=backend == "openai")
    assert wrong == {}
    assert not refused if backend == server else refused.keys().isdisjoint({"greedy", "legacy greedy"})


@pytest.mark.server("vllm-0.10.1")
def test_vllm_from_before_token_ids(oracle):
    with (
        launched("vllm-0.10.1") as upstream,
        proxy_in_process("--no-access-log", "--upstream", upstream) as url,
        client_for(url) as proxy,
    ):
        assert "return_token_ids" in described(proxy)["fallback"]
        refused = {}
        for name in (name for name, case in CASES.items() if not case.has_grammar):
            request, response = send(proxy, oracle, name, False)
            if (clause := refused_clause(request, response)) is None:
                assert violations(oracle, request, response.text) == {}, name
            else:
                refused[name] = clause
                assert_announced(proxy, clause)
    assert refused == {name: clause for name, clause in REFUSALS["vllm-as-openai"].items() if name in CASES}


@pytest.mark.server("vllm")
def test_a_model_that_ships_only_tekken(tmp_path):
    shutil.copy(mistral_tokenizer_file("tekken_240911.json"), tmp_path / "tekken.json")
    tokenizer = MistralTokenizer.from_file(tmp_path / "tekken.json")
    pieces = tokenizer.instruct_tokenizer.tokenizer
    torch.manual_seed(0)
    shape = {"hidden_size": 128, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MistralConfig(
        vocab_size=pieces.n_words, num_hidden_layers=1, sliding_window=None, initializer_range=0.2, **shape
    )
    model = transformers.MistralForCausalLM(config).eval()
    model.save_pretrained(tmp_path)

    chat = {"messages": [user(FRANCE)]}
    text = "Voilà 🦑, 1234 naïve\n  owls"
    prompts = [
        (CHAT, chat | {"logprobs": True}, tokenizer.encode_chat_completion(ChatCompletionRequest(**chat)).tokens),
        (LEGACY, {"prompt": text, "logprobs": 0}, pieces.encode(text, bos=True, eos=False)),
    ]
    with (
        launched("vllm", ["--model", tmp_path, "--tokenizer-mode", "mistral", "--tool-call-parser", "mistral"]) as url,
        proxy_in_process("--no-access-log", "--upstream", url) as proxy_url,
        client_for(proxy_url) as proxy,
    ):
        for path, fields, prompt in prompts:
            response = proxy.post(path, json=fields | {"max_tokens": 8, "seed": 1, "return_token_ids": True})
            assert response.status_code == 200, response.text
            reply = response.json()
            (choice,) = reply["choices"]
            assert (reply.get("prompt_token_ids") or choice["prompt_token_ids"]) == prompt
            ids, listed = choice["token_ids"], choice["logprobs"]
            with torch.no_grad():
                rows = model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
            values = listed.get("token_logprobs") or [entry["logprob"] for entry in listed["content"]]
            assert values == pytest.approx(rows[range(len(ids)), ids].tolist(), abs=1e-3)
            assert (choice["message"]["content"] if path == CHAT else choice["text"]) == pieces.decode(ids)
