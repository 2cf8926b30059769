"""J1 and J7."""

import pytest

from logparity._server.settings import ServeSettings
from logparity_contract.errors import SetupError
from tests.support.serving import in_thread
from tests.support.talking_vllm import TalkingVllm
from tests.trajectories.agent import RETRY, Agent, user

ASK = [user("Weather?")]
OF_TRAINERS = [("GET", "/samples"), ("POST", "/finish"), ("POST", "/verify"), ("PUT", ""), ("DELETE", "")]


def key(name):
    return {"authorization": f"Bearer {name}"}


def test_only_the_trainers_key_reads_rewards_and_changes_weights(server, own_proxy):
    with own_proxy(api_key="agents", trainer_key="trainer", pass_through=["/update_weights"]) as proxy:
        agent = Agent(proxy, server, "sleep")
        assert agent.post(ASK).status_code == 401
        agent.turn(ASK, "Fine.", headers=key("agents"))
        routes = [(method, agent.root + path) for method, path in OF_TRAINERS]
        for method, path in (*routes, ("GET", "/trajectories"), ("POST", "/update_weights")):
            assert proxy.request(method, path, headers=key("agents")).status_code == 403, path
        assert proxy.get(agent.root + "/samples", headers=key("trainer")).json()["samples"]
        assert proxy.post(agent.root + "/verify", headers={"x-api-key": "trainer"}).json()["verified_tokens"] == 6
        assert "trainer" not in {call.key for call in server.received}


@pytest.mark.parametrize("trainer", [None, "trainer"])
def test_no_key_sees_anothers_trajectories(own_proxy, trainer):
    server = TalkingVllm()
    server.models_of = lambda shown: ["mock"] if shown in ("ann", "bob", "probes") else None
    with in_thread(server) as url, own_proxy(upstream=url, upstream_api_key="probes", trainer_key=trainer) as proxy:
        agent = Agent(proxy, server, "one")
        agent.turn(ASK, "Secret.", headers=key("ann"))
        assert agent.post(ASK, key("bob") | RETRY).status_code == 404
        for method, path in OF_TRAINERS:
            assert proxy.request(method, agent.root + path, headers=key("bob")).status_code == (403 if trainer else 404)
        assert not proxy.get("/trajectories", headers=key("bob")).json().get("data")
        assert len(proxy.get("/trajectories", headers=key(trainer or "ann")).json()["data"]) == 1
        assert proxy.get(agent.root + "/samples", headers=key(trainer or "ann")).json()["samples"]


def test_a_key_that_nothing_checks_hides_nothing(agent):
    agent.turn(ASK, "Fine.", headers=key("made-up"))
    assert agent.reasons() == ["start"]


@pytest.mark.parametrize("keys", [{"api_key": "a"}, {"api_key": "a", "trainer_key": "a"}])
def test_agents_never_have_the_trainers_key(keys, tmp_path):
    with pytest.raises(SetupError, match="--trainer-key"):
        ServeSettings(upstream="http://127.0.0.1:1", trajectories=tmp_path / "runs.db", **keys)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": ASK}),
        ("/v1/responses", {"input": "Weather?"}),
        ("/v1/messages", {"messages": ASK}),
    ],
)
def test_a_header_names_the_trajectory(agent, server, path, body):
    agent.sampled = [server.will_say("Fine.")]
    assert agent.proxy.post(path, json=body, headers={"x-logparity-trajectory": agent.name}).status_code == 200
    assert agent.reasons() == ["start"]


@pytest.mark.parametrize(
    ("path", "name", "named"),
    [
        ("/v1/completions", "one", "no route"),
        ("/v1/chat/completions", "a/b", "1 to 128"),
        ("/v1/chat/completions", "", "1 to 128"),
        ("/v1/chat/completions", "x" * 129, "1 to 128"),
    ],
)
def test_what_would_go_unrecorded_is_refused(proxy, path, name, named):
    reply = proxy.post(path, json={"messages": ASK, "prompt": "a"}, headers={"x-logparity-trajectory": name})
    assert named in reply.json()["error"]["message"]


def test_a_proxy_without_a_store_says_so(own_proxy):
    with own_proxy(trajectories=None) as proxy:
        reply = proxy.post("/v1/chat/completions", json={"messages": ASK}, headers={"x-logparity-trajectory": "one"})
        assert "--trajectories" in reply.json()["error"]["message"]


PICTURE = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}]}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": [PICTURE]}, "messages"),
        ({"input_ids": [1]}, "input_ids"),
        ({"max_tokens": 10**6}, "max_tokens"),
        ({"logprobs_mode": "temperature", "temperature": 0.5}, "logprobs_mode"),
    ],
)
def test_a_refused_request_leaves_nothing_behind(agent, fields, param):
    reply = agent.post(**{"messages": ASK} | fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
    assert agent.proxy.get(agent.root + "/samples").status_code == 404


def test_a_trajectory_has_one_mode(agent):
    agent.turn(ASK, "Fine.")
    assert agent.post(ASK, logprobs_mode="temperature").json()["error"]["param"] == "logprobs_mode"


def test_a_finished_trajectory_has_its_reward_and_takes_no_turn(agent):
    agent.turn(ASK, "Fine.")
    for wrong in ({"rewrad": 1}, {"reward": "nan"}, {"metadata": {"a": "x" * 2**16}}):
        assert agent.proxy.post(agent.root + "/finish", json=wrong).status_code == 400
    agent.proxy.post(agent.root + "/finish", json={"reward": 0.5, "metadata": {"task": 3}})
    (sample,) = agent.read()["samples"]
    assert (sample["reward"], sample["metadata"], sample["mode"]) == (0.5, {"task": 3}, "raw")
    assert (agent.post(ASK).status_code, agent.post(ASK, RETRY).status_code) == (409, 200)
    agent.proxy.delete(agent.root)
    assert agent.proxy.get(agent.root + "/samples").json()["error"]["code"] == "trajectory_not_found"
