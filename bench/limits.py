"""`python -m bench.limits [ROUNDS [SEED]]`: long echoes, and then requests at and past every limit, within 1 GiB.

Meanwhile another process asks /healthz fifty times a second. It needs Linux.
"""

import multiprocessing
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from multiprocessing.sharedctypes import Synchronized

import orjson

from tests.support import extremes
from tests.support.mock_vllm import save_tokenizer
from tests.support.serving import client_for
from tests.support.wire import LEGACY

AT_ONCE = 4


def ask_for_health(url: str, longest: Synchronized) -> None:
    with client_for(url) as client:
        while True:
            started = time.perf_counter()
            client.get("/healthz").raise_for_status()
            longest.value = max(longest.value, time.perf_counter() - started)
            time.sleep(0.02)


@contextmanager
def watched(folder: str) -> Iterator[str]:
    longest = multiprocessing.Value("d", 0.0)
    with extremes.capped_proxy(folder, stderr=subprocess.DEVNULL) as (url, process):
        watcher = multiprocessing.Process(target=ask_for_health, args=(url, longest), daemon=True)
        watcher.start()
        yield url
        assert watcher.is_alive(), "/healthz failed"
        watcher.kill()
        print(f"  peak {extremes.peak_megabytes(process):.0f} MB; /healthz took at most {1000 * longest.value:.0f} ms")


def time_echo(url: str, tokens: int) -> float:
    body = orjson.dumps(extremes.long_echo(tokens))
    with client_for(url) as client:
        started = time.perf_counter()
        client.post(LEGACY, content=body).raise_for_status()
        return time.perf_counter() - started


def main(rounds: str = "40", seed: str = "1") -> None:
    with tempfile.TemporaryDirectory() as folder:
        save_tokenizer(folder)
        with watched(folder) as url:
            times = [[time_echo(url, tokens) for tokens in (12_800, 128_000)] for _ in range(3)]
            short, long = map(statistics.median, zip(*times, strict=True))
            print(f"Echo with top 20: {short:.2f} s for 12,800 tokens, {long:.2f} s for 128,000 ({long / short:.1f}x)")

        chance, outcomes = random.Random(int(seed)), Counter()
        with watched(folder) as url, ThreadPoolExecutor(AT_ONCE) as pool:
            for _ in range(int(rounds)):
                drawn = [extremes.draw(chance) for _ in range(AT_ONCE)]
                for result in pool.map(lambda asked: extremes.send(url, *asked, seconds=8), drawn):
                    outcomes[result.error["code"] if result.error else result.status or "left by its client"] += 1
            print(f"At and past the limits: {dict(outcomes)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
