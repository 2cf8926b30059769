"""J6."""

import json
import os
import signal
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import httpx
import pytest

from logparity_contract.errors import SetupError
from tests.support.episodes import read_reply
from tests.support.serving import ROOT, client_for, free_port, in_process, serve_command, wait_until
from tests.trajectories.agent import RETRY, THOUGHT, WORD, Agent, user

ASK = [user("Weather?")]


@pytest.fixture
def process(server, tokenizer, tmp_path):
    """Starts the real command. It yields an agent, and a function that kills the proxy."""

    @contextmanager
    def start(*options):
        port = free_port()
        quiet = ["--canary-interval", "0", "--audit-rate", "0", "--no-access-log"]
        own = ["--upstream", server.url, "--tokenizer", tokenizer, "--trajectories", tmp_path / "runs.db"]
        url = f"http://127.0.0.1:{port}"
        with (
            in_process(serve_command(port, *own, *quiet, *options), f"{url}/readyz", seconds=120) as running,
            client_for(url, headers={"connection": "close"}) as proxy,
        ):
            yield Agent(proxy, server, "one"), lambda: os.killpg(running.pid, signal.SIGKILL)

    return start


@pytest.mark.heavy
def test_kill_9_loses_no_reply_that_had_ended_and_flags_a_cut_one(process, server):
    with process() as (agent, kill):
        messages = [*ASK, agent.turn(ASK, "One", WORD), user("More")]
        messages += [agent.turn(messages, "Two", WORD, stream=True), user("Again")]
        kill()
    sampled = agent.sampled
    with process() as (agent, kill), ThreadPoolExecutor() as threads:
        agent.sampled = sampled
        assert (agent.reasons(), agent.read()["complete"]) == (["start", None], True)
        server.gate = threading.Event()
        server.will_say("Never ends")
        cut = threads.submit(agent.post, messages, stream=True)
        wait_until(lambda: not server.script)
        kill()
        assert isinstance(cut.exception(), httpx.HTTPError)
    server.gate.set()
    with process() as (agent, _):
        agent.sampled = sampled
        found = agent.read()
        assert (found["problems"], found["samples"][0]["complete"]) == ([{"turn": 2, "problem": "cut"}], False)
        agent.turn(messages, "Three", stream=True, headers=RETRY)
        assert (agent.reasons(), agent.read()["complete"]) == (["start", None, None], True)


@pytest.mark.heavy
def test_workers_share_the_store(process):
    def play(agent):
        messages = list(ASK)
        for _ in range(8):
            message, _, ids = read_reply(agent.post(messages, max_tokens=3))
            assert read_reply(agent.post(messages, RETRY, max_tokens=3))[2] == ids
            agent.sampled.append(ids)
            messages += [message, user("More")]
        return agent.reasons()

    with process("--workers", "2") as (first, _), ThreadPoolExecutor(8) as threads:
        agents = [Agent(first.proxy, first.server, f"agent-{number}") for number in range(8)]
        assert list(threads.map(play, agents)) == [["start"] + [None] * 7] * 8


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_does_not_end_before_its_turn_is_stored(agent, server, store, stream):
    server.gate = threading.Event()
    with ThreadPoolExecutor() as threads, closing(sqlite3.connect(store)) as other:
        asking = threads.submit(agent.turn, ASK, "Fine.", stream=stream)
        wait_until(lambda: agent.sampled and not server.script)
        other.execute("BEGIN IMMEDIATE")
        server.gate.set()
        time.sleep(0.5)
        assert not asking.done()
        other.rollback()
        assert asking.result()["content"] == "Fine."


def test_a_turn_without_its_history_is_no_whole_trajectory(agent, server, own_proxy):
    messages = [*ASK, agent.turn(ASK, "One."), user("More")]
    with own_proxy() as replica:
        there = Agent(replica, server, agent.name)
        messages += [there.turn(messages, "Two."), user("Again")]
        agent.turn(messages, "Three.")
        assert (there.reasons(), agent.reasons()) == (["unknown_history"], ["start", "unknown_history"])
        for found in (there.read(), agent.read()):
            assert not any(one["complete"] for one in (found, *found["samples"]))


def test_a_trajectory_that_the_trainer_has_started_may_begin_with_examples(agent):
    agent.proxy.put(agent.root)
    examples = [user("Hot?"), {"role": "assistant", "content": "No."}, *ASK]
    agent.turn(examples, "One.")
    agent.turn(examples, "Two.")
    assert (agent.reasons(), agent.read()["complete"]) == (["start", "start"], True)
    assert agent.proxy.put(agent.root).status_code == 409


def test_a_full_store_refuses_and_drops_nothing(server, own_proxy):
    with own_proxy(trajectory_max_size=100_000) as proxy:
        agents = [Agent(proxy, server, f"agent-{number}") for number in range(6)]
        replies = [agent.post([user("x" * 5000)], max_tokens=3) for agent in agents]
        kept = [reply.status_code for reply in replies].count(200)
        assert 2 <= kept < 6
        assert (replies[-1].status_code, replies[-1].json()["error"]["code"]) == (507, "trajectory_store_full")
        assert all(agent.read()["samples"] for agent in agents[:kept])
        for agent in agents[:2]:
            assert proxy.delete(agent.root).status_code == 200
        assert agents[-1].post(ASK, max_tokens=3).status_code == 200


def test_only_what_has_been_read_expires(server, own_proxy):
    with own_proxy(trajectory_expiry=0.5) as proxy:
        read, unread, changed, rewarded = (Agent(proxy, server, name) for name in ("read", "unread", "on", "rewarded"))
        for agent in (read, unread, changed, rewarded):
            agent.turn(ASK, "Fine.")
        for agent in (changed, rewarded):
            agent.read()
        changed.turn(ASK, "More.")
        proxy.post(rewarded.root + "/finish", json={"reward": 1})
        read.read()
        wait_until(lambda: len(proxy.get("/trajectories").json()["data"]) < 4)
        assert [one["id"] for one in proxy.get("/trajectories").json()["data"]] == ["on", "rewarded", "unread"]


def test_a_turn_may_be_the_first_to_meet_its_own_expiry(server, own_proxy):
    with own_proxy(trajectory_expiry=0.1) as proxy:
        agent = Agent(proxy, server, "late")
        messages = [*ASK, agent.turn(ASK, "Fine."), user("And now?")]
        agent.read()
        time.sleep(1.2)  # any request in this time would have dropped it
        agent.turn(messages, "More.")
        assert agent.read()["problems"] == [{"turn": 0, "problem": "unknown_history"}]


@pytest.mark.parametrize("thought", ["", THOUGHT], ids=["one segment", "a segment a turn"])
def test_the_store_grows_with_the_tokens(agent, store, thought):
    messages, sizes = list(ASK), []
    with closing(sqlite3.connect(store)) as reading:
        for _ in range(100):
            messages += [agent.turn(messages, thought, *[WORD] * 20), user("Tell me more about it. " * 4)]
            query = "SELECT sum(length(reply)) FROM turns JOIN trajectories ON trajectory = key WHERE id = ?"
            sizes += reading.execute(query, (agent.name,)).fetchone()
    assert len(agent.read()["samples"]) == (100 if thought else 1)
    assert sizes[99] < 11 * sizes[9]


@pytest.mark.parametrize(
    ("statement", "named"),
    [
        ("PRAGMA user_version = 2", "version 2"),
        ("PRAGMA application_id = 7", "another program"),
        (None, "not a database"),
    ],
)
def test_a_file_that_is_no_store_of_this_release_is_named_and_left_alone(own_proxy, tmp_path, statement, named):
    file = tmp_path / "runs.db"
    if statement is None:
        file.write_text("My notes. " * 100)
    else:
        with own_proxy():
            assert file.stat().st_mode & 0o077 == 0
        with closing(sqlite3.connect(file)) as connection:
            connection.execute(statement)
    before = file.read_bytes()
    with pytest.raises(SetupError, match=named), own_proxy():
        pass
    assert file.read_bytes() == before


def test_a_store_of_version_1_opens_whole_and_goes_on(server, own_proxy, tmp_path):
    stored = ROOT / "tests/compatibility/trajectories-1"
    with closing(sqlite3.connect(tmp_path / "runs.db")) as connection:
        connection.executescript((stored / "store.sql").read_text())
    before = json.loads((stored / "samples.json").read_text())
    with own_proxy() as proxy:
        agent = Agent(proxy, server, "one")
        assert agent.read() == before
        first, second, third = (turn["message"] for turn in before["turns"])
        agent.turn([user("Hi"), first, user("More"), second, user("Again"), third, user("Last")], "D", tools=None)
        assert agent.prompt[: len(before["samples"][1]["token_ids"])] == before["samples"][1]["token_ids"]
