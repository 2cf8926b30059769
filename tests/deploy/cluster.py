"""A real API server on loopback. It validates, defaults and admits objects; nothing runs them."""

import base64
import json
import secrets
import subprocess
from contextlib import contextmanager

from tests.deploy.tools import attempt, certificate, output, wait_for
from tests.support.serving import free_port


class Namespace:
    def __init__(self, home, name):
        self.name = name
        self._variables = {"HOME": str(home), "KUBECONFIG": str(home / "kubeconfig")}

    def kubectl(self, *arguments, run=output, **options):
        flags = ["--namespace", self.name, "--warnings-as-errors"]
        return run("kubectl", *flags, *arguments, variables=self._variables, **options)

    def helm(self, *arguments, run=output, **options):
        return run("helm", "--namespace", self.name, *arguments, variables=self._variables, **options)

    def create(self, *objects, run=output):
        listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        return self.kubectl("create", "--validate=strict", "-f", "-", input=listed, run=run)

    def get(self, kind, name):
        return json.loads(self.kubectl("get", kind, name, "-o", "json"))

    def all(self, kind, *selection):
        return json.loads(self.kubectl("get", kind, *selection, "-o", "json"))["items"]

    def create_secret(self, name, data):
        self.create(core("Secret", name) | {"stringData": data})

    def secret(self, name):
        return {key: base64.b64decode(value).decode() for key, value in self.get("secret", name)["data"].items()}

    def create_pod(self, deployment):
        """The profile only warns of a Deployment. It is enforced on the pods, which a controller would create."""
        name = deployment["metadata"]["name"]
        self.create(pod_of(deployment))
        return self.get("pod", name)

    def selected(self, labels):
        selector = ",".join(f"{label}={value}" for label, value in labels.items())
        return [pod["metadata"]["name"] for pod in self.all("pods", "--selector", selector)]


def core(kind, name, **metadata):
    return {"apiVersion": "v1", "kind": kind, "metadata": metadata | {"name": name}}


def pod_of(deployment):
    template = deployment["spec"]["template"]
    return core("Pod", deployment["metadata"]["name"], **template["metadata"]) | {"spec": template["spec"]}


def restricted_namespace(home, name):
    namespace = Namespace(home, name)
    labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
    namespace.create(core("Namespace", name, labels=labels), core("ServiceAccount", "default"))
    return namespace


@contextmanager
def api_server(home):
    """Writes the kubeconfig and the logs into `home`."""
    authority, public, private = certificate(home)
    token, port = secrets.token_hex(), free_port()
    clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    (home / "tokens").write_text(f"{token},test,test,system:masters\n")
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(authority)}
    config = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (home / "kubeconfig").touch(0o600)
    (home / "kubeconfig").write_text(json.dumps(config))
    etcd = {
        "data-dir": home / "etcd",
        "listen-client-urls": clients,
        "advertise-client-urls": clients,
        "listen-peer-urls": peers,
        "initial-advertise-peer-urls": peers,
        "initial-cluster": f"default={peers}",
    }
    server = {
        "etcd-servers": clients,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "endpoint-reconciler-type": "none",  # the others refuse a loopback address
        "secure-port": port,
        "tls-cert-file": public,
        "tls-private-key-file": private,
        "token-auth-file": home / "tokens",
        "authorization-mode": "RBAC",
        "service-account-issuer": cluster["server"],
        "service-account-key-file": private,
        "service-account-signing-key-file": private,
        "service-cluster-ip-range": "192.0.2.0/24",
    }
    with _daemon("etcd", etcd, home), _daemon("kube-apiserver", server, home) as process:
        default = Namespace(home, "default")
        wait_for(lambda: default.kubectl("get", "--raw", "/readyz", run=attempt).returncode == 0, process)
        yield


@contextmanager
def _daemon(program, flags, home):
    command = [program, *(f"--{flag}={value}" for flag, value in flags.items())]
    with (home / f"{program}.log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            yield process
        finally:
            process.kill()
