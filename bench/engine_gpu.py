"""The Triton kernels and the engine against torch on a GPU: `python -m bench.engine_gpu [PART ...]`.

Weights are random. TRITON_INTERPRET=1 runs tiny shapes on the CPU, which shows that it works and measures nothing.
"""

import os
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from unittest import mock

import numpy as np
import torch
import transformers
from torch import Tensor

from bench.engine_generation import compare_generations, compare_scoring, engine_beside
from bench.engine_timing import race, read_head, report
from logparity_kernels.head import Head
from logparity_kernels.rules import Rule
from logparity_kernels.selection import Kernels, proven
from logparity_kernels.tiles import Chain, Scoring, plan_tiles
from tests.support.interpreter import triton_kernels
from tests.support.launches import LLAMA_3_8B

REHEARSAL = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu" if REHEARSAL else "cuda")
SIZE = 300 if REHEARSAL else 151_936
HEADS, KEY_HEADS, HEAD_WIDTH = (4, 1, 16) if REHEARSAL else (32, 8, 128)
TEMPERATURE = 0.8
_TINY = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def randn(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def compare(title: str, runners: dict[str, Callable[[], object]]) -> None:
    """The first is the baseline. A round is several calls, since one launch and wait would be much of a short one."""
    calls = 1 if REHEARSAL else 5

    def to_the_end(run: Callable[[], object]) -> None:
        for _ in range(calls):
            run()
        if not REHEARSAL:
            torch.cuda.synchronize()

    waiting = {name: partial(to_the_end, run) for name, run in runners.items()}
    race(waiting, 1)  # compiles, and warms the allocator
    times = race(waiting, 1 if REHEARSAL else 7)
    report(title, {name: [seconds / calls for seconds in rounds] for name, rounds in times.items()})


def products(kernels: Kernels) -> None:
    for outputs, inputs in [(40, 16)] if REHEARSAL else [(4096, 4096), (14_336, 4096)]:
        weight = randn(outputs, inputs)
        matrix = kernels.pack(weight, None)
        for count in [3] if REHEARSAL else [16, 2048]:
            for dtype in (torch.bfloat16, torch.float32):
                rows = randn(count, inputs, dtype=dtype)
                runners = {
                    "torch.mm": partial(torch.mm, rows, weight.to(dtype).T),
                    "Triton, from bfloat16 weights": partial(kernels.multiply, rows, matrix),
                }
                compare(f"product, {count} rows, {outputs} x {inputs}, {dtype}", runners)


def head(kernels: Kernels) -> None:
    for count, width in [(4, 16)] if REHEARSAL else [(8192, 896), (8192, 4096), (256, 4096)]:
        hidden, weight = randn(count, width), randn(SIZE, width) * (3 / width**0.5)
        read = partial(read_head, kernels, Head(kernels.pack(weight, None)), hidden)
        # A rank costs a read of each block with a likelier token: few for a token of real text, all for a random one.
        unlikely = torch.randint(SIZE, (count,))
        reading = read(unlikely)
        likely = reading.top_ids[:, 5].long().cpu()
        torch.testing.assert_close(reading.top_logprobs, plain_head(hidden, weight), atol=0.2, rtol=0)
        runners = {
            "the bare product": partial(torch.mm, hidden, weight.T),
            "log_softmax and topk, without ranks": partial(plain_head, hidden, weight),
            "Triton, likely targets": partial(read, likely),
            "Triton, random targets": partial(read, unlikely),
        }
        compare(f"head, {count} rows, {SIZE} x {width}, top 20", runners)


def plain_head(hidden: Tensor, weight: Tensor) -> Tensor:
    """Unlike the kernel, it rounds its logits to 16 bits."""
    parts = [(rows @ weight.T).log_softmax(1, dtype=torch.float32).topk(20).values for rows in hidden.split(1024)]
    return torch.cat(parts)


def attention(kernels: Kernels) -> None:
    """On sequences that share nothing. torch gets their keys side by side, and the kernel gets them in slots."""
    cases = [(2, 9, 1), (1, 9, 9)] if REHEARSAL else [(256, 1024, 1), (1, 8192, 1), (1, 2048, 2048), (16, 128, 128)]
    for count, length, new in cases:
        queries = randn(count, new, HEADS, HEAD_WIDTH)
        keys, values = (randn(count, length, KEY_HEADS, HEAD_WIDTH) for _ in range(2))
        chains = [Chain(path, [0] * new) for path in np.arange(count * length, dtype=np.int32).reshape(count, -1)]
        tiles = plan_tiles(chains, HEADS // KEY_HEADS, None, DEVICE)
        in_slots = (part.flatten(0, 1) for part in (queries, keys, values))
        ours = partial(kernels.attend, *in_slots, tiles, Scoring(HEAD_WIDTH**-0.5))
        by_head = (part.transpose(1, 2) for part in (queries, keys, values))
        fused = partial(torch.nn.functional.scaled_dot_product_attention, *by_head, is_causal=new > 1, enable_gqa=True)
        torch.testing.assert_close(ours(), fused().transpose(1, 2).flatten(0, 1), atol=0.05, rtol=0)
        title = f"attention, {count} sequences of {length}, {new} new"
        compare(title, {"torch's fused attention": fused, "Triton": ours})


def sampler(kernels: Kernels) -> None:
    for rows in [2] if REHEARSAL else [16, 256]:
        logits = 3 * randn(rows, SIZE, dtype=torch.float32)
        for top_k in (50, 0):
            rules = [Rule(key=row, temperature=TEMPERATURE, top_k=top_k, top_p=0.9) for row in range(rows)]
            runners = {
                "torch, sorting": partial(sorting_sampler, logits, top_k, 0.9),
                "Triton": partial(kernels.sample, logits, rules),
            }
            compare(f"sampler, {rows} rows, top_k {top_k}, top_p 0.9", runners)


def sorting_sampler(logits: Tensor, top_k: int, top_p: float) -> Tensor:
    ordered, ids = (logits / TEMPERATURE).sort(descending=True)
    if top_k:
        ordered[:, top_k:] = -torch.inf
    shares = ordered.softmax(1)
    shares.masked_fill_(shares.cumsum(1) - shares >= top_p, 0)
    return ids.gather(1, (shares / torch.empty_like(shares).exponential_()).argmax(1, keepdim=True))


def check(_kernels: Kernels) -> None:
    """The engine's start-up check, at the sizes of Qwen's and Gemma's vocabularies."""
    for size in [SIZE] if REHEARSAL else [SIZE, 262_144]:
        for dtype in (torch.bfloat16, torch.float32):
            started = time.perf_counter()
            proven(DEVICE, dtype, size)
            print(f"start-up check, {size} tokens, {dtype}: passed in {time.perf_counter() - started:.1f} s")


def whole_model(dtype: torch.dtype, kernels: Kernels) -> None:
    """At the shape of Llama-3-8B, with weights of 16 bits as a checkpoint has them. In float32 it takes 60 GB."""
    shape = _TINY | {"vocab_size": SIZE} if REHEARSAL else LLAMA_3_8B
    with DEVICE:
        config = transformers.LlamaConfig(pad_token_id=0, eos_token_id=1, **shape)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for weight in model.parameters():
        weight.data.copy_(weight.data.bfloat16())
    started = time.perf_counter()
    with mock.patch("logparity_engine.path_choice.choose", return_value=kernels) if REHEARSAL else nullcontext():
        engine = engine_beside(model, cache_tokens=20_000)
    sizes = sorted(engine.runner.network.recordings)
    print(f"loaded in {time.perf_counter() - started:.0f} s, with CUDA graphs for {sizes} rows")
    assert sizes or REHEARSAL
    rounds = 1 if REHEARSAL else 3
    compare_scoring(model, engine, rounds=rounds, sequences=2 if REHEARSAL else 4, length=5 if REHEARSAL else 1024)
    for sequences in [2] if REHEARSAL else [1, 256]:
        compare_generations(model, engine, rounds=rounds, sequences=sequences, new_tokens=2 if REHEARSAL else 32)


PARTS = {part.__name__: part for part in (products, head, attention, sampler, check)}
PARTS |= {name: partial(whole_model, getattr(torch, name)) for name in ("bfloat16", "float32")}


def main(*names: str) -> None:
    if not REHEARSAL and not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA device, and torch finds none.")
    print("A rehearsal: these times mean nothing." if REHEARSAL else torch.cuda.get_device_name())
    torch.manual_seed(0)
    with triton_kernels() as kernels:
        for name in names or PARTS:
            PARTS[name](kernels)


if __name__ == "__main__":
    main(*sys.argv[1:])
