"""The Triton kernels against plain torch on a GPU, with random weights: `python -m bench.engine_gpu`.

With TRITON_INTERPRET=1 it runs tiny shapes on the CPU, which shows that it works and measures nothing.
"""

import os
import sys
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from bench.engine_timing import race, report
from logparity_kernels import triton_head, triton_sampler
from logparity_kernels.head import Head
from logparity_kernels.rules import Rule

REHEARSAL = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if REHEARSAL else "cuda"
SIZE = 300 if REHEARSAL else 151_936
HEADS = [(4, 16)] if REHEARSAL else [(8192, 896), (8192, 3584), (256, 3584)]  # rows, width
SAMPLED_ROWS = [2] if REHEARSAL else [16, 256]
CHUNK = 1024
TEMPERATURE = 0.8


def chunked_head(head: Head, hidden: Tensor, targets: Tensor) -> Tensor:
    """cuBLAS, `log_softmax` and `topk`. Unlike the kernel, it rounds its logits to 16 bits and gives no ranks."""
    values = []
    for rows, ids in zip(hidden.split(CHUNK), targets.split(CHUNK), strict=True):
        logprobs = (rows @ head.weight.T).log_softmax(1, dtype=torch.float32)
        values.append(torch.cat([logprobs.gather(1, ids[:, None]), logprobs.topk(20).values], 1))
    return torch.cat(values)


def sorting_sampler(logits: Tensor, top_k: int, top_p: float) -> Tensor:
    """The token's logprob in all three modes."""
    tempered = logits / TEMPERATURE
    ordered, ids = tempered.sort(descending=True)
    if top_k:
        ordered[:, top_k:] = -torch.inf
    shares = ordered.softmax(1)
    drawn = ordered.masked_fill_(shares.cumsum(1) - shares >= top_p, -torch.inf).log_softmax(1)
    place = (drawn.exp() / torch.empty_like(drawn).exponential_()).argmax(1, keepdim=True)
    token = ids.gather(1, place)
    return torch.cat(
        [*(part.log_softmax(1).gather(1, token) for part in (logits, tempered)), drawn.gather(1, place)], 1
    )


def compare(title: str, kernel: Callable[[], object], baseline: Callable[[], object]) -> None:
    def to_the_end(run: Callable[[], object]) -> None:
        run()
        if not REHEARSAL:
            torch.cuda.synchronize()

    runners = {"Triton": partial(to_the_end, kernel), "torch": partial(to_the_end, baseline)}
    if not REHEARSAL:
        race(runners, 3)  # compiles, and warms the allocator
    report(title, race(runners, 1 if REHEARSAL else 20))


def main() -> None:
    if not REHEARSAL and not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA device, and torch finds none.")
    print("A rehearsal: these times mean nothing." if REHEARSAL else torch.cuda.get_device_name())
    torch.manual_seed(0)
    like = {"device": DEVICE, "dtype": torch.float16 if REHEARSAL else torch.bfloat16}
    for rows, width in HEADS:
        head = Head(torch.randn(SIZE, width, **like) * (3 / width**0.5))
        case = head, torch.randn(rows, width, **like), torch.randint(SIZE, (rows,), device=DEVICE)
        kernel, baseline = partial(triton_head.read_head, *case, 20), partial(chunked_head, *case)
        reading = kernel()
        values = torch.cat([reading.logprob[:, None], reading.top_logprobs], 1)
        torch.testing.assert_close(values, baseline(), atol=0.2, rtol=0)  # bfloat16's step at 16 is 0.125
        compare(f"head, {rows} rows, {SIZE} x {width}, top 20", kernel, baseline)
    for rows in SAMPLED_ROWS:
        logits = 3 * torch.randn(rows, SIZE, device=DEVICE)
        for top_k in (50, 0):
            rules = [Rule(key=row, temperature=TEMPERATURE, top_k=top_k, top_p=0.9) for row in range(rows)]
            title = f"sampler, {rows} rows, top_k {top_k}, top_p 0.9"
            compare(title, partial(triton_sampler.sample, logits, rules), partial(sorting_sampler, logits, top_k, 0.9))


if __name__ == "__main__":
    main()
