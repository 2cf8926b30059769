"""`scripts/test-live NAME --their-tests`: what passes on the bare server passes behind the proxy.

docs/drop-in.md lists the tests that contradict a clause. No other may fail, and each of those must.
"""

import re
import sys

import pytest

from tests.support.serving import ROOT, SERVERS, installed, proxy_in_process
from tests.theirs.running import PLUGINS, function_of, outcomes_of, worse_behind_the_proxy
from tests.zoo.servers import Setup, model_folder

_VLLM_NAMES = (
    *("HuggingFaceH4/zephyr-7b-beta", "zephyr-lora", "facebook/opt-125m", "Qwen/Qwen2-1.5B-Instruct", "qwen3-lora"),
    *("Qwen/Qwen2.5-1.5B-Instruct", "Qwen/Qwen3-0.6B", "Qwen/Qwen3-1.7B", "Qwen/Qwen3-8B"),
)
_NOT_THINKING = ("--default-chat-template-kwargs", '{"enable_thinking": false}')
_THINKING = ("--max-logprobs", "151936")
# By the flags that they need.
_VLLM_FILES = {
    _NOT_THINKING: (
        *(f"chat_completion/test_{name}.py" for name in ("chat", "chat_completion", "chat_logit_bias_validation")),
        *(f"chat_completion/test_{name}.py" for name in ("logprob_token_ids", "batched_chat_completions")),
        *("completion/test_completion.py", "test_return_token_ids.py", "test_return_tokens_as_ids.py"),
        *("test_chunked_prompt.py", "responses/test_basic.py", "responses/test_structured_output.py"),
    ),
    _THINKING: (
        *(f"chat_completion/test_{name}.py" for name in ("chat_echo", "include_reasoning", "thinking_token_budget")),
        *("responses/test_simple.py", "responses/test_stateful.py"),
    ),
}
_LLAMACPP_FILES = (
    *("chat_completion", "completion", "compat_oai_responses", "compat_anthropic"),
    *("tokenize", "template", "ignore_eos", "ctx_shift"),
)


def documented(server):
    rows = re.findall(r"^\| ([\w.]+) \| `(test_\w+)` \| [A-Z]\d", (ROOT / "docs/drop-in.md").read_text(), re.MULTILINE)
    return {test for name, test in rows if name == server}


@pytest.fixture
def live(request):
    return request.config.getoption("--live")


def test_vllm(live, tmp_path):
    if live != "vllm":
        pytest.skip("for vLLM")
    tests, setup, expected = installed("source-vllm") / "tests", Setup("vllm", "thinker"), documented("vLLM")
    for name in _VLLM_NAMES:  # where the tests look for a model's tokenizer
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).symlink_to(setup.folder)
    variables = {"PYTHONPATH": f"{PLUGINS}:{installed('pytest')}", "HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1"}
    variables["VLLM_TARGET_DEVICE"] = "cpu"  # or it loads kernels that need AVX-512
    variables["PYTHONPYCACHEPREFIX"] = SERVERS / "cache/pyc"
    command = [SERVERS / "vllm/bin/python", "-m", "pytest", "-p", "on_vllm", "--rootdir", tests, "-c", "/dev/null"]
    command += ["--confcutdir", tests / "entrypoints"]
    worse, count = {}, 0
    for flags, files in _VLLM_FILES.items():
        named = ("--served-model-name", "thinker", *_VLLM_NAMES)
        with (
            setup.upstream(*flags, *named, VLLM_ENABLE_RESPONSES_API_STORE="1") as upstream,
            proxy_in_process("--no-access-log", "--upstream", upstream) as proxy,
        ):
            paths = [tests / "entrypoints/openai" / name for name in files]

            def run(is_proxied, only, urls=(upstream, proxy), paths=paths):
                given = variables | {"SERVER_URL": urls[is_proxied]}
                return outcomes_of([*command, *paths], given, cwd=tmp_path, only=only)

            found, passing = worse_behind_the_proxy(run, expected)
        worse, count = worse | found, count + passing
    assert set(map(function_of, worse)) == expected
    assert count >= 85, "too few pass on the bare server for this to show much"


def test_llamacpp(live):
    if live != "llamacpp-newest":
        pytest.skip("for the llama.cpp from whose source the tests come")
    folder, expected = installed("source-llamacpp") / "vendor/llama.cpp/tools/server/tests", documented("llama.cpp")
    variables = {"PYTHONPATH": f"{PLUGINS}:{folder}:{ROOT}", "GGUF": model_folder("pieces") / "model.gguf"}
    variables["LLAMA_SERVER_BIN_PATH"] = installed(live) / "bin/llama-server"
    command = [sys.executable, "-m", "pytest", "-p", "on_llamacpp", "-m", "not slow"]
    command += [f"unit/test_{name}.py" for name in _LLAMACPP_FILES]

    def run(is_proxied, only):
        return outcomes_of(command, variables | {"PROXIED": "1" * is_proxied}, cwd=folder, only=only)

    worse, count = worse_behind_the_proxy(run, expected)
    assert set(map(function_of, worse)) == expected
    assert count >= 100, "too few pass on the bare server for this to show much"
