"""`scripts/test-live NAME --random COUNT --family FAMILY`: random requests, shared among the families."""

import random

import pytest

from tests.families.cases import thinking
from tests.families.scripts import ANSWERS, CALLS, TOOLS
from tests.families.table import FAMILIES
from tests.families.verifying import Trial, assert_none
from tests.zoo.random_requests import STOPS, Topics, random_request

# The contract does not say whether a stop string is met inside a special token's name.
_STOPS = (*(stop for stop in STOPS if stop not in ("e", "think")), "y")
_ONLY_IN_CHAT = {"prompt", "n", "prompt_logprobs", "return_token_ids"}


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", metafunc.config.getoption("--seed") or [0])


def test_random_requests(request, bench, seed):
    count, family = request.config.getoption("--random"), bench.family
    if not count:
        pytest.skip("needs --random")
    share = -(-count // len(request.config.getoption("--family") or FAMILIES))
    switches = ((0.5, thinking(family, True)), (0.5, thinking(family, False)))
    topics = Topics(ANSWERS, switches, TOOLS if family.has_tools else None, tuple(CALLS), _STOPS)
    chance = random.Random(f"{seed} {bench.setup.model}")
    requests = [random_request(chance, bench.oracle, topics) for _ in range(share)]
    trials = [Trial(asked, asked["temperature"] == 0 and not _ONLY_IN_CHAT & asked.keys()) for asked in requests]
    assert_none(bench.findings(trials))
