"""Whole requests on a CPU against plain transformers, in one process: `python -m bench.engine_requests`."""

import re
from typing import Any

import torch

from bench.engine_generation import compare_generations, engine_beside
from bench.engine_timing import MODEL, fresh, race, report
from logparity_engine.loading import load
from tests.support.serving import proxy_in_thread


def choices(model: Any, tokenizer: Any) -> None:
    """Each word is one token, so that the lengths are exact."""
    words = [text for text in map(tokenizer.decode, range(100, 40_000)) if re.fullmatch(" [a-z]+", text)]

    def text(count: int) -> str:
        return "".join(words[token % len(words)] for token in fresh(count))

    with proxy_in_thread(device="cpu") as client:

        def ask() -> None:
            body = {"prompt": text(400), "options": [text(3) for _ in range(24)]}
            reply = client.post("/v1/choices", json=body).raise_for_status().json()
            assert reply["usage"]["prompt_tokens"] >= 400

        runners = {
            "one forward pass, last logits only": lambda: model(torch.tensor([fresh(400)]), logits_to_keep=1),
            "POST /v1/choices": ask,
        }
        report("24 options of 3 tokens after a fresh prompt of 400", race(runners, 7))


if __name__ == "__main__":
    print(f"threads: {torch.get_num_threads()}")
    model, tokenizer = load(MODEL, None)
    with torch.no_grad():
        choices(model, tokenizer)
        compare_generations(model, engine_beside(model, cache_tokens=4096), rounds=5)
