"""`python -m bench.decision_cost engine|vllm|sglang|llamacpp`: the tokens computed for 20 questions on one input.

A server's count comes from its own metrics, and the engine's from its forward passes. The model is the zoo's tiny
`thinker`, since the count does not depend on its size. The proxy's background checks are off.
"""

import random
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from unittest import mock

import httpx
from prometheus_client.parser import text_string_to_metric_families

from logparity_engine.engine import Engine
from tests.localengine.support import record_passes
from tests.support.serving import client_for, proxy_in_thread
from tests.zoo.servers import Setup

INPUT_TOKENS, QUESTIONS = 1000, 20
_WORDS = "the of and to in is that for on with as by at from this have not are was but they one all time".split()  # noqa: SIM905
_FLAGS = {"vllm": ("--block-size", "32"), "sglang": ("--enable-metrics",), "llamacpp": ("--metrics",)}
_CACHED = ("prompt_tokens_cached_total", "cached_tokens_total")
Counted = tuple[httpx.Client, Callable[[], float]]


def _computed(server: httpx.Client) -> float:
    time.sleep(0.5)  # a server counts a request just after it has answered
    families = text_string_to_metric_families(server.get("/metrics").text)
    samples = [(sample.name.partition(":")[2], sample.value) for family in families for sample in family.samples]
    read = sum(value for name, value in samples if name == "prompt_tokens_total")
    return read - sum(value for name, value in samples if name in _CACHED)


@contextmanager
def counted(name: str) -> Iterator[Counted]:
    setup = Setup(name, "thinker")
    if name != "engine":
        with setup.upstream(*_FLAGS[name]) as url, client_for(url) as server, proxy_in_thread(url) as proxy:
            yield proxy, lambda: _computed(server)
        return
    recorded, start = [], Engine.__init__

    def recording(engine: Engine, *arguments: object, **options: object) -> None:
        start(engine, *arguments, **options)
        recorded.append(record_passes(engine))

    with mock.patch.object(Engine, "__init__", recording), proxy_in_thread(model=str(setup.folder)) as proxy:
        yield proxy, lambda: sum(len(tokens) for passes in recorded for tokens in passes)


def _input(proxy: httpx.Client, seed: int) -> str:
    words = random.Random(seed).choices(_WORDS, k=INPUT_TOKENS)
    ids = proxy.post("/tokenize", json={"prompt": " ".join(words)}).json()["tokens"]
    return proxy.post("/detokenize", json={"tokens": ids[:INPUT_TOKENS]}).json()["prompt"]


def main(name: str) -> None:
    choices = [{"value": value} for value in ("red", "green", "blue", "grey")]
    kinds = {"predicates": {"type": "predicate"}, "choices of four": {"type": "choice", "choices": choices}}
    with counted(name) as (proxy, computed):
        for seed, (title, kind) in enumerate(kinds.items()):
            questions = [kind | {"instructions": f"{word.title()}?"} for word in _WORDS[:QUESTIONS]]
            asked, before = {"input": _input(proxy, seed), "questions": questions}, computed()
            reply = proxy.post("/v1/decisions", json=asked).raise_for_status().json()
            prompts, once = sum(answer["orders"] for answer in reply["answers"]), reply["usage"]["input_tokens"]
            tokens = computed() - before
            print(f"{name}, {title}: {prompts} prompts; {tokens:.0f} tokens computed, and {once} with the input once")


if __name__ == "__main__":
    main(*sys.argv[1:])
