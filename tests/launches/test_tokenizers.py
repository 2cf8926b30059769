"""A real server whose model is a folder that the proxy cannot see, and that model's tokenizer in each format."""

import json
import os
import shutil

import huggingface_hub
import pytest

from logparity_contract.vocabulary import byte_level_bytes
from tests.live.targets import launched
from tests.support.choices import assert_right
from tests.support.judge import violations
from tests.support.oracle import GPT2, SMOL, oracle_for
from tests.support.serving import SERVERS, client_for, proxy_in_process, proxy_in_thread, wait_until
from tests.support.tokenizer_files import save_gguf, save_tiktoken
from tests.support.wire import CHAT, LEGACY

TEXT = {"prompt": "In 1869, 你好 naïve", "max_tokens": 4, "temperature": 0}
TALK = {"messages": [{"role": "user", "content": "Say 🦙"}], "max_tokens": 4, "temperature": 0}
WITH_VALUES = [(LEGACY, TEXT | {"logprobs": 3, "echo": True}), (CHAT, TALK | {"logprobs": True, "top_logprobs": 3})]


def assert_values_are_right(proxy, oracle):
    for path, body in WITH_VALUES:
        assert violations(oracle, body, proxy.post(path, json=body).text) == {}


def other_formats(folder, oracle):
    definition = json.loads(oracle.tokenizer.backend_tokenizer.to_str())
    template = oracle.tokenizer.chat_template
    added = {token["id"]: (token["content"], True) for token in definition["added_tokens"]}
    vocabulary = definition["model"]["vocab"]
    ranked = {byte_level_bytes(piece): token for piece, token in vocabulary.items() if token not in added}
    yield save_tiktoken(folder, ranked, added, module="tokenization_other", chat_template=template)
    yield str(save_gguf(folder / "model.gguf", definition, split="smollm", template=template))


@pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.server(name)) for name in ("vllm", "sglang")])
def test_a_model_in_another_container(name, oracle, tmp_path):
    model, flag = tmp_path / "model", {"vllm": "--model", "sglang": "--model-path"}[name]
    shutil.copytree(SERVERS / "model" / SMOL, tmp_path / "files", copy_function=os.symlink)
    model.symlink_to(tmp_path / "files")
    with launched(name, [flag, model, "--served-model-name", "chat model"]) as upstream, client_for(upstream) as bare:
        model.unlink()
        with proxy_in_process("--upstream", upstream) as url, client_for(url) as proxy:
            for path, body in [(LEGACY, TEXT), (CHAT, TALK), (CHAT, TALK | {"top_k": 5, "ignore_eos": True})]:
                assert (
                    proxy.post(path, json=body).json()["choices"]
                    == bare.post(path, json=body | {"model": "chat model"}).json()["choices"]
                )
                assert proxy.post(path, json=body | {"stream": True}).text.endswith("data: [DONE]\n\n")
            assert "--tokenizer" in proxy.post(LEGACY, json=TEXT | {"logprobs": 1}).json()["error"]["message"]

            model.symlink_to(tmp_path / "files")
            wait_until(lambda: proxy.get("/capabilities").json()["models"], 120)
            assert_values_are_right(proxy, oracle)

        # Why the vocabulary cannot come from the server: it spells all pieces of characters alike.
        pieces = [oracle.pieces.index(piece) for piece in (b"\xe4", b"\xf0")]
        first, second = (
            bare.post("/detokenize", json={"model": "chat model", "tokens": [piece]}).json() for piece in pieces
        )
        assert first == second
        assert "\ufffd" in first.values()

        for source in other_formats(tmp_path, oracle):
            with proxy_in_thread(upstream, tokenizer=source) as proxy:
                assert_values_are_right(proxy, oracle)


@pytest.mark.server("vllm")
def test_a_start_token_that_only_the_models_config_names(tmp_path):
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"):
        (tmp_path / name).symlink_to(huggingface_hub.hf_hub_download(GPT2, name))
    flags = ["--model", tmp_path, "--max-model-len", "512"]
    with launched("vllm", flags) as upstream, proxy_in_thread(upstream) as proxy:
        for body in ({"prompt": "", "options": ["The", "A"]}, {"prompt": "Par", "options": ["is", "ty"]}):
            reply = proxy.post("/v1/choices", json=body)
            assert reply.status_code == 200, reply.text
            assert_right(oracle_for(GPT2), body, reply.json())
