"""`python -m bench.against_release COMMIT`: this checkout's rates as a share of an earlier commit's.

Both proxies run on one core, with this environment's libraries, before the same replaying upstream. They take turns
under wrk, so that a busy spell of the machine falls on both. It needs Linux, two cores, wrk and the git history.
"""

import statistics
import subprocess
import sys
import tempfile

from bench.gateways import gateway, upstream
from bench.proxy_speed import SMALL, load
from tests.sidecar.probing import RELAYED, STREAM
from tests.support.replaying import LONG_REQUEST
from tests.support.serving import ROOT

ROUNDS, SECONDS = 11, 3
LOADS = {
    "relayed": RELAYED | {"max_tokens": 16},
    "relayed, streamed": RELAYED | STREAM | {"max_tokens": 16},
    "16 x top-5": SMALL,
    "16 x top-5, streamed": SMALL | STREAM,
    "256 x top-20": LONG_REQUEST,
    "256 x top-5, in bursts": SMALL | STREAM | {"max_tokens": 256},
}


def export(commit: str, folder: str) -> None:
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True, check=True).stdout
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)


def compare(title: str, before_url: str, now_url: str) -> None:
    asked = LOADS[title]
    # wrk does not count what is under way when it stops, which for long replies on 64 connections is much of a round.
    connections = 4 if asked is LONG_REQUEST else 64
    for url in (before_url, now_url):
        load(url, asked, connections, 1)  # warms the caches
    rounds = [[load(url, asked, connections, SECONDS)[0] for url in (before_url, now_url)] for _ in range(ROUNDS)]
    before, now = map(statistics.median, zip(*rounds, strict=True))
    ratios = [second / first for first, second in rounds]
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(f"{title:<24}{before:>10.0f}{now:>10.0f}{statistics.median(ratios):>9.2f}x  ({spread})", flush=True)


def main(commit: str, *titles: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        export(commit, folder)
        with (
            upstream(source=folder) as behind,
            gateway("logparity", behind, source=folder) as (before_url, _),
            gateway("logparity", behind) as (now_url, _),
        ):
            print(f"{'req/s, median of rounds':<24}{commit:>10}{'now':>10}{'ratio':>10}")
            for title in titles or LOADS:
                compare(title, before_url, now_url)


if __name__ == "__main__":
    main(*sys.argv[1:])
