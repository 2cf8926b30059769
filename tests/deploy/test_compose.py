import json
import os
import shutil
import sys
from pathlib import Path

from tests.deploy.images import stages
from tests.deploy.node import Container
from tests.deploy.tools import DEPLOY, output
from tests.support.judge import violations
from tests.support.serving import client_for, in_thread
from tests.support.simulated_sglang import SimulatedSglang
from tests.support.wire import LEGACY

REQUEST = {"prompt": "Hi", "logprobs": 2, "temperature": 0.5, "max_tokens": 3}


def services(**variables):
    command = ["docker-compose", "-f", DEPLOY / "compose.yaml", "--profile", "engine", "config", "--format", "json"]
    return json.loads(output(*command, variables=variables))["services"]


def container_of(service, node):
    image = stages()[service["build"]["target"]]
    env = {name: value for name, value in service["environment"].items() if value is not None}
    paths = service["tmpfs"] + [volume["target"] for volume in service.get("volumes", ())]
    return Container([*image.entrypoint, *image.cmd], image.env | env, {path: node.volume(path[1:]) for path in paths})


def is_healthy(container, node):
    return node.execute(stages()["proxy"].healthcheck, container).returncode == 0


def published(service, node):
    (port,) = service["ports"]
    assert port["host_ip"] == "127.0.0.1"
    return node.url(port["target"])


def test_the_proxy_is_healthy_once_its_server_is(node, tiny):
    found = services(LOGPARITY_API_KEY="ours")
    service, server = found["logparity"], found["vllm"]
    container, url = container_of(service, node), published(service, node)
    assert service["depends_on"]["vllm"]["condition"] == "service_healthy"
    with node.running(container) as proxy, client_for(url) as client:
        proxy.wait_until(lambda: node.answers("/healthz", 8080))
        assert not is_healthy(container, node)
        with in_thread(SimulatedSglang(tiny), port=node.ports[int(server["command"][-1])]):
            proxy.wait_until(lambda: is_healthy(container, node))
            assert client.post(LEGACY, json=REQUEST).status_code == 401
            reply = client.post(LEGACY, json=REQUEST, headers={"authorization": "Bearer ours"})
            assert violations(tiny, REQUEST, reply.text) == {}


def test_the_engine_serves_the_model_that_is_named(node, tiny):
    service = services(MODEL="/cache/tiny")["engine"]
    container = container_of(service, node)
    shutil.copytree(tiny.name, node.volume("cache") / "tiny")
    # The CUDA build is too large for a test, so this environment's torch stands in.
    node.prefix = Path(sys.executable).parents[1]
    container.env["PYTHONPATH"] = os.environ.get("PYTHONPATH", "")
    with node.running(container) as engine, client_for(published(service, node)) as client:
        engine.wait_until(lambda: is_healthy(container, node))
        assert violations(tiny, REQUEST, client.post(LEGACY, json=REQUEST).text) == {}
