import copy

import pytest
import torch

from logparity_engine import weights
from tests.localengine.support import tiny

pytestmark = pytest.mark.skipif(not weights._has_onednn(), reason="blocked weights are for x86 with oneDNN")


@pytest.fixture
def heights(monkeypatch):
    """Gains the number of rows in each of oneDNN's products."""
    seen, product = set(), torch.ops.mkldnn._linear_pointwise
    monkeypatch.setattr(
        torch.ops.mkldnn, "_linear_pointwise", lambda rows, *rest: seen.add(len(rows)) or product(rows, *rest)
    )
    return seen


@torch.inference_mode()
def test_any_number_of_rows_gives_the_same_product_from_few_shapes(heights):
    model = tiny("phi")  # its head has a bias
    model.lm_head.bias.normal_()
    own = copy.deepcopy(model.lm_head)
    weights.transpose(model)
    weights.add_blocked(model)
    for count in range(130):
        states = torch.randn(1, count, 32)
        torch.testing.assert_close(model.lm_head(states), own(states))
    assert heights == {*range(4, 65, 4), *range(80, 145, 16)}


@torch.inference_mode()
def test_a_large_model_gets_no_second_copy(heights, monkeypatch):
    monkeypatch.setattr(weights, "_MOST_BLOCKED_BYTES", 1000)
    model = tiny()
    weights.add_blocked(model)
    model(torch.ones(1, 8, dtype=torch.int64))
    assert not heights
