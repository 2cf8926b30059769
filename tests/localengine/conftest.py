import pytest

from tests.support.interpreter import ON_GPU, triton_kernels


@pytest.fixture(params=["triton"] if ON_GPU else ["twin", "triton"])
def arithmetic(request, monkeypatch):
    """The kernels that an engine made in this test gets. Yields whether they are interpreted, and so slow."""
    if request.param == "twin" or ON_GPU:
        yield False
        return
    with triton_kernels() as kernels:
        monkeypatch.setattr("logparity_engine.path_choice.choose", lambda *_: kernels)
        yield True
