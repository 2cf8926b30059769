"""The head on a CPU, in float32: `python -m bench.engine_head [--memory]`. The memory figure needs Linux."""

import sys

import torch
from torch import Tensor

from bench.engine_timing import race, read_head, report
from bench.memory import megabytes
from logparity_kernels.head import Head
from logparity_kernels.selection import TWINS

SHAPES = {"SmolLM2-135M": (49_152, 576, 5), "Qwen2.5-0.5B": (151_936, 896, 5)}  # vocabulary, width, rounds


def case(rows: int, size: int, width: int) -> tuple[Tensor, Tensor, Tensor]:
    return torch.randn(rows, width), torch.randn(size, width).mul_(3 / width**0.5), torch.randint(size, (rows,))


def speed(name: str, size: int, width: int, rounds: int) -> None:
    hidden, weight, targets = case(2048, size, width)
    logits = torch.zeros(len(hidden), size)
    wide, narrow = (Head(TWINS.pack(stored, None)) for stored in (weight, weight.bfloat16()))
    read_head(TWINS, wide, hidden[:8], targets[:8])
    read_head(TWINS, narrow, hidden[:8], targets[:8])

    runners = {
        "the bare product, into mapped memory": lambda: torch.mm(hidden, weight.T, out=logits),
        "the head": lambda: read_head(TWINS, wide, hidden, targets),
        "the head, from bfloat16 weights": lambda: read_head(TWINS, narrow, hidden, targets),
    }
    report(f"2,048 rows, top 20, {size:,} x {width} ({name})", race(runners, rounds))


def memory() -> None:
    hidden, weight, targets = case(8192, 151_936, 896)
    head = Head(TWINS.pack(weight, None))
    read_head(TWINS, head, hidden[:1], targets[:1])
    with open("/proc/self/clear_refs", "w") as references:
        references.write("5")  # forgets the peak so far
    before = megabytes("VmRSS")
    read_head(TWINS, head, hidden, targets)
    print(f"8,192 rows, top 20, 151,936 x 896: the peak is {megabytes('VmHWM') - before:.0f} MB above the inputs")


if __name__ == "__main__":
    torch.manual_seed(0)
    print(f"threads: {torch.get_num_threads()}")
    if "--memory" in sys.argv:
        memory()
    else:
        for name, shape in SHAPES.items():
            speed(name, *shape)
