"""Reads a pod as the kubelet does: variables, Secrets, volumes and probes."""

import re
from functools import cache

from tests.deploy.images import Stage, stages
from tests.deploy.node import Container
from tests.support.serving import client_for

IMAGE = "logparity:0.1.0"


class Pod:
    def __init__(self, pod, namespace, node):
        self.spec, self.node = pod["spec"], node
        self._get, self._secret = cache(namespace.get), cache(namespace.secret)
        self.specs = {one["name"]: one for one in self.spec.get("initContainers", []) + self.spec["containers"]}

    def container(self, name):
        spec = self.specs[name]
        image = stages()["proxy"] if spec["image"] == IMAGE else Stage()
        env = self._variables(spec)
        arguments = spec.get("args", () if "command" in spec else image.cmd)
        command = [_expand(word, env) for word in (*spec.get("command", image.entrypoint), *arguments)]
        mounts = {mount["mountPath"]: self._volume(mount["name"]) for mount in spec["volumeMounts"]}
        return Container(command, image.env | env, mounts)

    def port(self, container, name):
        (number,) = (port["containerPort"] for port in self.specs[container]["ports"] if port["name"] == name)
        return number

    def passes(self, name, kind):
        probe = self.specs[name][f"{kind}Probe"]
        if "exec" in probe:
            return self.node.execute(probe["exec"]["command"], Container([], {}, {})).returncode == 0
        return self.node.answers(probe["httpGet"]["path"], self.port(name, probe["httpGet"]["port"]))

    def client(self, service, key=None):
        """Reaches the proxy through the port that the Service names."""
        (port,) = service["spec"]["ports"]
        url = self.node.url(self.port("logparity", port["targetPort"]))
        return client_for(url, headers={"authorization": f"Bearer {key}"} if key else {})

    def seconds_left_after_drain(self):
        pause = self.specs["logparity"]["lifecycle"]["preStop"]["sleep"]["seconds"]
        drain = float(self.container("logparity").env["LOGPARITY_DRAIN_TIMEOUT"])
        return self.spec["terminationGracePeriodSeconds"] - pause - drain

    def _variables(self, spec):
        env = {}
        for source in spec.get("envFrom", ()):
            env |= self._get("configmap", source["configMapRef"]["name"])["data"]
        for variable in spec.get("env", ()):
            if "valueFrom" not in variable:
                env[variable["name"]] = _expand(variable["value"], env)
                continue
            source = variable["valueFrom"]["secretKeyRef"]
            secret = self._secret(source["name"])
            if source["key"] in secret or not source.get("optional"):
                env[variable["name"]] = secret[source["key"]]
        return env

    def _volume(self, name):
        (volume,) = (volume for volume in self.spec["volumes"] if volume["name"] == name)
        folder = self.node.volume(volume.get("persistentVolumeClaim", {}).get("claimName", name))
        if source := volume.get("secret"):
            for item in source["items"]:
                (folder / item["path"]).write_text(self._secret(source["secretName"])[item["key"]])
        return folder


def _expand(text, env):
    return re.sub(r"\$\((\w+)\)", lambda reference: env[reference[1]], text)
