"""The Helm chart."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from starlette.responses import PlainTextResponse

from tests.deploy.pods import Pod
from tests.deploy.servers import Aliased
from tests.deploy.tools import DEPLOY, attempt, certificate, output
from tests.launches.gateway import nginx_with
from tests.support.serving import client_for, in_thread

CHART = DEPLOY / "helm/logparity"
UPSTREAM = {"url": "http://sglang:30000"}
KEYED = UPSTREAM | {"apiKeySecret": {"name": "keys"}}
TOKENIZER = {"volume": {"persistentVolumeClaim": {"claimName": "models"}}, "folder": "tiny"}
FORWARDING = {"upstream": KEYED, "tokenizer": TOKENIZER, "test": {"args": ["--only", "V1.top-p"]}}
EVERYTHING = {
    "image": {"pullSecrets": ["registry"]},
    "upstream": KEYED | {"url": "https://sglang:30000", "model": "alias", "caSecret": {"name": "keys", "key": "ca"}},
    "apiKeySecret": {"name": "keys"},
    "tokenizer": TOKENIZER | {"hubTokenSecret": {"name": "keys"}},
    "workers": 2,
    "drainSeconds": 120,
    "extraEnv": [{"name": "LOGPARITY_MAX_IN_FLIGHT", "value": "256"}],
    "service": {"port": 80},
    "autoscaling": {"requestsInFlight": 200},
    "disruptionBudget": {"maxUnavailable": "25%"},
    "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
    "podAnnotations": {"note": "1"},
    "nodeSelector": {"kubernetes.io/os": "linux"},
    "tolerations": [{"key": "spot", "operator": "Exists"}],
    "affinity": {"nodeAffinity": {}},
}


def install(namespace, values, release="logparity"):
    """Returns the proxy's pod and the test's."""
    namespace.helm("install", release, CHART, "--values", "-", input=json.dumps(values))
    # Helm lets unknown fields and warnings pass.
    namespace.kubectl(
        "replace", "--dry-run=server", "--validate=strict", "-f", "-", input=namespace.helm("get", "manifest", release)
    )
    (deployment,) = namespace.all("deployments")
    hook = yaml.safe_load(namespace.helm("get", "hooks", release))
    assert hook["metadata"]["annotations"] == {"helm.sh/hook": "test"}
    namespace.create(hook)
    return namespace.create_pod(deployment), namespace.get("pod", hook["metadata"]["name"])


def test_helm_lints_it():
    assert "0 chart(s) failed" in output("helm", "lint", "--strict", CHART, "--set", f"upstream.url={UPSTREAM['url']}")


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"upstream": {}}, "upstream/url"),
        ({"upstream": {"url": "sglang:30000"}}, "upstream/url"),
        ({"upstream": {"url": "http://user:key@sglang"}}, "upstream/url"),
        ({"apiKey": "in the clear"}, "apiKey"),
        ({"workers": 0}, "workers"),
        ({"disruptionBudget": {"maxUnavailable": 0}}, "maxUnavailable"),
        ({"tokenizer": TOKENIZER | {"name": "gpt2"}}, "not both"),
        ({"tokenizer": {"folder": "tiny"}}, "needs tokenizer.volume"),
        ({"trajectories": {"enabled": True}}, "trajectories.ingress.host"),
        ({"trajectories": {"enabled": True, "routing": "own"}, "apiKeySecret": {"name": "a"}}, "trainerKeySecret"),
    ],
)
def test_a_bad_value_is_named(values, named):
    given = json.dumps({"upstream": UPSTREAM} | values)
    result = attempt("helm", "template", CHART, "--values", "-", input=given)
    assert (result.returncode, named in result.stderr) == (1, True), result.stderr


@pytest.mark.parametrize(
    ("values", "memory"),
    [
        ({}, ("512Mi", "1024Mi")),
        ({"workers": 3}, ("1536Mi", "3072Mi")),
        ({"workers": 3, "resources": {"limits": {"memory": "1Gi"}}}, (None, "1Gi")),
        ({"workers": 3, "resources": {"requests": {"memory": "4Gi"}}}, ("4Gi", None)),
    ],
)
def test_each_worker_has_memory_to_load_a_tokenizer(values, memory):
    given = json.dumps({"upstream": UPSTREAM} | values)
    rendered = output(
        "helm", "template", CHART, "--show-only", "templates/deployment.yaml", "--values", "-", input=given
    )
    resources = yaml.safe_load(rendered)["spec"]["template"]["spec"]["containers"][0]["resources"]
    assert tuple(resources.get(kind, {}).get("memory") for kind in ("requests", "limits")) == memory
    assert resources["requests"]["cpu"] == "500m"


def test_the_defaults_scale_and_guard_the_proxies_alone(namespace):
    proxy, _ = install(namespace, {"upstream": UPSTREAM}, release="n" * 53)
    name = proxy["metadata"]["name"]
    assert namespace.selected(namespace.get("service", name)["spec"]["selector"]) == [name]
    assert namespace.selected(namespace.get("pdb", name)["spec"]["selector"]["matchLabels"]) == [name]
    assert namespace.get("hpa", name)["spec"]["scaleTargetRef"]["name"] == name
    # A count in the manifest would undo the autoscaler's work at each upgrade.
    assert "replicas:" not in namespace.helm("get", "manifest", "n" * 53)


def test_a_fixed_count_needs_no_autoscaler(namespace):
    off = {"enabled": False}
    values = {"replicas": 3, "autoscaling": off, "disruptionBudget": off, "tokenizer": {"name": "gpt2"}}
    proxy, _ = install(namespace, {"upstream": UPSTREAM} | values)
    assert (namespace.get("deployment", "logparity")["spec"]["replicas"], namespace.all("hpa,pdb")) == (3, [])
    assert {"name": "LOGPARITY_TOKENIZER", "value": "gpt2"} in proxy["spec"]["containers"][0]["env"]


@pytest.mark.parametrize("values", [FORWARDING, EVERYTHING], ids=["forwarding", "everything"])
def test_a_replica_becomes_ready_and_passes_the_charts_test(values, namespace, node, tiny, tmp_path):
    authority, public, private = certificate(tmp_path)
    keys = {"api-key": "ours", "upstream-api-key": "theirs", "hf-token": "unused", "ca": authority.read_text()}
    namespace.create_secret("keys", keys)
    shutil.copytree(tiny.name, node.volume("models") / "tiny")
    tls = {}
    if values is EVERYTHING:
        tls = {"ssl_certfile": public, "ssl_keyfile": private}
        namespace.kubectl("apply", "-f", Path(__file__).with_name("servicemonitor-crd.yaml"))
        namespace.kubectl("wait", "--for=condition=Established", "crd", "--all")
    pod, test = (Pod(one, namespace, node) for one in install(namespace, values))
    assert pod.seconds_left_after_drain() >= 5

    service, check = namespace.get("service", "logparity"), test.container("check")
    (port,) = service["spec"]["ports"]
    assert f"http://logparity:{port['port']}" in check.command
    node.ports[port["port"]] = node.ports[pod.port("logparity", port["targetPort"])]
    with node.running(pod.container("logparity")) as proxy:
        proxy.wait_until(lambda: pod.passes("logparity", "startup"))
        assert (pod.passes("logparity", "liveness"), pod.passes("logparity", "readiness")) == (True, False)
        with in_thread(Aliased(tiny, "alias", "theirs"), port=node.ports[30000], **tls):
            proxy.wait_until(lambda: pod.passes("logparity", "readiness"))
            # A probe reaches one worker, and another may still be a moment behind.
            proxy.wait_until(lambda: proxy.log().count("Ready: ") == values.get("workers", 1))
            result = node.execute(check.command, check)
            assert result.returncode == 0, result.stdout + result.stderr
            if values is EVERYTHING:
                assert_is_monitored(pod, service, namespace)


def assert_is_monitored(pod, service, namespace):
    monitor = namespace.get("servicemonitor", "logparity")
    (endpoint,) = monitor["spec"]["endpoints"]
    assert monitor["metadata"]["labels"]["release"] == "prometheus"
    assert monitor["spec"]["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert endpoint["port"] == service["spec"]["ports"][0]["name"]
    scaled_by = namespace.get("hpa", "logparity")["spec"]["metrics"][1]["pods"]["metric"]["name"]
    with pod.client(service) as prometheus:
        assert f"# TYPE {scaled_by} gauge" in prometheus.get(endpoint["path"]).text


TRAJECTORIES = {"enabled": True, "ingress": {"host": "agents.example"}, "trainerKeySecret": {"name": "keys"}}


def test_each_replica_keeps_its_trajectories_on_a_volume_of_its_own(namespace):
    values = {"upstream": UPSTREAM, "apiKeySecret": {"name": "keys"}, "trajectories": TRAJECTORIES}
    namespace.helm("install", "logparity", CHART, "--values", "-", input=json.dumps(values))
    manifest = namespace.helm("get", "manifest", "logparity")
    namespace.kubectl("replace", "--dry-run=server", "--validate=strict", "-f", "-", input=manifest)
    assert namespace.all("deployments,hpa") == []
    spec = namespace.get("statefulset", "logparity")["spec"]
    (container,), (claim,) = spec["template"]["spec"]["containers"], spec["volumeClaimTemplates"]
    (mount,) = (one for one in container["volumeMounts"] if one["name"] == claim["metadata"]["name"])
    variables = {one["name"]: one.get("value") for one in container["env"]}
    assert variables["LOGPARITY_TRAJECTORIES"].startswith(mount["mountPath"] + "/")
    assert (spec["replicas"], "LOGPARITY_TRAINER_KEY" in variables) == (2, True)
    assert spec["template"]["spec"]["securityContext"]["fsGroup"] == 10001
    assert namespace.get("service", spec["serviceName"])["spec"]["clusterIP"] == "None"


def test_the_ingress_sends_a_trajectory_to_one_replica(tmp_path):
    """Plain nginx gets the Ingress's paths and its key, since no controller runs here."""
    given = json.dumps({"upstream": UPSTREAM, "trajectories": TRAJECTORIES})
    documents = yaml.safe_load_all(output("helm", "template", CHART, "--values", "-", input=given))
    (ingress,) = (document for document in documents if document and document["kind"] == "Ingress")
    key = ingress["metadata"]["annotations"]["nginx.ingress.kubernetes.io/upstream-hash-by"]
    paths = [rule["path"] for rule in ingress["spec"]["rules"][0]["http"]["paths"]]
    with in_thread(PlainTextResponse("a")) as a, in_thread(PlainTextResponse("b")) as b:
        servers = "".join(f"server {url.removeprefix('http://')};" for url in (a, b))
        locations = "".join(f'location ~* "^{path}" {{ proxy_pass http://pods; }}' for path in paths)
        with (
            nginx_with(locations, tmp_path, f"upstream pods {{ hash {key} consistent; {servers} }}") as url,
            client_for(url) as client,
        ):

            def replicas_of(name):
                routes = ("/v1/chat/completions", "/v1/messages", "/samples", "")
                by_header = client.get("/v1/responses", headers={"x-logparity-trajectory": name}).text
                return frozenset([by_header, *(client.get(f"/trajectories/{name}{route}").text for route in routes)])

            assert {replicas_of(f"episode-{number}") for number in range(30)} == {frozenset("a"), frozenset("b")}
