"""`python -m bench.reply_cost COMMIT`: the proxy's CPU time for a reply, as a share of an earlier commit's.

Both proxies run on one core with their defaults, and take turns with each request. So a busy spell of the machine falls
on both alike, and differences of a percent show. Work in the background counts too. It needs Linux and the git history.
"""

import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import httpx

from bench.against_release import LOADS, export
from bench.gateways import gateway, upstream
from tests.sidecar.probing import assert_right
from tests.support.wire import CHAT

ROUNDS, SECONDS = 7, 4
Proxy = tuple[httpx.Client, int]  # with its process id


def cpu_seconds(pid: int) -> float:
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


def one_round(proxies: list[Proxy], asked: dict) -> list[float]:
    """Each one's milliseconds for a reply."""
    before, replies, end = [cpu_seconds(pid) for _, pid in proxies], 0, time.monotonic() + SECONDS
    while time.monotonic() < end:
        for client, _ in proxies[:: 1 if replies % 2 else -1]:
            client.post(CHAT, json=asked).raise_for_status()
        replies += 1
    return [1000 * (cpu_seconds(pid) - start) / replies for (_, pid), start in zip(proxies, before, strict=True)]


def compare(title: str, proxies: list[Proxy]) -> None:
    asked = LOADS[title]
    for client, _ in proxies:
        assert_right(asked, client.post(CHAT, json=asked).text)
    _warming, *rounds = (one_round(proxies, asked) for _ in range(1 + ROUNDS))
    before, now = map(statistics.fmean, zip(*rounds, strict=True))
    ratios = [second / first for first, second in rounds]
    spread = f"{min(ratios):.3f} to {max(ratios):.3f}"
    print(f"{title:<24}{before:>10.2f}{now:>10.2f}{now / before:>9.3f}x  ({spread})", flush=True)


def main(commit: str, *titles: str) -> None:
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        export(commit, folder)
        behind = stack.enter_context(upstream(source=folder))
        started = [stack.enter_context(gateway("logparity", behind, source)) for source in (folder, None)]
        proxies = [(stack.enter_context(httpx.Client(base_url=url, trust_env=False)), pid) for url, pid in started]
        print(f"{'ms of CPU for a reply':<24}{commit:>10}{'now':>10}{'ratio':>10}")
        for title in titles or LOADS:
            compare(title, proxies)


if __name__ == "__main__":
    main(*sys.argv[1:])
