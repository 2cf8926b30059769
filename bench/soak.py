"""`python -m bench.soak [MINUTES]`: the proxy before nginx and three mock replicas, while all goes wrong behind it.

Every request is sent twice at once: through the proxy, and straight to nginx. It needs Linux and nginx.
"""

import asyncio
import itertools
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import aiohttp

from bench.memory import megabytes
from tests.resilience.asking import PLAIN_CHAT, TEMPERED
from tests.support.mock_vllm import NAME, save_tokenizer, true_value
from tests.support.serving import ROOT, answers, client_for, free_port, in_process, serve_command, wait_until
from tests.support.wire import CHAT, LEGACY, reply_of

RATE = 20  # requests a second, on each path
LONGER = TEMPERED | {"max_tokens": 8}
LOAD = [(LEGACY, LONGER), (LEGACY, LONGER | {"stream": True}), (CHAT, PLAIN_CHAT)]
_NGINX = """daemon off; pid {folder}/pid; error_log {folder}/errors; events {{}}
http {{
  access_log off; client_body_temp_path {folder}; proxy_temp_path {folder};
  fastcgi_temp_path {folder}; uwsgi_temp_path {folder}; scgi_temp_path {folder};
  upstream replicas {{ random; {servers} }}
  server {{
    listen 127.0.0.1:{port};
    location / {{ proxy_pass http://replicas; proxy_http_version 1.1; proxy_buffering off; }}
  }}
}}"""


class Cluster:
    def __init__(self, folder: str, stack: ExitStack) -> None:
        self.port, self.is_processed = free_port(), False
        self.flag_changes: list[float] = []  # when the first replica with the other flag took traffic
        self.events: Counter[str] = Counter()
        self._folder = folder
        self._replicas: dict[int, subprocess.Popen] = {}
        stack.callback(self._end_replicas)
        for _ in range(3):
            self._start(free_port())
        self._configure()
        command = ["nginx", "-c", Path(folder, "nginx.conf")]
        self._nginx = stack.enter_context(in_process(command, f"http://127.0.0.1:{self.port}/health"))

    def reload(self) -> None:
        self._configure()
        self._nginx.send_signal(signal.SIGHUP)

    def roll(self) -> None:
        """As Kubernetes does: add one, take one out of the rotation, let it drain, stop it."""
        for number, old in enumerate(list(self._replicas)):
            self._start(free_port())
            leaving = self._replicas.pop(old)
            self.reload()
            if number == 0 and len(self.flag_changes) < self.events["change_flags"]:
                self.flag_changes.append(time.monotonic())
            time.sleep(12)  # longer than the window, so that the fleet is mixed throughout it
            leaving.terminate()
            leaving.wait()

    def change_flags(self) -> None:
        self.is_processed = not self.is_processed
        self.roll()

    def kill(self) -> None:
        port = random.choice(list(self._replicas))
        self._replicas[port].kill()
        self._replicas[port].wait()
        time.sleep(3)
        self._start(port)

    def shed_with_429(self) -> None:
        self._shed({429: 0.2})

    def shed_with_503(self) -> None:
        self._shed({503: 0.2})

    def _shed(self, shares: dict[int, float]) -> None:
        for sheds in (shares, {}):
            for port in self._replicas:
                with client_for(f"http://127.0.0.1:{port}") as replica:
                    replica.post("/mock", json={"sheds": sheds})
            time.sleep(12 if sheds else 0)

    def _start(self, port: int) -> None:
        flags = ["processed"] if self.is_processed else []
        command = [sys.executable, "-m", "tests.support.mock_vllm", str(port), *flags]
        self._replicas[port] = subprocess.Popen(command, cwd=ROOT)
        wait_until(lambda: answers(f"http://127.0.0.1:{port}/health"), 60)
        with client_for(f"http://127.0.0.1:{port}") as replica:
            replica.post("/mock", json={"pause": 0.03})

    def _configure(self) -> None:
        servers = " ".join(f"server 127.0.0.1:{port};" for port in self._replicas)
        Path(self._folder, "nginx.conf").write_text(_NGINX.format(folder=self._folder, port=self.port, servers=servers))

    def _end_replicas(self) -> None:
        for replica in self._replicas.values():
            replica.kill()
            replica.wait()


def upset(cluster: Cluster, until: float) -> None:
    """Twice as many changes of flags as plain updates, since only every other one makes values wrong."""
    events = ["change_flags", "reload", "kill", "shed_with_429", "change_flags", "shed_with_503", "kill", "roll"]
    for event in itertools.cycle(events):
        time.sleep(random.uniform(4, 10))
        if time.monotonic() > until:
            return
        cluster.events[event] += 1
        getattr(cluster, event)()


class Tally:
    def __init__(self) -> None:
        self.outcomes: dict[str, Counter[str]] = {"bare": Counter(), "proxy": Counter()}
        self.wrong_at: list[float] = []

    async def ask(self, session: aiohttp.ClientSession, way: str, url: str, asked: dict) -> None:
        try:
            async with session.post(url, json=asked | {"model": NAME}) as response:
                text, outcome = await response.text(), str(response.status)
        except (aiohttp.ClientError, TimeoutError):
            text, outcome = "", "dropped"
        if outcome == "200" and asked.get("stream") and "[DONE]" not in text:
            outcome = "cut"
        self.outcomes[way][outcome] += 1
        if (way, outcome) == ("proxy", "200") and "logprobs" in asked:
            values = reply_of(asked, text)["choices"][0]["logprobs"]["token_logprobs"]
            if len(values) != asked["max_tokens"] or any(abs(value - true_value()) > 1e-6 for value in values):
                self.wrong_at.append(time.monotonic())

    def failed_percent(self, way: str) -> float:
        return 100 * (1 - self.outcomes[way]["200"] / self.outcomes[way].total())


async def soak(cluster: Cluster, proxy: str, process: int, minutes: float) -> None:
    tally, sizes, unready = Tally(), [], 0
    started = time.monotonic()
    upsetting = asyncio.create_task(asyncio.to_thread(upset, cluster, started + 60 * minutes))
    ways = {"bare": f"http://127.0.0.1:{cluster.port}", "proxy": proxy}
    connector, timeout = aiohttp.TCPConnector(limit=0, force_close=True), aiohttp.ClientTimeout(total=30)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session, asyncio.TaskGroup() as requests:
        for number, (path, asked) in enumerate(itertools.cycle(LOAD)):
            if upsetting.done():
                break
            for way, url in ways.items():
                requests.create_task(tally.ask(session, way, url + path, asked))
            if number % RATE == 0:
                async with session.get(f"{proxy}/readyz") as response:
                    unready += response.status != 200
            if number % (60 * RATE) == 0:
                sizes.append(round(megabytes("VmRSS", process)))
            await asyncio.sleep(started + (number + 1) / RATE - time.monotonic())
    await upsetting

    print(f"{(time.monotonic() - started) / 60:.1f} minutes: {dict(cluster.events)}")
    for way, outcomes in tally.outcomes.items():
        print(f"{way:<6}{tally.failed_percent(way):6.2f}% of {outcomes.total()} failed: {dict(outcomes)}")
    spans = itertools.pairwise([started, *cluster.flag_changes, time.monotonic()])
    windows = [max((at - start for at in tally.wrong_at if start <= at < end), default=0) for start, end in spans]
    print(f"{len(tally.wrong_at)} wrong replies. Seconds to the last one after each change of flags:")
    print([round(window, 1) for window in windows[1:]], f"and {windows[0]} before the first")
    print(f"Unready in {unready} checks, of one a second. MB each minute: {sizes}")


def main(minutes: str = "30") -> None:
    random.seed(0)
    with ExitStack() as stack:
        folder, port = stack.enter_context(tempfile.TemporaryDirectory()), free_port()
        cluster, proxy = Cluster(folder, stack), f"http://127.0.0.1:{port}"
        options = ["--upstream", f"http://127.0.0.1:{cluster.port}", "--tokenizer", save_tokenizer(folder)]
        command = serve_command(port, *options, "--max-memory", "1GiB", "--audit-rate", 0.01, "--no-access-log")
        log = stack.enter_context(Path(tempfile.gettempdir(), "logparity-soak.log").open("w"))
        process = stack.enter_context(in_process(command, f"{proxy}/readyz", stderr=log))
        asyncio.run(soak(cluster, proxy, process.pid, float(minutes)))


if __name__ == "__main__":
    main(*sys.argv[1:])
