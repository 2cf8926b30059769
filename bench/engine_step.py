"""What a GPU's step costs outside its kernels, found without a GPU: `python -m bench.engine_step`. It needs Triton.

The GPU's code runs with its launches left out.
"""

import gc
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.jit import JITFunction

from bench.engine_timing import CPU, fresh
from logparity_engine.loading import Limits, prepare
from logparity_engine.prefixes import Prefixes, Tree
from logparity_engine.sampling import Sampler, Sampling
from logparity_engine.tasks import Origin, Task
from logparity_kernels.selection import in_triton
from logparity_kernels.tiles import Chain, Scoring, by_kinship, plan_tiles
from tests.support.launches import llama_3_8b, step_after_prompts

# Of Llama-3-8B, in bfloat16.
LAYERS, HEADS, KEY_HEADS, HEAD_WIDTH = 32, 32, 8, 128
TOKEN_BYTES = LAYERS * 2 * KEY_HEADS * HEAD_WIDTH * 2
SEQUENCES, OWN_TOKENS = 256, 32
RESULTS = ("tokens", "logprobs", "ranks", "top_logprobs", "top_ids")


@contextmanager
def without_launches() -> Iterator[None]:
    def zero_the_results(kernel: JITFunction, *arguments: Any, **_: Any) -> None:
        for name, argument in zip(kernel.arg_names, arguments, strict=False):
            if name in RESULTS:
                argument.zero_()

    with mock.patch.object(JITFunction, "run", zero_the_results):
        yield


class Allocations(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        result = operation(*arguments, **(options or {}))
        self.total += 0 if operation.is_view else result.nbytes
        return result


def attention_traffic(shared: int) -> None:
    prefix, own = np.arange(shared, dtype=np.int32), np.arange(SEQUENCES * OWN_TOKENS, dtype=np.int32) + shared
    start = time.process_time()
    chains = by_kinship([Chain(np.concatenate([prefix, part]), [0]) for part in own.reshape(SEQUENCES, -1)])
    tiles = plan_tiles(chains, HEADS // KEY_HEADS, None, CPU)
    planning = time.process_time() - start
    queries = torch.empty(SEQUENCES, HEADS, HEAD_WIDTH, dtype=torch.bfloat16, device="meta")
    store = queries.new_empty(shared + len(own), KEY_HEADS, HEAD_WIDTH)
    with without_launches(), Allocations() as allocations:
        in_triton().attend(queries, store, store, tiles, Scoring(1))
    read = int((tiles.segments[:, 3] - tiles.segments[:, 2]).sum()) * TOKEN_BYTES
    print(
        f"{SEQUENCES} sequences that share {shared} tokens: attention reads {read / 1e9:.1f} GB of a cache of "
        f"{len(store) * TOKEN_BYTES / 1e9:.1f} GB, and allocates {allocations.total / 1e6:.1f} MB in a layer; "
        f"planning takes {planning * 1e3:.1f} ms"
    )


def launches() -> None:
    for count in (1, SEQUENCES):
        counts = step_after_prompts(llama_3_8b(), [fresh(200) for _ in range(count)], Sampling(max_tokens=9))
        print(f"a step of Llama-3-8B without graphs, {count} generations with top 20: {dict(counts)}")


@torch.inference_mode()
def host_work() -> None:
    """With a recording that does nothing, and a head so narrow that its arithmetic is nil."""
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 4, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(vocab_size=512, num_hidden_layers=1, initializer_range=0.3, **shape)
    limits = Limits(cache_tokens=2**18 + 2**13, max_running=SEQUENCES, step_tokens=2**18)
    runner, triton = prepare(transformers.LlamaForCausalLM(config), limits, CPU), in_triton()
    network = runner.network
    for _ in range(SEQUENCES):
        prompt = [token % 512 for token in fresh(1000)]
        sampler = Sampler(Sampling(max_tokens=99, temperature=0), prompt, 20, "raw")
        runner.admit(Task(context=prompt, branches=[], alternatives=0, sampler=sampler, origin=Origin(), send=id))
    runner.step()
    network.kernels = replace(network.kernels, sample=triton.sample, read_drawn=triton.read_drawn)
    network.states.zero_()
    network.recordings, seconds = {SEQUENCES: lambda: None}, []
    with without_launches():
        for _ in range(20):
            start = time.thread_time()
            runner.step()
            seconds.append(time.thread_time() - start)
    print(
        f"{SEQUENCES} generations after 1,000 tokens, top 20: {statistics.median(seconds) * 1e3:.1f} ms beside a graph"
    )


def collection() -> None:
    gc.collect()
    gc.freeze()  # as the server does once it has started
    cache = Prefixes(2**18)
    for first in range(128):
        slots = cache.hold(Tree([first, *range(2047)], []), None, 0)
        for slot in slots:
            cache.computed[slot], cache.measures[slot] = True, bytes(8 * 21)
        cache.release(slots)
    start = time.thread_time()
    gc.collect()
    print(f"a full collection with 262,144 scored tokens cached: {(time.thread_time() - start) * 1e3:.0f} ms")


if __name__ == "__main__":
    torch.set_num_threads(1)
    for length in (8192, 32_768):
        attention_traffic(length)
    launches()
    host_work()
    collection()
