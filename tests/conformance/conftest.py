from itertools import count

import pytest


@pytest.fixture(autouse=True)
def _same_unseen_prompt(monkeypatch):
    """The checker's one use of real randomness would make these tests differ from run to run."""
    numbers = count(4711)
    monkeypatch.setattr("logparity_conformance.prompts.randbelow", lambda _: next(numbers))
