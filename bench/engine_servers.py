"""The engine against vLLM's CPU build, over HTTP: `python -m bench.engine_servers`.

Both serve the same float32 model on one thread, and take turns. The first run installs vLLM.
"""

import asyncio
import os
import subprocess
from collections.abc import Callable
from functools import partial

import httpx

from bench.engine_timing import MODEL, NEW_TOKENS, PROMPT_TOKENS, SEQUENCES, fresh, race, report
from tests.support.serving import ROOT, free_port, in_process, proxy_in_process

CONTEXTS, CONTEXT_TOKENS, ENDINGS, ENDING_TOKENS = 2, 300, 4, 10
ROUNDS = 13  # on a shared host one round can take half as long again as the next


def post_all(url: str, bodies: list[dict]) -> list[dict]:
    """The logprobs of every choice."""

    async def post() -> list[httpx.Response]:
        async with httpx.AsyncClient(base_url=url, timeout=600, trust_env=False) as client:
            return await asyncio.gather(*(client.post("/v1/completions", json={"model": MODEL, **b}) for b in bodies))

    replies = [response.raise_for_status().json() for response in asyncio.run(post())]
    return [choice["logprobs"] for reply in replies for choice in reply["choices"]]


def generations(url: str) -> None:
    body = {"max_tokens": NEW_TOKENS, "ignore_eos": True, "temperature": 0, "logprobs": 20}
    choices = post_all(url, [body | {"prompt": fresh(PROMPT_TOKENS)} for _ in range(SEQUENCES)])
    assert [len(choice["top_logprobs"]) for choice in choices] == [NEW_TOKENS] * SEQUENCES


def harness(url: str) -> None:
    """As lm-evaluation-harness sends a multiple-choice task."""
    contexts = [fresh(CONTEXT_TOKENS) for _ in range(CONTEXTS)]
    prompts = [context + fresh(ENDING_TOKENS) for context in contexts for _ in range(ENDINGS)]
    choices = post_all(url, [{"prompt": prompts, "echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}])
    assert [len(choice["token_logprobs"]) for choice in choices] == [len(prompt) + 1 for prompt in prompts]


WORKLOADS: dict[str, Callable[[str], None]] = {
    f"{SEQUENCES} concurrent generations of {NEW_TOKENS} tokens, top 20": generations,
    f"{CONTEXTS} contexts of {CONTEXT_TOKENS} tokens, {ENDINGS} endings each, through echo": harness,
}


if __name__ == "__main__":
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    port = free_port()
    theirs = f"http://127.0.0.1:{port}"
    with (
        in_process([ROOT / "scripts/servers/serve", "vllm", port], f"{theirs}/health", **quiet),
        proxy_in_process("--device", "cpu", env=os.environ | {"OMP_NUM_THREADS": "1"}, **quiet) as ours,
    ):
        servers = {"engine": ours, "vLLM": theirs}
        for url in servers.values():
            post_all(url, [{"prompt": fresh(8), "max_tokens": 2, "logprobs": 1, "echo": True}])
        for title, run in WORKLOADS.items():
            report(title, race({name: partial(run, url) for name, url in servers.items()}, ROUNDS))
