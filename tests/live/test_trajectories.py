"""A plain conversation as a trajectory, on every kind of server. tests/agents has the tools and the thinking."""

import pytest

from tests.support.episodes import largest_gap, read_reply, samples_of, trained
from tests.support.serving import client_for, proxy_in_process
from tests.support.wire import CHAT

QUESTIONS = ("Name a river.", "Write one odd word.", "And another?")


def test_each_sampled_token_is_trained_once(target, upstream, oracle, tmp_path):
    if upstream is None or target.key:
        pytest.skip("tests/agents runs the engine, and the middleware keeps no trajectories")
    options = ["--no-access-log", "--upstream", upstream, "--trajectories", tmp_path / "runs.db", *target.options]
    messages, sampled = [], []
    with proxy_in_process(*options) as url, client_for(url) as proxy:
        for seed, question in enumerate(QUESTIONS):
            messages.append({"role": "user", "content": question})
            body = {"messages": messages, "max_tokens": 8, "temperature": 1, "seed": seed, "stream": seed == 1}
            reply = proxy.post(f"/trajectories/plain{CHAT}", json=body | {"return_token_ids": True})
            if "chat ids" in target.refusals:
                assert (reply.status_code, reply.json()["error"]["clause"]) == (400, target.refusals["chat ids"])
                assert proxy.get("/trajectories").json()["data"] == []
                return
            message, _, ids = read_reply(reply)
            messages.append(message)
            sampled += ids
        found = samples_of(proxy, "plain")
    gap = largest_gap(oracle, found["samples"])
    print(f"\nlargest difference {gap:.1e}; {[sample['reason'] for sample in found['samples']]}")
    assert found["complete"]
    assert [token for sample in found["samples"] for token in trained(sample)] == sampled
    assert gap <= target.tolerance
