"""The Kustomize examples."""

import json
import os
import shutil
from pathlib import Path

import pytest
import yaml
from huggingface_hub.utils import filter_repo_objects

from tests.deploy.cluster import pod_of
from tests.deploy.pods import Pod
from tests.deploy.servers import flags_of, stand_in
from tests.deploy.tools import DEPLOY, attempt, output
from tests.support.judge import violations
from tests.support.serving import in_thread
from tests.support.wire import CHAT, LEGACY

BACKENDS = ["vllm", "sglang", "tgi"]
KEYS = {"api-key": "key-of-callers", "upstream-api-key": "key-of-server"}
# One token: TGI takes only text, and no text may spell what a random model goes on to write.
REQUEST = {"model": "smollm2", "prompt": "Hi", "logprobs": 8, "echo": True, "temperature": 0.5, "max_tokens": 1}
WITH_ONNX = "sentence-transformers/all-MiniLM-L6-v2"  # small, and with copies of its weights that are not wanted


def apply(folder, namespace):
    namespace.create_secret("logparity", KEYS)
    namespace.kubectl("apply", "--validate=strict", "-f", "-", input=output("kustomize", "build", folder))
    (deployment,) = namespace.all("deployments")
    return deployment


@pytest.fixture
def pod(backend, namespace, node):
    return Pod(namespace.create_pod(apply(DEPLOY / "kustomize" / backend, namespace)), namespace, node)


def model_folder(pod):
    proxy = pod.container("logparity")
    return Path(pod.node.local(proxy.env["LOGPARITY_TOKENIZER"], proxy))


def serving(app, pod):
    return in_thread(app, port=pod.node.ports[int(flags_of(pod.container("server"))["port"])])


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_server_starts_before_the_proxy_and_stops_after_it(pod, namespace):
    order = [(spec["name"], spec.get("restartPolicy")) for spec in pod.specs.values()]
    assert order == [("download", None), ("server", "Always"), ("logparity", None)]
    assert pod.seconds_left_after_drain() >= 10

    server, proxy = pod.container("server"), pod.container("logparity")
    flags = flags_of(server)
    assert flags.get("host", flags.get("hostname")) == "127.0.0.1"
    model = flags.get("model-path") or flags.get("model-id") or server.command[2]
    model = str(Path(pod.specs["server"].get("workingDir", "/"), model))
    assert pod.node.local(model, server) == pod.node.local(proxy.env["LOGPARITY_TOKENIZER"], proxy)

    (service,), (policy,) = namespace.all("services"), namespace.all("networkpolicies")
    assert namespace.selected(service["spec"]["selector"]) == [service["metadata"]["name"]]
    assert namespace.selected(policy["spec"]["podSelector"]["matchLabels"]) == [service["metadata"]["name"]]
    assert policy["spec"]["ingress"] == [{"ports": [{"port": pod.port("logparity", "http"), "protocol": "TCP"}]}]


def test_the_profile_is_enforced(namespace):
    bad = pod_of(apply(DEPLOY / "kustomize/vllm", namespace))
    bad["spec"]["initContainers"][1]["securityContext"]["allowPrivilegeEscalation"] = True
    result = namespace.create(bad, run=attempt)
    assert (result.returncode, namespace.all("pods")) == (1, [])
    assert 'is forbidden: violates PodSecurity "restricted:latest"' in result.stderr


@pytest.mark.parametrize("backend", BACKENDS)
def test_it_becomes_ready_from_a_folder_with_no_hub_an_alias_and_a_key(backend, pod, namespace, tiny):
    shutil.copytree(tiny.name, model_folder(pod))
    (service,) = namespace.all("services")
    with pod.node.running(pod.container("logparity")) as proxy:
        proxy.wait_until(lambda: pod.passes("logparity", "startup"))
        assert (pod.passes("logparity", "liveness"), pod.passes("logparity", "readiness")) == (True, False)
        assert not pod.passes("server", "startup")

        with serving(stand_in(backend, pod.container("server"), tiny), pod):
            assert all(pod.passes("server", kind) for kind in ("startup", "liveness", "readiness"))
            proxy.wait_until(lambda: pod.passes("logparity", "readiness"))
            with pod.client(service, KEYS["api-key"]) as client:
                reply = client.post(LEGACY, json=REQUEST)
                assert reply.status_code == 200, reply.text
                assert violations(tiny, REQUEST, reply.text) == {}
            with pod.client(service, KEYS["upstream-api-key"]) as client:
                assert client.post(LEGACY, json=REQUEST).status_code == 401
        assert {type(json.loads(line)) for line in proxy.log().splitlines()} == {dict}


@pytest.mark.parametrize("backend", ["sglang"])
def test_without_the_folder_it_serves_plain_text_and_names_the_remedy(backend, pod, namespace, tiny):
    with (
        serving(stand_in(backend, pod.container("server"), tiny), pod),
        pod.node.running(pod.container("logparity")) as proxy,
        pod.client(*namespace.all("services"), KEYS["api-key"]) as client,
    ):
        proxy.wait_until(lambda: pod.passes("logparity", "readiness"))
        plain = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
        assert client.post(CHAT, json=plain).status_code == 200
        assert "--tokenizer" in client.post(LEGACY, json=REQUEST).json()["error"]["message"]


@pytest.mark.parametrize("backend", ["sglang"])
def test_a_stream_outlives_sigterm(backend, pod, namespace, tiny):
    shutil.copytree(tiny.name, model_folder(pod))
    server = stand_in(backend, pod.container("server"), tiny)
    request = {"prompt": "Hi", "logprobs": 1, "max_tokens": 20, "ignore_eos": True, "stream": True}
    with (
        serving(server, pod),
        pod.node.running(pod.container("logparity")) as proxy,
        pod.client(*namespace.all("services"), KEYS["api-key"]) as client,
    ):
        proxy.wait_until(lambda: pod.passes("logparity", "readiness"))
        server.pause, server.generated = 0.1, 0
        with client.stream("POST", LEGACY, json=request) as reply:
            chunks = reply.iter_text()
            first = next(chunks)
            proxy.process.terminate()
            assert server.generated < request["max_tokens"]
            assert violations(tiny, request, first + "".join(chunks)) == {}
        assert proxy.process.wait(20) == 0


@pytest.mark.parametrize("backend", ["vllm"])
def test_the_download_fills_the_shared_folder(pod):
    download = pod.container("download")
    download.command[download.command.index(download.env["MODEL"])] = WITH_ONNX
    download.env |= {name: value for name, value in os.environ.items() if name.startswith(("HF_HUB_DISABLE", "SSL_"))}
    download.env["HF_ENDPOINT"] = os.environ.get("HF_ENDPOINT", "https://huggingface.co")
    result = pod.node.execute(download.command, download)
    assert result.returncode == 0, result.stderr
    names = {file.name for file in model_folder(pod).iterdir()}
    assert names >= {"config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"}
    assert "onnx" not in names


def test_the_download_takes_a_models_code_and_no_second_copy_of_its_weights():
    pod = yaml.safe_load((DEPLOY / "kustomize/base/deployment.yaml").read_text())["spec"]["template"]["spec"]
    options = [argument.split("=", 1) for argument in pod["initContainers"][0]["args"][1:]]
    included, excluded = ([value for name, value in options if name == flag] for flag in ("--include", "--exclude"))
    wanted = ["model-00001-of-00002.safetensors", "model.safetensors.index.json", "tiktoken.model", "tokenization.py"]
    listed = [*wanted, "original/model.safetensors", "metal/model.bin"]
    assert list(filter_repo_objects(listed, allow_patterns=included, ignore_patterns=excluded)) == wanted


def test_the_manuals_overlay_reads_a_claim_and_downloads_nothing(namespace, node, tmp_path):
    shutil.copytree(DEPLOY, tmp_path / "deploy")
    overlay = tmp_path / "production"
    overlay.mkdir()
    manual = (DEPLOY.parent / "docs/deployment.md").read_text()
    (overlay / "kustomization.yaml").write_text(
        manual.split("```yaml\n# production/kustomization.yaml")[1].split("```")[0]
    )
    pod = Pod(namespace.create_pod(apply(overlay, namespace)), namespace, node)
    assert list(pod.specs) == ["server", "logparity"]
    assert pod.specs["server"]["resources"]["limits"] == {"nvidia.com/gpu": "2"}
    assert "--served-model-name=chat" in pod.container("server").command
    assert pod.spec["volumes"][0]["persistentVolumeClaim"] == {"claimName": "models", "readOnly": True}
