"""Compiles every kernel for one GPU generation, without a GPU, and prints what came of each as JSON.

The kernels are launched by the product's own code, at the shapes of an 8B model, before a driver that only compiles.
It is a program because Triton cannot compile in a process that has loaded its interpreter.
"""

import json
import re
import subprocess
import sys
import tempfile

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from logparity_kernels.head import Head
from logparity_kernels.layers import Activation, Norm, Rotation
from logparity_kernels.rules import Rule
from logparity_kernels.selection import in_triton
from logparity_kernels.tiles import Chain, Scoring, plan_tiles

SIZE, WIDTH, INNER, HEADS, KEY_HEADS, HEAD_WIDTH = 151_936, 4096, 14_336, 32, 8, 128
PROJECTED, ROWS = (HEADS + 2 * KEY_HEADS) * HEAD_WIDTH, 3
# Of the activations, and of the weights.
PRECISIONS = [(torch.bfloat16, torch.bfloat16), (torch.float32, torch.bfloat16), (torch.float32, torch.float32)]


class Driver:
    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return 0

    def get_current_stream(self, _device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


def describe(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
        binary.write(compiled.asm["cubin"])
        binary.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return {
        "registers": registers,
        "spilled": stack,
        "shared": compiled.metadata.shared,
        "tensor_cores": bool(re.search(r"\bw?g?mma\.\S*bf16", compiled.asm["ptx"])),
    }


def fused_launches(kernels, dtype):
    rows, numbers = torch.empty(ROWS, WIDTH, dtype=dtype), torch.arange(ROWS)
    kernels.normalize(rows, Norm(torch.empty(WIDTH), torch.empty(WIDTH), 1e-5, centred=False), rows)
    yield f"sum and norm, {dtype}"
    kernels.gate(torch.empty(ROWS, 2 * INNER, dtype=dtype), Activation.SILU)
    yield f"gate, {dtype}"
    store = torch.empty(ROWS, KEY_HEADS, HEAD_WIDTH, dtype=dtype)
    for norm in (None, Norm(torch.empty(HEAD_WIDTH), torch.empty(HEAD_WIDTH), 1e-6, centred=False)):
        rotation = Rotation(torch.empty(ROWS, 2, HEAD_WIDTH // 2), norm, norm)
        kernels.rotate_and_store(torch.empty(ROWS, PROJECTED, dtype=dtype), rotation, numbers, numbers, store, store)
        yield f"rotation{' with norms' if norm else ''}, {dtype}"


def launches():
    """Yields each launch's name after making it."""
    kernels = in_triton()
    for dtype, weights in PRECISIONS:

        def matrix(outputs, inputs, dtype=weights):
            return kernels.pack(torch.empty(outputs, inputs, dtype=dtype), None)

        for outputs, inputs in ((WIDTH, WIDTH), (PROJECTED, WIDTH), (2 * INNER, WIDTH), (WIDTH, INNER)):
            kernels.multiply(torch.empty(ROWS, inputs, dtype=dtype), matrix(outputs, inputs))
            yield f"product {outputs} x {inputs}, {dtype} by {weights}"
        logits = kernels.project(torch.empty(ROWS, WIDTH, dtype=dtype), Head(matrix(SIZE, WIDTH)))
        yield f"head, {dtype} by {weights}"
    odd = kernels.pack(torch.empty(50_257, WIDTH, dtype=torch.bfloat16), torch.empty(50_257))
    kernels.project(torch.empty(ROWS, WIDTH, dtype=torch.bfloat16), Head(odd, 0.5, 30.0))
    yield "head of an odd size, with a bias and a cap"

    for dtype in (torch.bfloat16, torch.float32):
        tiles = plan_tiles([Chain(np.arange(ROWS, dtype=np.int32), [0] * ROWS)], HEADS // KEY_HEADS, None, "cpu")
        for width, cap in ((HEAD_WIDTH, None), (256, 50.0)):  # the second is Gemma-2's
            queries, store = (torch.empty(ROWS, heads, width, dtype=dtype) for heads in (HEADS, KEY_HEADS))
            kernels.attend(queries, store, store, tiles, Scoring(0.1, cap))
            yield f"attention of width {width}, {dtype}"
        for width in (WIDTH, HEAD_WIDTH):
            norm = Norm(torch.empty(width), torch.empty(width), 1e-5, centred=width == WIDTH)
            kernels.normalize(torch.empty(ROWS, width, dtype=dtype), norm)
            yield f"norm of {width}, {dtype}"
        for activation in Activation:
            kernels.activate(torch.empty(ROWS, INNER, dtype=dtype), activation)
            yield f"activation {activation.name}, {dtype}"
        yield from fused_launches(kernels, dtype)

    kernels.summarize(logits.values)
    yield "summary"
    kernels.read(logits, torch.arange(ROWS), torch.arange(ROWS), 20)
    yield "reading"
    kernels.read_drawn(logits, torch.arange(ROWS), 20)
    yield "reading of draws"
    kernels.sample(logits.values, [Rule(key=0)] * ROWS)
    yield "sampler"


def compile_all(capability):
    triton.runtime.driver.set_active(Driver(capability))
    run, compiled = JITFunction.run, []

    def only_compile(kernel, *arguments, grid, warmup, **options):
        compiled.append(run(kernel, *arguments, grid=grid, warmup=True, **options))

    JITFunction.run = only_compile
    return {name: describe(compiled.pop()) for name in launches()}


if __name__ == "__main__":
    print(json.dumps(compile_all(int(sys.argv[1])), indent=1))
