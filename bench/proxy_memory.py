"""`python -m bench.proxy_memory`: 1,000 streams at once with every entry checked, then 100,000 requests."""

import threading

from bench.gateways import gateway, upstream
from bench.memory import megabytes
from bench.proxy_speed import SMALL, load
from tests.sidecar.probing import RELAYED, STREAM, assert_right, metric
from tests.support.serving import client_for
from tests.support.streams import concurrent_streams

STREAMS, TOKENS, PAUSE = 1000, 128, 0.05
REQUESTS = 100_000


def streams() -> None:
    with upstream(PAUSE) as behind, gateway("logparity", behind) as (url, process), client_for(url) as client:
        most, over = 0.0, threading.Event()

        def watch() -> None:
            nonlocal most
            while not over.wait(0.5):
                most = max(most, metric(client, "requests_in_flight"))

        (watcher := threading.Thread(target=watch)).start()
        try:
            replies = concurrent_streams(url, STREAMS, SMALL | {"max_tokens": TOKENS})
        finally:
            over.set()
            watcher.join()
        for asked, text in replies:
            assert_right(asked, text)
        print(f"{len(replies)} streams right, {most:.0f} at once, peak {megabytes('VmHWM', process):.0f} MB")


def endurance() -> None:
    with upstream() as behind, gateway("logparity", behind) as (url, process), client_for(url) as client:
        served = 0.0
        while served < REQUESTS:
            for asked in (SMALL, RELAYED, SMALL | STREAM | {"max_tokens": 4}):
                load(url, asked, 64, 2)
            served = metric(client, "requests_total")
            print(f"after {served:>7.0f} requests: {megabytes('VmRSS', process):.1f} MB", flush=True)


if __name__ == "__main__":
    streams()
    endurance()
