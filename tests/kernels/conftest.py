import pytest
import torch

from logparity_kernels.selection import TWINS
from tests.support.interpreter import DEVICE, triton_kernels


@pytest.fixture
def in_triton():
    with triton_kernels() as kernels:
        yield kernels


@pytest.fixture(params=["twin", "triton"])
def kernels(request, monkeypatch):
    """Each form in turn. The twins split even the least work in three."""
    if request.param == "triton":
        yield request.getfixturevalue("in_triton")
        return
    monkeypatch.setattr("logparity_kernels.cpu.threads._WORTH_SHARING", 0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    yield TWINS


@pytest.fixture
def device(kernels):
    return torch.device("cpu") if kernels is TWINS else DEVICE


@pytest.fixture
def randn(device):
    random = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=random).to(device)
