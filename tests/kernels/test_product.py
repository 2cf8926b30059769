"""Both forms of the matrix product against float64."""

import os
import subprocess
import sys

import pytest
import torch

from logparity_kernels.cpu import product
from logparity_kernels.layers import narrowest

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
# Of the rows, and of the weights.
PRECISIONS = [(F32, F32), (F32, BF16), (F32, F16), (BF16, BF16), (F16, F16)]
WITH_THE_OTHER_PANELS = """
import sys, torch
from logparity_kernels.cpu import lanes
lanes.HAS_WIDE_REGISTERS = not lanes.HAS_WIDE_REGISTERS
from logparity_kernels.cpu.product import multiply, pack
rows, weights, bias = torch.load(sys.argv[1])
matrices = [pack(weight, bias) for weight in weights]
torch.save([(matrix.packed.shape[2], multiply(rows, matrix)) for matrix in matrices], sys.argv[1])
"""


@pytest.mark.parametrize(("dtype", "stored"), PRECISIONS)
def test_a_result_is_rounded_once_from_float32_and_alike_in_any_batch(kernels, randn, dtype, stored):
    rows, weight, bias = randn(135, 200).to(dtype), (randn(77, 200) / 14).to(stored), randn(77)
    matrix = kernels.pack(weight, bias)
    result = kernels.multiply(rows, matrix)
    truth = rows.double() @ weight.double().T + bias
    assert result.dtype == dtype
    torch.testing.assert_close(result.double(), truth, atol=2e-6, rtol=torch.finfo(dtype).eps / 2)
    for start, end in ((134, 135), (3, 5), (60, 63), (9, 13), (1, 6), (100, 131)):
        assert torch.equal(kernels.multiply(rows[start:end], matrix), result[start:end])


@pytest.mark.parametrize(("count", "outputs", "inputs"), [(1, 1, 1), (7, 16, 96), (50, 17, 3000), (2, 8200, 5)])
def test_ragged_sizes(kernels, randn, count, outputs, inputs):
    rows, weight = randn(1, count, inputs), randn(outputs, inputs) / inputs**0.5
    result = kernels.multiply(rows, kernels.pack(weight, None))
    torch.testing.assert_close(result.double(), rows.double() @ weight.double().T, atol=3e-6, rtol=0)


def test_bfloat16_weights_give_the_bits_of_their_float32_copy(kernels, randn):
    rows, weight = randn(5, 200), randn(77, 200).bfloat16()
    narrow, wide = (kernels.multiply(rows, kernels.pack(stored, None)) for stored in (weight, weight.float()))
    assert torch.equal(narrow, wide)


def test_a_cpus_product_has_the_same_bits_with_and_without_avx512(tmp_path):
    random = torch.Generator().manual_seed(0)
    rows, weight, bias = (torch.randn(shape, generator=random) for shape in ((16, 700), (77, 700), (77,)))
    weights, exchange = [weight, weight.bfloat16()], tmp_path / "tensors"
    torch.save((rows, weights, bias), exchange)
    own_cache = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}  # this CPU must never load that machine code
    subprocess.run([sys.executable, "-c", WITH_THE_OTHER_PANELS, exchange], env=own_cache, check=True)
    for stored, (width, result) in zip(weights, torch.load(exchange), strict=True):
        matrix = product.pack(stored, bias)
        assert {width, matrix.packed.shape[2]} == {16, 32}
        assert torch.equal(product.multiply(rows, matrix), result)


@pytest.mark.parametrize("stored", [F32, BF16, F16])
def test_packing_loses_nothing(kernels, randn, stored):
    weight = randn(37, 9).to(stored)
    assert narrowest(weight.float()).dtype == stored
    assert torch.equal(kernels.unpack(kernels.pack(narrowest(weight.float()), None)), weight)


def test_rows_of_another_width_are_named(kernels, randn):
    with pytest.raises(ValueError, match="9 inputs does not fit rows of 8"):
        kernels.multiply(randn(2, 8), kernels.pack(randn(3, 9), None))
