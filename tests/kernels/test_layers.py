"""Both forms of the norms and activations against float64."""

from functools import partial

import pytest
import torch
from torch.nn import functional

from logparity_kernels.layers import Activation, Norm

TRUTHS = {
    Activation.SILU: functional.silu,
    Activation.GELU: functional.gelu,
    Activation.GELU_TANH: partial(functional.gelu, approximate="tanh"),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("width", "centred"), [(5, True), (200, False), (2100, True)])
def test_norms(kernels, randn, dtype, width, centred):
    rows, norm = (randn(19, width) + 2).to(dtype), Norm(randn(width), randn(width), 1e-5, centred)
    rows[3] *= 1e-3
    x = rows.double() - (rows.double().mean(1, keepdim=True) if centred else 0)
    truth = x / (x.square().mean(1, keepdim=True) + 1e-5).sqrt() * norm.weight + norm.bias
    result = kernels.normalize(rows, norm)
    torch.testing.assert_close(result.double(), truth, atol=3e-6, rtol=torch.finfo(dtype).eps / 2)
    assert torch.equal(kernels.normalize(rows[17:18], norm), result[17:18])


@pytest.mark.parametrize("activation", Activation)
def test_activations(kernels, device, activation):
    values = torch.cat([torch.linspace(-12, 12, 2999), torch.tensor([-1e4, -100, 100, 1e4])]).view(-1, 7).to(device)
    result = kernels.activate(values, activation)
    torch.testing.assert_close(result.double(), TRUTHS[activation](values.double()), atol=3e-7, rtol=3e-7)
    assert all(torch.equal(kernels.activate(values[row], activation), result[row]) for row in range(0, 429, 40))
    assert kernels.activate(values[0] * torch.nan, activation).isnan().all()
