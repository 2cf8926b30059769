"""The head on a CPU, in float32: `python -m bench.engine_head [--memory]`. The memory figure needs Linux."""

import sys

import torch

from bench.engine_timing import race, report
from bench.memory import megabytes
from logparity_kernels.head import Head, read_head

SHAPES = {"SmolLM2-135M": (49_152, 576, 5), "Qwen2.5-0.5B": (151_936, 896, 2)}  # vocabulary, width, rounds


def case(rows: int, size: int, width: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    return torch.randn(rows, width), torch.randn(size, width).mul_(3 / width**0.5), torch.randint(size, (rows,))


def speed(name: str, size: int, width: int, rounds: int) -> None:
    hidden, weight, targets = case(2048, size, width)
    logits = torch.zeros(len(hidden), size)

    def plain() -> object:
        logprobs = (hidden @ weight.T).log_softmax(1)
        return logprobs.gather(1, targets[:, None]), logprobs.topk(20)

    runners = {
        "hidden @ weight.T": lambda: hidden @ weight.T,
        "the same, into memory already mapped": lambda: torch.mm(hidden, weight.T, out=logits),
        "plain torch, without ranks": plain,
        "fused head": lambda: read_head(Head(weight), hidden, targets, 20),
    }
    report(f"2,048 rows, top 20, {size:,} x {width} ({name})", race(runners, rounds))


def memory() -> None:
    hidden, weight, targets = case(8192, 151_936, 896)
    before = megabytes("VmRSS")
    read_head(Head(weight), hidden, targets, 20)
    print(f"8,192 rows, top 20, 151,936 x 896: the peak is {megabytes('VmHWM') - before:.0f} MB above the inputs")


if __name__ == "__main__":
    torch.manual_seed(0)
    print(f"threads: {torch.get_num_threads()}")
    if "--memory" in sys.argv:  # a run of its own, because a process's peak never falls
        memory()
    else:
        for name, shape in SHAPES.items():
            speed(name, *shape)
