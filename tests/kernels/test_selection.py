import pytest
import torch

from logparity_kernels.selection import TWINS, choose, proven
from tests.support.interpreter import DEVICE


def test_a_cpu_gets_the_twins():
    assert choose(torch.device("cpu"), torch.float32, 150) is TWINS


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_kernels_that_agree_with_their_twins_are_used(in_triton, dtype):
    assert proven(DEVICE, dtype, 150) == in_triton


@pytest.mark.parametrize(
    ("name", "function", "spoil"),
    [
        ("attention", "attend", lambda mixed: mixed * 1.05),
        ("product", "multiply", lambda result: result * 1.05),
        ("head", "project", lambda logits: logits._replace(values=logits.values + 1e-3)),
        ("head", "project", lambda logits: logits._replace(masses=logits.masses * 1.001)),
        ("head", "read", lambda reading: reading._replace(logprob=reading.logprob + 1e-3)),
        ("head", "read", lambda reading: reading._replace(top_ids=reading.top_ids.roll(1, 0))),
        ("head", "read", lambda reading: reading._replace(rank=reading.rank + 1)),
        ("sampler", "sample", lambda draw: draw._replace(scores=draw.scores * 1.01)),
    ],
)
def test_a_wrong_kernel_is_named(in_triton, monkeypatch, name, function, spoil):
    right = getattr(in_triton, function)
    monkeypatch.setattr(f"logparity_kernels.gpu.{name}.{function}", lambda *arguments: spoil(right(*arguments)))
    with pytest.raises(ArithmeticError, match=f"the {name} kernel disagrees"):
        proven(DEVICE, torch.bfloat16, 150)


def test_a_float32_product_with_the_digits_of_tf32_is_named(in_triton, monkeypatch):
    def coarse(rows, matrix):
        return in_triton.multiply(rows.half().float(), matrix)

    monkeypatch.setattr("logparity_kernels.gpu.product.multiply", coarse)
    with pytest.raises(ArithmeticError, match="the product kernel disagrees"):
        proven(DEVICE, torch.float32, 150)
