"""Counts what a step asks of a GPU, without one: torch's meta device stands for it, and kernels are not run."""

from collections import Counter
from contextlib import contextmanager
from unittest import mock

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from logparity_engine.batching import Batcher
from logparity_engine.fused import FusedDecoder
from logparity_engine.packed import PackedNetwork
from logparity_engine.path_choice import Fit
from logparity_engine.replacing import Replacements
from logparity_engine.sampling import Sampler
from logparity_engine.tasks import Origin, Task
from logparity_kernels.head import Head
from logparity_kernels.selection import in_triton
from logparity_kernels.tiles import Chain

META = torch.device("meta")
LLAMA_3_8B = {"hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32, "vocab_size": 128_256}
LLAMA_3_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}


class _Counting(TorchDispatchMode):
    def __init__(self, counts):
        super().__init__()
        self._counts = counts

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        options, name = options or {}, operation.overloadpacket.__name__
        with self:
            result = operation.decompose(*arguments, **options)
        if result is not NotImplemented:
            return result
        given = [part for part in tree_leaves(arguments) if isinstance(part, torch.Tensor)]
        if name == "_to_copy" and given[0].is_meta and options.get("device") == torch.device("cpu"):
            self._counts["downloads"] += 1
            return torch.zeros(given[0].shape, dtype=given[0].dtype)
        result = operation(*arguments, **options)
        is_on_device = any(isinstance(part, torch.Tensor) and part.is_meta for part in tree_leaves(result))
        if is_on_device and not operation.is_view and "empty" not in name:
            self._counts["launches" if all(part.is_meta for part in given) else "uploads"] += 1
        return result


@contextmanager
def counted():
    """Gives the numbers of `launches`, `uploads` and `downloads`."""
    from triton.runtime.jit import KernelInterface

    counts = Counter()

    def launcher(_kernel, _grid):
        return lambda *_, **__: counts.update(["launches"])

    with mock.patch.object(KernelInterface, "__getitem__", launcher), _Counting(counts), torch.inference_mode():
        yield counts


def llama_3_8b(capacity=2**18):
    """A runner in bfloat16, for use under `counted`."""
    config = transformers.LlamaConfig(**LLAMA_3_8B)
    with META:
        model = transformers.LlamaForCausalLM(config).bfloat16()
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    for name, module in model.named_modules():
        if name.endswith("norm"):  # they are recognised by what they compute
            module.weight = torch.nn.Parameter(torch.ones(config.hidden_size), requires_grad=False)
    kernels = in_triton()
    parts, states = Replacements(kernels, META), model.lm_head.weight.new_empty(capacity + 1, config.hidden_size)
    network = PackedNetwork(FusedDecoder(model, parts, 8192), Head(parts.pack(model.lm_head)), kernels, states)
    with counted():
        network.compute([Chain(torch.zeros(1, dtype=torch.int32).numpy(), [0])])
    return Batcher(Fit(network, None), context_length=8192, step_tokens=capacity, max_running=256)


def step_after_prompts(runner, prompts, sampling, meaning="raw"):
    """The counts for the step that gives each sequence its second token."""
    for prompt in prompts:
        sampler = Sampler(sampling, prompt, 20, meaning)
        runner.admit(Task(context=prompt, branches=[], alternatives=0, sampler=sampler, origin=Origin(), send=id))
    for _ in range(2):
        with counted() as counts:
            runner.step()
    assert [len(task.sampler.generated) for task in runner.running] == [2] * len(prompts)
    return counts
