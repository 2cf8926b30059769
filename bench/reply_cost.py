"""`python -m bench.reply_cost COMMIT`: the proxy's CPU time for a reply, as a share of an earlier commit's.

Both proxies run on one core with their defaults, and take turns with each request. So a busy spell of the machine falls
on both alike, and differences of a percent show. Work in the background counts too. For the paced row they take turns
with 32 streams, each with a token every 40 ms. It needs Linux and the git history.
"""

import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from itertools import count, islice

import httpx

from bench.gateways import cpu_seconds, export, gateway, upstream
from bench.proxy_speed import PACE, SMALL, paced_cost
from tests.sidecar.probing import RELAYED, STREAM, assert_right
from tests.support.replaying import LONG_REQUEST
from tests.support.wire import CHAT

ROUNDS, SECONDS = 7, 4
LOADS = {
    "relayed": RELAYED | {"max_tokens": 16},
    "relayed, streamed": RELAYED | STREAM | {"max_tokens": 16},
    "16 x top-5": SMALL,
    "16 x top-5, streamed": SMALL | STREAM,
    "256 x top-20": LONG_REQUEST,
    "256 x top-5, in bursts": SMALL | STREAM | {"max_tokens": 256},
}
PACED = "a token x top-5, paced"
Proxy = tuple[httpx.Client, int]  # with its process id


def one_round(proxies: list[Proxy], asked: dict) -> list[float]:
    """Each one's milliseconds for a reply."""
    before, replies, end = [cpu_seconds(pid) for _, pid in proxies], 0, time.monotonic() + SECONDS
    while time.monotonic() < end:
        for client, _ in proxies[:: 1 if replies % 2 else -1]:
            client.post(CHAT, json=asked).raise_for_status()
        replies += 1
    return [1000 * (cpu_seconds(pid) - start) / replies for (_, pid), start in zip(proxies, before, strict=True)]


def compare(title: str, proxies: list[Proxy]) -> None:
    if title == PACED:
        turns = ([paced_cost(str(client.base_url), pid, SMALL) / 1000 for client, pid in proxies] for _ in count())
    else:
        asked = LOADS[title]
        for client, _ in proxies:
            assert_right(asked, client.post(CHAT, json=asked).text)
        turns = (one_round(proxies, asked) for _ in count())
    _warming, *rounds = islice(turns, 1 + ROUNDS)
    before, now = map(statistics.fmean, zip(*rounds, strict=True))
    ratios = [second / first for first, second in rounds]
    spread = f"{min(ratios):.3f} to {max(ratios):.3f}"
    print(f"{title:<24}{before:>10.3f}{now:>10.3f}{now / before:>9.3f}x  ({spread})", flush=True)


def main(commit: str, *titles: str) -> None:
    print(f"{'ms of CPU':<24}{commit:>10}{'now':>10}{'ratio':>10}")
    with tempfile.TemporaryDirectory() as folder:
        export(commit, folder)
        for title in titles or (*LOADS, PACED):
            with ExitStack() as stack:
                behind = stack.enter_context(upstream(PACE if title == PACED else 0, folder))
                started = [stack.enter_context(gateway("logparity", behind, source)) for source in (folder, None)]
                clients = [stack.enter_context(httpx.Client(base_url=url, trust_env=False)) for url, _ in started]
                compare(title, [(client, pid) for client, (_, pid) in zip(clients, started, strict=True)])


if __name__ == "__main__":
    main(*sys.argv[1:])
