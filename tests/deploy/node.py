"""Runs a container's command, environment and probes as local processes. Only addresses and paths change."""

import re
import subprocess
import tempfile
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.deploy.images import PREFIX
from tests.deploy.tools import attempt, wait_for
from tests.support.serving import answers, free_port


@dataclass
class Container:
    command: list
    env: dict
    mounts: dict  # local folders, by their path in the container


class Node:
    def __init__(self, folder, prefix):
        self.prefix = prefix
        self.ports = defaultdict(free_port)
        self._folder = folder

    def url(self, port):
        return f"http://127.0.0.1:{self.ports[port]}"

    def volume(self, name):
        folder = self._folder / "volumes" / name
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def local(self, text, container):
        mounts = container.mounts
        if mounts:
            text = re.sub(rf"(?:^|(?<==))({'|'.join(mounts)})(?=/|$)", lambda path: str(mounts[path[1]]), text)
        return re.sub(r"://[^/:]+:(\d+)", lambda url: f"://127.0.0.1:{self.ports[int(url[1])]}", text)

    def execute(self, command, container):
        return attempt(*(self.local(word, container) for word in command), **self._surroundings(container))

    def answers(self, path, port):
        return answers(self.url(port) + path)

    @contextmanager
    def running(self, container):
        command = [self.local(word, container) for word in container.command]
        with (
            tempfile.NamedTemporaryFile(dir=self._folder) as log,
            subprocess.Popen(command, stdout=log, stderr=log, **self._surroundings(container)) as process,
        ):
            running = Running(process, Path(log.name))
            try:
                yield running
            finally:
                process.terminate()
                print(running.log())  # pytest shows it on a failure

    def _surroundings(self, container):
        env = {name: self.local(value, container) for name, value in container.env.items()}
        if "LOGPARITY_PORT" in env:
            assert env["LOGPARITY_HOST"] == "0.0.0.0", "neither the kubelet nor a client could reach it"
            assert container.env["HOME"] in container.mounts, "the root is read-only"
            env |= {"LOGPARITY_HOST": "127.0.0.1", "LOGPARITY_PORT": str(self.ports[int(env["LOGPARITY_PORT"])])}
            env["TMPDIR"] = str(container.mounts["/tmp"])
        env["PATH"] = env.get("PATH", "$PATH").replace(PREFIX, str(self.prefix)).replace("$PATH", "/usr/bin:/bin")
        # Nothing listens there: the hub is unreachable, unless a test says otherwise.
        env.setdefault("HF_ENDPOINT", self.url("hub"))
        return {"env": env, "cwd": self.volume("working-directory")}


class Running:
    def __init__(self, process, log):
        self.process, self._log = process, log

    def log(self):
        return self._log.read_text()

    def wait_until(self, condition):
        wait_for(condition, self.process)
