"""Compiles every kernel for one GPU generation, without a GPU, and prints what came of each as JSON.

It is a program because Triton cannot compile in a process that has loaded its interpreter.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from logparity_kernels import triton_head, triton_sampler

SIZE, WIDTH = 151_936, 896
_TYPES = {
    "*i64": "targets keys rank top_ids mask_rows bias_starts bias_ids seen_starts seen_ids tokens",
    "*i32": "aboves masks",
    "i32": "count k",
    "fp32": "scale cap",
}


def compile_kernel(kernel, capability, constants, options, weights="*fp32"):
    types = {name: kind for kind, names in _TYPES.items() for name in names.split()}
    types |= dict.fromkeys(("hidden", "weight", "bias"), weights) | dict.fromkeys(constants, "constexpr")
    signature = {name: types.get(name, "*fp32") for name in kernel.arg_names}
    # As at a launch: torch aligns its tensors, and the compiler pipelines loads only when it knows that.
    aligned = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(signature.values()) if kind.startswith("*")}
    source = ASTSource(kernel, signature, {name: constants[name] for name in signature if name in constants}, aligned)
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32), options)
    ptx = compiled.asm["ptx"]
    return {
        "binary": len(compiled.asm["cubin"]),
        "shared": compiled.metadata.shared,
        "tensor_cores": "mma.sync" in ptx or "wgmma" in ptx,
    }


def compile_all(capability):
    results = {}
    for dtype, weights, absent in ((torch.bfloat16, "*bf16", ()), (torch.float32, "*fp32", ("bias", "cap"))):
        constants = triton_head.constants(SIZE, WIDTH, dtype, 20) | dict.fromkeys(absent)
        for kernel in (triton_head.target_logits, triton_head.sweep_split, triton_head.merge_splits):
            name = f"{kernel.__name__} {weights[1:]}"
            results[name] = compile_kernel(kernel, capability, constants, triton_head.OPTIONS, weights)
    constants = triton_head.constants(SIZE, WIDTH, torch.bfloat16, 128)
    for kernel in (triton_head.sweep_split, triton_head.merge_splits):
        name = f"{kernel.__name__} bf16, long lists"
        results[name] = compile_kernel(kernel, capability, constants, triton_head.OPTIONS, "*bf16")
    constants = {"SIZE": SIZE, "LANES": triton_sampler.LANES}
    results["sample_rows"] = compile_kernel(triton_sampler.sample_rows, capability, constants, triton_sampler.OPTIONS)
    return results


if __name__ == "__main__":
    print(json.dumps(compile_all(int(sys.argv[1]))))
