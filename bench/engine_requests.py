"""Whole requests on a CPU against plain transformers, in one process: `python -m bench.engine_requests`."""

import asyncio
import copy
import re
from typing import Any

import torch

from bench.engine_timing import MODEL, NEW_TOKENS, PROMPT_TOKENS, SEQUENCES, fresh, race, report
from logparity_engine.engine import Engine
from logparity_engine.loading import Limits, load, prepare
from logparity_engine.sampling import Sampling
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


def generations(model: Any) -> None:
    engine = Engine(prepare(copy.deepcopy(model), Limits()))

    def generate_in_a_batch() -> None:
        ids = torch.tensor([fresh(PROMPT_TOKENS) for _ in range(SEQUENCES)])
        lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths)

    async def generate_one() -> None:
        sampling = Sampling(max_tokens=NEW_TOKENS, temperature=0)
        chunks = [chunk async for chunk in engine.generate(fresh(PROMPT_TOKENS), sampling, alternatives=20)]
        assert [len(chunk.entries[0].top) for chunk in chunks] == [20] * NEW_TOKENS

    async def generate_all() -> None:
        await asyncio.gather(*(generate_one() for _ in range(SEQUENCES)))

    runners = {
        "transformers.generate, without logprobs": generate_in_a_batch,
        "engine, top 20": lambda: asyncio.run(generate_all()),
    }
    report(f"{SEQUENCES} concurrent generations of {NEW_TOKENS} tokens", race(runners, 3))


if __name__ == "__main__":
    print(f"threads: {torch.get_num_threads()}")
    model, tokenizer = load(MODEL, None, "cpu")
    with torch.no_grad():
        choices(model, tokenizer)
        generations(model)
