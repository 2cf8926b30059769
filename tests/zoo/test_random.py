"""`scripts/test-live NAME --random COUNT`: every reply to random requests is judged, half of them on each model."""

import json
import random
from collections import Counter

import pytest

from tests.zoo.random_requests import TOPICS, random_request
from tests.zoo.refusals import may_be_refused
from tests.zoo.servers import MODELS


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", metafunc.config.getoption("--seed") or [0])


def test_random_requests(request, bench, seed):
    count = request.config.getoption("--random")
    if not count:
        pytest.skip("needs --random")
    chance, refused, findings = random.Random(f"{seed} {bench.setup.model}"), Counter(), []
    for number in range(-(-count // len(MODELS))):
        asked = random_request(chance, bench.oracle, TOPICS[bench.setup.model]) | {"model": bench.setup.served_name}
        try:
            clause, _, wrong = bench.outcome(asked)
        except (AssertionError, KeyError) as error:
            clause, wrong = None, {"error": [repr(error)]}
        if clause is not None:
            refused[clause] += 1
            wrong = {} if may_be_refused(bench.setup, asked, clause) else {"refused": [bench.send(asked).text[-300:]]}
        if wrong:
            findings.append(
                f"{number}: {json.dumps(asked, ensure_ascii=False)}\n    { {c: d[0] for c, d in wrong.items()} }"
            )
    print(
        f"\n{bench.setup.model}, seed {seed}: {len(findings)} findings; refused: {dict(refused)}", *findings, sep="\n"
    )
    assert not findings, f"{len(findings)} findings"
