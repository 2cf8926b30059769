"""examples/train.py: TRL trains on the samples, and the engine follows its weights."""

import re
import sys

import pytest

from tests.clients.running import run
from tests.support.episodes import samples_of
from tests.support.serving import ROOT, client_for, installed, proxy_in_process


def test_trl_sees_an_importance_ratio_of_one(setup, tmp_path):
    if (setup.server, setup.model) != ("engine", "thinker"):
        pytest.skip("only the engine takes new weights from the example")
    options = ["--engine", setup.folder, "--preset", "rl", "--trajectories", tmp_path / "runs.db", "--no-access-log"]
    with proxy_in_process(*options, "--checkpoints", tmp_path) as url, client_for(url) as proxy:
        script = ROOT / "examples/train.py"
        ended = run(sys.executable, script, url, setup.folder, tmp_path, PYTHONPATH=str(installed("trl-trainer")))
        assert ended.returncode == 0, ended.stderr[-3000:]
        found = [samples_of(proxy, one["id"]) for one in proxy.get("/trajectories").json()["data"]]
        verified = [proxy.post(f"/trajectories/{one['id']}/verify").json() for one in found]
    gaps = list(map(float, re.findall(r"is 1 within (\S+)", ended.stdout)))
    print(f"\nThe ratio is 1 within {gaps}")
    assert len(gaps) == 4
    assert max(gaps) <= 1e-3
    # The steps have moved the weights, or the ratios would show nothing.
    opening = {one["samples"][0]["weight_versions"][0]: _first_value(one) for one in found if _thinks(one, found)}
    assert len(opening) == 4
    assert max(opening.values()) - min(opening.values()) > 2e-3
    assert sum(len(one["turns"]) > 1 for one in found) >= 8
    assert sum("weights_changed" in one["not_verifiable"] for one in verified) == 24
    assert max(one["largest_gap"] or 0 for one in verified) <= 1e-4


def _first_value(found):
    sample = found["samples"][0]
    return sample["logprobs"][sample["turns"][0]["start"]]


def _thinks(one, found):
    """Whether it opens with the usual token."""
    firsts = [other["samples"][0]["token_ids"][other["samples"][0]["turns"][0]["start"]] for other in found]
    return firsts[found.index(one)] == max(firsts, key=firsts.count)
