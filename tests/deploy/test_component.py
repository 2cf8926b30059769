"""The component that adds the proxy to a Deployment that exists already."""

import shutil

import pytest
import yaml

from tests.deploy.pods import Pod
from tests.deploy.tools import DEPLOY, output
from tests.support.judge import violations
from tests.support.serving import client_for, in_thread
from tests.support.simulated_sglang import SimulatedSglang
from tests.support.wire import LEGACY

REQUEST = {"prompt": "Hi", "logprobs": 2, "temperature": 0.5, "max_tokens": 2}
_CONFINED = {
    "runAsNonRoot": True,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}


def users_own(name, labels, pod_fields):
    metadata, selector = {"name": name, "labels": labels}, {"app": name}
    server = {"name": "server", "image": "server", "securityContext": _CONFINED}
    template = {"metadata": {"labels": selector}, "spec": {"containers": [server], **pod_fields}}
    specs = {
        ("apps/v1", "Deployment"): {"selector": {"matchLabels": selector}, "template": template},
        ("v1", "Service"): {"selector": selector, "ports": [{"port": 8000}]},
    }
    return [
        {"apiVersion": api, "kind": kind, "metadata": metadata, "spec": spec} for (api, kind), spec in specs.items()
    ]


@pytest.mark.parametrize("pod_fields", [{}, {"volumes": [{"name": "own", "emptyDir": {}}]}], ids=["bare", "a volume"])
def test_the_manuals_overlay_puts_the_proxy_before_the_labelled_server(namespace, node, tmp_path, tiny, pod_fields):
    shutil.copytree(DEPLOY, tmp_path / "deploy")
    (overlay := tmp_path / "mine").mkdir()
    manual = (DEPLOY.parent / "docs/deployment.md").read_text()
    (overlay / "kustomization.yaml").write_text(manual.split("```yaml\n# mine/kustomization.yaml")[1].split("```")[0])
    objects = [*users_own("llm", {"logparity/sidecar": "true"}, pod_fields), *users_own("other", {}, {})]
    (overlay / "server.yaml").write_text(yaml.safe_dump_all(objects))
    built = output("kustomize", "build", overlay).replace("YOUR_REGISTRY/", "")
    namespace.create_secret("logparity", {"upstream-api-key": "key"})
    namespace.kubectl("apply", "--validate=strict", "-f", "-", input=built)

    assert len(namespace.get("deployment", "other")["spec"]["template"]["spec"]["containers"]) == 1
    assert namespace.get("service", "other")["spec"]["ports"][0]["targetPort"] == 8000
    pod = Pod(namespace.create_pod(namespace.get("deployment", "llm")), namespace, node)
    assert list(pod.specs) == ["server", "logparity"]
    assert len(pod.spec["volumes"]) >= 1 + len(pod_fields)
    assert pod.seconds_left_after_drain() > 0

    (port,) = namespace.get("service", "llm")["spec"]["ports"]
    with in_thread(SimulatedSglang(tiny), port=node.ports[8000]), node.running(pod.container("logparity")) as proxy:
        proxy.wait_until(lambda: pod.passes("logparity", "readiness"))
        assert all(pod.passes("logparity", kind) for kind in ("startup", "liveness"))
        with client_for(node.url(pod.port("logparity", port["targetPort"]))) as client:
            assert violations(tiny, REQUEST, client.post(LEGACY, json=REQUEST).text) == {}
