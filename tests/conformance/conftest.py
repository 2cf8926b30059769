import pytest


@pytest.fixture(autouse=True)
def _same_unseen_prompt(monkeypatch):
    """The checker's one use of real randomness would make these tests differ from run to run."""
    monkeypatch.setattr("logparity_conformance.noise.randbelow", lambda _: 4711)
