"""The library, installed outside the checkout: without torch before a bare server, and with it on the engine."""

import re
import sys

import pytest

import logparity
from tests.command.test_install import run, succeed
from tests.support.first_lines import assert_the_first_lines_give_the_truth
from tests.support.serving import ROOT, SERVERS, client_for


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_first_lines(source, target, upstream, oracle, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    extra = "" if upstream else "[engine]"
    folder = SERVERS / ("installed-base" if upstream else "installed-engine")  # kept, for its dependencies
    succeed(sys.executable, "-m", "venv", folder)
    package = f"git+file://localhost{ROOT}"  # after a name, pip wants a host
    if source == "wheel":
        succeed(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT)
        package = next(tmp_path.glob("*.whl")).as_uri()
    succeed(folder / "bin/pip", "uninstall", "-y", "logparity")
    pins = ("-c", ROOT / "constraints.txt") if extra else ()  # for the CPU's build of torch
    succeed(folder / "bin/pip", "install", "--no-compile", *pins, f"logparity{extra} @ {package}")
    assert bool(run(folder / "bin/python", "-c", "import torch").returncode) == bool(upstream)
    error = assert_the_first_lines_give_the_truth(folder / "bin/python", upstream or target.model, oracle, tmp_path)
    print(f"\n{target.name} from {source}: largest error {error:.1e}")


def test_the_readmes_wrong_number(target, upstream, oracle):
    if target.name != "sglang":
        pytest.skip("it is SGLang's")
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    asked = {"model": target.model, "messages": messages, "temperature": 0.5, "logprobs": True, "top_logprobs": 3}
    found = []
    with client_for(upstream) as bare, logparity.Client(upstream) as client:
        for http, root in ((bare, "/v1"), (client.for_openai()["http_client"], client.for_openai()["base_url"])):
            reply = http.post(f"{root}/chat/completions", json=asked | {"max_tokens": 1}).json()
            listed = reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
            found += [one["logprob"] for one in listed if one["token"] == "Paris"]
    found.append(float(oracle.logprobs(oracle.encode_chat({"messages": messages}))[-1][oracle.encode("Paris")[0]]))
    assert [f"{value:.2f}" for value in found] == re.findall(r"\| \*\*(\S+)\*\* \|", (ROOT / "README.md").read_text())
