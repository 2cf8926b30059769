"""`python -m bench.upstream_cost vllm|sglang`: what common requests cost the real server, bare and behind the proxy.

Calls and computed prompt tokens come from the server's own metrics. The bytes that it sends are counted on the wire.
The model is the zoo's tiny `thinker`, since none of these depends on its size. Each request meets an empty cache. The
proxy's background checks are off. The last column is the largest difference from float32 transformers.
"""

import argparse
import asyncio
import os
import random
import secrets
import socket
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import httpx
from prometheus_client.parser import text_string_to_metric_families

from bench.gateways import export
from tests.support.oracle import Oracle
from tests.support.serving import client_for, proxy_in_process
from tests.support.wire import CHAT, reply_of
from tests.zoo.servers import Setup

_WORDS = "the of and to in is that for on with as by at from this have not are was but they one all time".split()  # noqa: SIM905
_LONG_TEXT = {"type": "string", "pattern": "^[a-z ]+#$"}  # an unlikely end, so that every reply runs to its limit
_SCHEMA = {"type": "object", "properties": {"text": _LONG_TEXT}, "required": ["text"], "additionalProperties": False}
_USUAL = {"temperature": 0.7, "seed": 1, "logprobs": True, "top_logprobs": 5}
KINDS = {
    "top 5": {"ignore_eos": True},
    "top 20": {"ignore_eos": True, "top_logprobs": 20},
    "top 20, rare picks": {"top_logprobs": 20, "logit_bias": {"1500": 100}},  # every pick is outside the list
    "JSON schema": {"response_format": {"type": "json_schema", "json_schema": {"name": "note", "schema": _SCHEMA}}},
    "forced call": {
        "tools": [{"type": "function", "function": {"name": "note", "parameters": _SCHEMA, "strict": True}}],
        "tool_choice": {"type": "function", "function": {"name": "note"}},
    },
}
_LONG_STREAMS = {"top 5": KINDS["top 5"], "top 5, temperature 1": KINDS["top 5"] | {"temperature": 1}}


class _WithoutThoughts(Setup):
    def parser_flags(self) -> list[str]:
        """With a reasoning parser, a grammar would bind only what follows the thought."""
        return ["--tool-call-parser", "qwen"] if self.server == "sglang" else []


class Job(NamedTuple):
    kind: str
    fields: dict
    prompt: int
    reply: int
    stream: bool


class Cost(NamedTuple):
    calls: float
    tokens: float
    size: float  # in bytes


class Meter:
    """Passes connections on to the server, and counts what it answers."""

    def __init__(self, server: httpx.Client) -> None:
        self._server = server
        self._size = 0

    def reading(self) -> Cost:
        time.sleep(0.3)  # a server counts a request just after it has answered
        totals: dict[str, float] = {}
        for family in text_string_to_metric_families(self._server.get("/metrics").text):
            for sample in family.samples:
                name = sample.name.partition(":")[2]
                totals[name] = totals.get(name, 0) + sample.value
        calls = totals.get("request_success_total", 0) + totals.get("num_requests_total", 0)
        cached = totals.get("prompt_tokens_cached_total", 0) + totals.get("cached_tokens_total", 0)
        return Cost(calls, totals.get("prompt_tokens_total", 0) - cached, self._size)

    @contextmanager
    def listening(self) -> Iterator[str]:
        loop, listener = asyncio.new_event_loop(), socket.create_server(("127.0.0.1", 0))
        loop.run_until_complete(asyncio.start_server(self._serve, sock=listener))
        threading.Thread(target=loop.run_forever, daemon=True).start()
        with listener:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"

    async def _serve(self, from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        from_server, to_server = await asyncio.open_connection("127.0.0.1", self._server.base_url.port)
        await asyncio.gather(self._copy(from_client, to_server, 0), self._copy(from_server, to_client, 1))

    async def _copy(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, weight: int) -> None:
        with suppress(ConnectionError):
            while data := await reader.read(2**16):
                self._size += weight * len(data)
                writer.write(data)
        writer.close()


def jobs_for(server: str) -> list[Job]:
    usual = [
        Job(kind, fields, 1700, reply, stream)
        for reply in (32, 256)
        for kind, fields in KINDS.items()
        for stream in (False, True)
    ]
    long = [Job(kind, fields, 500, 1024, stream=True) for kind, fields in _LONG_STREAMS.items()]
    return usual + long if server == "sglang" else usual


def request_for(job: Job, model: str, proxy: httpx.Client) -> dict:
    asked = _USUAL | job.fields | {"model": model, "max_tokens": job.reply, "stream": job.stream}
    words, count = random.Random(0).choices(_WORDS, k=job.prompt), 1
    while True:
        asked["messages"] = [{"role": "user", "content": " ".join(words[:count])}]
        shaping = {name: asked[name] for name in ("model", "messages", "tools", "tool_choice") if name in asked}
        lacking = job.prompt - len(proxy.post("/tokenize", json=shaping).raise_for_status().json()["tokens"])
        if lacking <= 0:
            return asked
        count += max(1, lacking // 3)


def send(client: httpx.Client, asked: dict, meter: Meter) -> tuple[Cost, dict]:
    before = meter.reading()
    response = client.post(CHAT, json=asked | {"cache_salt": secrets.token_hex(8)})
    assert response.status_code == 200, response.text
    cost = Cost(*(after - earlier for earlier, after in zip(before, meter.reading(), strict=True)))
    return cost, reply_of(asked, response.text)


def largest_error(reply: dict, job: Job, oracle: Oracle) -> float:
    """The request has asked for tokens by their ids."""
    (choice,), prompt = reply["choices"], reply["prompt_token_ids"]
    entries = choice["logprobs"]["content"]
    assert len(entries) == job.reply, len(entries)
    rows = oracle.logprobs(prompt + choice["token_ids"])[len(prompt) - 1 : -1]
    return max(
        abs(listed["logprob"] - row[int(listed["token"].removeprefix("token_id:"))].item())
        for entry, row in zip(entries, rows, strict=True)
        for listed in (entry, *entry["top_logprobs"])
    )


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("server", choices=("vllm", "sglang"))
    parser.add_argument("--block-size", default="32", help="of vLLM's cache; a GPU has 16, the CPU build at least 32")
    parser.add_argument("--against", metavar="COMMIT", help="take that commit's proxy in the bare server's place")
    options = parser.parse_args()
    setup, name = _WithoutThoughts(options.server, "thinker"), options.against or "bare"
    flags = ("--block-size", options.block_size) if options.server == "vllm" else ("--enable-metrics",)
    with ExitStack() as stack:
        url = stack.enter_context(setup.upstream(*flags))
        meter = Meter(stack.enter_context(client_for(url)))
        metered = stack.enter_context(meter.listening())
        arguments = ("--upstream", metered, "--no-access-log", "--canary-interval", 0, "--audit-rate", 0)
        urls = [metered, stack.enter_context(proxy_in_process(*arguments))]
        if options.against:
            export(options.against, folder := stack.enter_context(tempfile.TemporaryDirectory()))
            packages = {"PYTHONPATH": os.pathsep.join(map(str, Path(folder).iterdir()))}
            urls[0] = stack.enter_context(proxy_in_process(*arguments, env=os.environ | packages, cwd="/"))
        other, proxy = (stack.enter_context(client_for(url)) for url in urls)
        oracle = setup.oracle()
        print(f"{f'{name} / proxy':<48}{'calls':>10}{'tokens computed':>24}{'kB sent':>24}{'error':>9}")
        for job in jobs_for(options.server):
            asked = request_for(job, setup.served_name, proxy)
            theirs, _ = send(other, asked, meter)
            ours, reply = send(proxy, asked | {"return_token_ids": True, "return_tokens_as_token_ids": True}, meter)
            title = f"{job.prompt} + {job.reply}, {job.kind}{', streamed' * job.stream}"
            tokens = f"{theirs.tokens:.0f} / {ours.tokens:.0f} ({ours.tokens / theirs.tokens:.2f}x)"
            size = f"{theirs.size / 1e3:.0f} / {ours.size / 1e3:.0f} ({ours.size / theirs.size:.2f}x)"
            calls, error = f"{theirs.calls:.0f} / {ours.calls:.0f}", largest_error(reply, job, oracle)
            print(f"{title:<48}{calls:>10}{tokens:>24}{size:>24}{error:>9.0e}", flush=True)


if __name__ == "__main__":
    main()
