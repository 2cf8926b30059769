"""`python -m bench.trajectories`: the CPU time of a turn beside a chat reply with logprobs, and the store's size.

1,000 agents run at once before a mock vLLM, and send the same conversations to both routes in turns. The proxy has one
core and its defaults. It needs Linux and two cores.
"""

import asyncio
import os
import sqlite3
import statistics
import sys
import tempfile
import uuid
from contextlib import closing
from pathlib import Path

import aiohttp
import orjson

from bench.gateways import LOAD_CORE, cpu_seconds, gateway, on_core
from tests.support.serving import ROOT, client_for, free_port, in_process
from tests.support.talking_vllm import save_tokenizer

AGENTS, TURNS, ROUNDS = 1000, 4, 3
CHAT = "/v1/chat/completions"
QUESTION = {"role": "user", "content": "Here is what the tool has found, line by line. " * 4}
LOADS = {
    "16 tokens": {"max_tokens": 16},
    "128 tokens": {"max_tokens": 128},
    "512 tokens": {"max_tokens": 512},
    "128 tokens, streamed": {"max_tokens": 128, "stream": True},
}


async def episode(session: aiohttp.ClientSession, url: str, fields: dict, turns: int) -> None:
    messages = [QUESTION]
    for _ in range(turns):
        async with session.post(url, data=orjson.dumps({"model": "mock", "messages": messages, **fields})) as reply:
            body = await reply.read()
            assert reply.status == 200, body
            assert not fields.get("stream") or body.endswith(b"[DONE]\n\n"), body[-300:]
        messages += [{"role": "assistant", "content": " w300" * fields["max_tokens"]}, QUESTION]


async def crowd(urls: list[str], fields: dict, turns: int) -> None:
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await asyncio.gather(*(episode(session, url, fields, turns) for url in urls))


def cost(pid: int, urls: list[str], fields: dict) -> float:
    """Milliseconds for each reply."""
    before = cpu_seconds(pid)
    asyncio.run(crowd(urls, fields, TURNS))
    return 1000 * (cpu_seconds(pid) - before) / (len(urls) * TURNS)


def compare(title: str, url: str, pid: int) -> None:
    rounds = []
    for _ in range(ROUNDS):
        roots = [f"{url}/trajectories/{uuid.uuid4().hex}" for _ in range(AGENTS)]
        chat = cost(pid, [url + CHAT] * AGENTS, LOADS[title] | {"logprobs": True})
        rounds.append((chat, cost(pid, [root + CHAT for root in roots], LOADS[title])))
        with client_for(url) as client:
            (sample,) = client.get(roots[-1] + "/samples").json()["samples"]
        assert sum(sample["mask"]) == TURNS * LOADS[title]["max_tokens"]
    chat, turn = map(statistics.fmean, zip(*rounds, strict=True))
    ratios = [second / first for first, second in rounds]
    print(
        f"{title:<24}{chat:>8.2f}{turn:>8.2f}{turn / chat:>7.2f}x  ({min(ratios):.2f} to {max(ratios):.2f})", flush=True
    )


def growth(url: str, store: Path) -> None:
    """Of 20 trajectories, since the file grows by whole pages."""
    with closing(sqlite3.connect(store)) as reading, client_for(url) as client:

        def size() -> int:
            return reading.execute("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size").fetchone()[
                0
            ]

        for turns in (10, 100):
            before, roots = size(), [f"{url}/trajectories/{uuid.uuid4().hex}" for _ in range(20)]
            asyncio.run(crowd([root + CHAT for root in roots], LOADS["128 tokens"], turns))
            (sample,) = client.get(roots[0] + "/samples").json()["samples"]
            grown, tokens = (size() - before) / len(roots), len(sample["token_ids"])
            print(f"{turns} turns: {tokens:,} tokens in {grown:,.0f} bytes, {grown / tokens:.1f} for each", flush=True)


def main(*titles: str) -> None:
    os.sched_setaffinity(0, [LOAD_CORE])
    port = free_port()
    behind, mock = (
        f"http://127.0.0.1:{port}",
        on_core(LOAD_CORE, sys.executable, "-m", "tests.support.talking_vllm", port),
    )
    with tempfile.TemporaryDirectory() as folder, in_process(mock, f"{behind}/health", cwd=ROOT):
        store = Path(folder, "runs.db")
        flags = ("--tokenizer", save_tokenizer(folder), "--trajectories", store)
        with gateway("logparity", behind, None, *flags) as (url, pid):
            growth(url, store)
            print(f"{'ms of CPU':<24}{'chat':>8}{'turn':>8}{'ratio':>8}")
            for title in titles or LOADS:
                compare(title, url, pid)


if __name__ == "__main__":
    main(*sys.argv[1:])
