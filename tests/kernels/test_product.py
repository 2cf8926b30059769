"""Both forms of the matrix product against float64."""

import pytest
import torch

from logparity_kernels.layers import narrowest

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
# Of the rows, and of the weights.
PRECISIONS = [(F32, F32), (F32, BF16), (F32, F16), (BF16, BF16), (F16, F16)]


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


@pytest.mark.parametrize("stored", [F32, BF16, F16])
def test_packing_loses_nothing(kernels, randn, stored):
    weight = randn(37, 9).to(stored)
    assert narrowest(weight.float()).dtype == stored
    assert torch.equal(kernels.unpack(kernels.pack(narrowest(weight.float()), None)), weight)


def test_rows_of_another_width_are_named(kernels, randn):
    with pytest.raises(ValueError, match="9 inputs does not fit rows of 8"):
        kernels.multiply(randn(2, 8), kernels.pack(randn(3, 9), None))
