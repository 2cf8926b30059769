"""Runs the command-line tools."""

import os
import subprocess
import time

import trustme

from tests.support.serving import ROOT, wait_until

DEPLOY = ROOT / "deploy"
NEEDED = ("docker-compose", "etcd", "hadolint", "helm", "kube-apiserver", "kubectl", "kustomize", "promtool")


def attempt(*command, variables=None, **options):
    """The environment is bare, so that no tool finds the developer's own cluster or settings."""
    options.setdefault("env", {"PATH": os.environ["PATH"]} | (variables or {}))
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300, **options)


def output(*command, **options):
    result = attempt(*command, **options)
    assert result.returncode == 0, f"{command}: {result.stdout[-3000:]}{result.stderr[-3000:]}"
    return result.stdout


def wait_for(condition, process):
    """It asks seldom, since asking starts a process or a client and would slow the one that we wait for."""

    def holds():
        time.sleep(0.25)
        assert process.poll() is None, f"{process.args[0]} ended with status {process.returncode}"
        return condition()

    wait_until(holds, 90)


def certificate(folder):
    """The files of an authority, of its certificate for loopback, and of that one's key."""
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    files = [folder / name for name in ("ca.crt", "tls.crt", "tls.key")]
    for pem, file in zip((authority.cert_pem, *issued.cert_chain_pems, issued.private_key_pem), files, strict=True):
        pem.write_to_path(file)
    return files
