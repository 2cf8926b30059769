"""Start an unmodified SGLang 1.0.1 or 0.5.20 on the CPU. Its worker processes import this file too."""

import os
import runpy
import sys

import torch
from cpu_shims import Placeholder, in_process_rendezvous, placeholders

Placeholder.__version__ = "0.0.0"
placeholders("torchvision", "sgl_kernel")
IMAGE_ONLY = "sglang.srt.multimodal.exact_gpu_image_preprocess"  # calls torchvision on import
sys.modules[IMAGE_ONLY] = Placeholder(IMAGE_ONLY)
in_process_rendezvous()


def noise(seeds, positions, cols):
    """Stands in for the compiled op behind `seed`: changes which token a seed draws, not the logprobs."""
    rows = [
        torch.randint(0, 2**32, (len(cols),), generator=torch.Generator().manual_seed(hash(key) % 2**32))
        for key in zip(seeds.tolist(), positions.tolist())
    ]
    return torch.stack(rows).to(torch.uint32)


ops = torch.library.Library("sgl_kernel", "FRAGMENT")
ops.define("murmur_hash32_cpu(Tensor seed, Tensor positions, Tensor cols) -> Tensor")
ops.impl("murmur_hash32_cpu", noise, "CPU")

if os.environ.get("DETERMINISTIC"):  # that mode's kernels need a GPU; its sampler and scheduler do not
    from sglang.srt import batch_invariant_ops as kernels

    for name in ("enable_batch_invariant_mode", "disable_batch_invariant_mode", "is_batch_invariant_mode_enabled"):
        setattr(kernels, name, lambda *_, **__: False)
    from sglang.srt.arg_groups import choices

    choices.add_deterministic_attention_backend_choices(["torch_native"])

if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
