import sys

import pytest
import torch

from logparity_kernels.head import Head
from logparity_kernels.selection import Kernels, choose, proven


@pytest.fixture
def head(device):
    return Head(torch.randn(150, 16, generator=torch.Generator().manual_seed(0)).to(device))


def test_a_cpu_gets_the_twins(head):
    assert choose(torch.device("cpu"), 150, head) == Kernels()


def test_kernels_that_agree_with_their_twins_are_used(in_triton, device, head, caplog):
    assert proven(device, 150, head) == Kernels(in_triton("head").read_head, in_triton("sampler").sample)
    assert not caplog.records


@pytest.mark.parametrize("field", ["logprob", "top_ids", "rank"])
def test_a_wrong_head_gives_way_to_its_twin(in_triton, device, head, monkeypatch, caplog, field):
    def wrong(*arguments):
        reading = Kernels().read_head(*arguments)
        return reading._replace(**{field: getattr(reading, field).roll(1, 0)})

    monkeypatch.setattr(in_triton("head"), "read_head", wrong)
    assert proven(device, 150, head) == Kernels(sample=in_triton("sampler").sample)
    assert "triton_head failed its check" in caplog.text


def test_a_wrong_sampler_gives_way_to_its_twin(in_triton, device, monkeypatch, caplog):
    monkeypatch.setattr(in_triton("sampler"), "sample", lambda logits, rules: Kernels().sample(logits * 1.01, rules))
    assert proven(device, 150, None) == Kernels()
    assert "triton_sampler failed its check" in caplog.text


def test_without_triton_the_twins_run(device, head, monkeypatch, caplog):
    for name in ("head", "sampler"):
        monkeypatch.delitem(sys.modules, f"logparity_kernels.triton_{name}", raising=False)
    monkeypatch.setitem(sys.modules, "triton", None)
    assert proven(device, 150, head) == Kernels()
    assert caplog.text.count("ModuleNotFoundError") == 2
