"""Installed outside the checkout, without the engine."""

import subprocess
import sys

import pytest

from tests.support.first_lines import assert_the_first_lines_give_the_truth
from tests.support.judge import violations
from tests.support.serving import ROOT, client_for, free_port, in_process, in_thread
from tests.support.simulated_sglang import SimulatedSglang
from tests.support.wire import LEGACY


def run(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)


def succeed(*command):
    result = run(*command)
    assert result.returncode == 0, result.stderr[-2000:]


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    succeed(sys.executable, "-m", "venv", folder)
    return folder / "bin"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_serves_without_torch(source, environment, tiny, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    if source == "wheel":
        succeed(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
        (package,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this copy is not a git checkout")
    succeed(environment / "pip", "uninstall", "-y", "logparity")
    succeed(environment / "pip", "install", "--no-compile", package)

    assert "No module named 'torch'" in run(environment / "python", "-c", "import torch", cwd=tmp_path).stderr
    engine = run(environment / "logparity", "serve", cwd=tmp_path)
    assert (engine.returncode, "[engine]" in engine.stderr) == (2, True)

    port, request = free_port(), {"prompt": "Hi", "logprobs": 2, "temperature": 0.5, "max_tokens": 3}
    url = f"http://127.0.0.1:{port}"
    with in_thread(SimulatedSglang(tiny)) as upstream:
        command = [environment / "logparity", "serve", "--upstream", upstream, "--port", port]
        assert_the_first_lines_give_the_truth(environment / "python", upstream, tiny, tmp_path)
        with in_process(command, f"{url}/readyz", cwd=tmp_path), client_for(url) as proxy:
            assert violations(tiny, request, proxy.post(LEGACY, json=request).text) == {}
