import importlib
import os

import numpy as np
import pytest
import torch


@pytest.fixture(scope="session")
def device():
    """Triton's interpreter runs the kernels on the CPU. scripts/test-gpu turns it off."""
    return torch.device("cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda")


@pytest.fixture
def in_triton():
    """Imports one of the Triton modules."""
    pytest.importorskip("triton", reason="Triton is built for Linux only")
    # The interpreter computes in NumPy, which warns of infinities that a GPU passes over in silence.
    with np.errstate(all="ignore"):
        yield lambda name: importlib.import_module(f"logparity_kernels.triton_{name}")


@pytest.fixture(params=["twin", "triton"])
def implementation(request):
    """Imports the head or the sampler, in each form in turn."""
    if request.param == "triton":
        return request.getfixturevalue("in_triton")
    return lambda name: importlib.import_module(f"logparity_kernels.{name}")
