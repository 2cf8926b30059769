"""Both forms of the norms, activations and rotary positions against float64."""

from functools import partial

import pytest
import torch
from torch.nn import functional

from logparity_kernels.layers import Activation, Norm, Rotation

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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_what_is_added_before_a_norm_stays_in_the_rows(kernels, randn, dtype):
    rows, added, norm = randn(19, 200).to(dtype), randn(19, 200).to(dtype), Norm(randn(200), randn(200), 1e-5, False)
    total = rows + added
    assert torch.equal(kernels.normalize(rows, norm, added), kernels.normalize(total, norm))
    assert torch.equal(rows, total)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("width", [7, 2100])
def test_gates(kernels, randn, dtype, width):
    values = (3 * randn(5, 2 * width)).to(dtype)
    gates, ups = values.double().chunk(2, 1)
    result = kernels.gate(values, Activation.SILU)
    torch.testing.assert_close(
        result.double(), functional.silu(gates) * ups, atol=1e-6, rtol=4 * torch.finfo(dtype).eps
    )
    assert torch.equal(kernels.gate(values[3:4], Activation.SILU), result[3:4])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("heads", "key_heads", "width", "has_norms"), [(9, 3, 20, True), (4, 4, 64, False)])
def test_rotation_and_the_store(kernels, randn, device, dtype, heads, key_heads, width, has_norms):
    angles, zeros = randn(50, width // 2), torch.zeros(width, device=device)
    norms = [Norm(randn(width), zeros, epsilon, False) if has_norms else None for epsilon in (1e-5, 0.5)]
    positions, slots = torch.tensor([[49, 0, 7], [5, 2, 0]], device=device).clone()
    projected = randn(3, heads + 2 * key_heads, width).to(dtype)
    keys, values = torch.zeros(2, 6, key_heads, width, dtype=dtype, device=device)
    rotation = Rotation(torch.stack([angles.cos(), angles.sin()], 1), *norms)
    queries = kernels.rotate_and_store(projected.flatten(1), rotation, positions, slots, keys, values)

    *given, own_values = projected.split([heads, key_heads, key_heads], 1)
    for ours, part, norm in zip((queries, keys[slots]), given, norms, strict=True):
        x = functional.rms_norm(part.double(), [width], norm.weight.double(), norm.epsilon) if norm else part.double()
        turned = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * angles[positions, None].double())
        truth = torch.cat([turned.real, turned.imag], -1)
        torch.testing.assert_close(ours.double(), truth, atol=3e-6, rtol=torch.finfo(dtype).eps)
    assert torch.equal(values[slots], own_values)
    assert not torch.stack([keys, values])[:, [1, 3, 4]].any()
