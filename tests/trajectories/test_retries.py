"""J4."""

import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.episodes import read_reply, trained
from tests.support.mock_vllm import error
from tests.support.serving import wait_until
from tests.trajectories.agent import CALL, RETRY, THOUGHT, WORD, result, user, without_thought

ASK = [user("Weather?")]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("first", "again"), [(None, RETRY), ({"idempotency-key": "a"},) * 2])
def test_a_retry_gets_the_stored_reply(agent, first, again, stream):
    call = agent.turn(ASK, THOUGHT, CALL, stream=stream, headers=first)
    replayed, _, ids = read_reply(agent.post(ASK, again, stream=stream))
    assert (replayed["tool_calls"], replayed["reasoning"], ids) == (call["tool_calls"], "Hmm.", agent.sampled[0])
    agent.turn([*ASK, replayed, result(replayed)], "Sunny.")
    assert agent.reasons() == ["start", None]


def test_a_stored_reply_has_its_alternatives_and_all_its_choices(agent, server):
    server.will_say("A", WORD)
    server.will_say("B")
    fields = {"n": 2, "logprobs": True, "top_logprobs": 2, "return_token_ids": False}
    replies = [agent.post(ASK, headers, **fields).json() for headers in (None, RETRY)]
    shown = [[(choice["message"]["content"], choice["logprobs"]) for choice in one["choices"]] for one in replies]
    assert (shown[0], replies[0]["usage"]) == (shown[1], replies[1]["usage"])
    assert sorted(len(trained(sample)) for sample in agent.read()["samples"]) == [2, 3]


def test_an_abandoned_attempt_is_not_trained(agent, server):
    """AReaL #1627, with the SDK's own time-out and retry."""
    server.gate = threading.Event()
    server.will_say("Too late.")
    agent.sampled = [server.will_say("In time.")]
    with ThreadPoolExecutor() as threads:
        threads.submit(lambda: (wait_until(lambda: not server.script), server.gate.set()))
        with openai.OpenAI(base_url=agent.url, api_key="none", timeout=1.5) as client:
            reply = client.chat.completions.create(model="mock", messages=ASK, max_tokens=50)
    assert (reply.choices[0].message.content, agent.reasons()) == ("In time.", ["start"])
    found = agent.read()
    assert ([turn["status"] for turn in found["turns"]], found["complete"]) == (["cut", "done"], True)


def test_a_retry_waits_for_an_attempt_that_a_gateway_has_kept_open(agent, server):
    server.gate = threading.Event()
    with ThreadPoolExecutor() as threads:
        first = threads.submit(agent.turn, ASK, "Once.")
        wait_until(lambda: agent.sampled and not server.script)
        assert agent.read()["problems"] == [{"turn": 0, "problem": "running"}]
        again = threads.submit(agent.post, ASK, RETRY)
        threading.Timer(0.4, server.gate.set).start()
        assert read_reply(again.result())[0]["content"] == first.result()["content"]
    assert agent.reasons() == ["start"]


def test_a_stream_that_its_client_leaves_is_kept_flagged_and_not_trained(agent, server):
    server.gate = threading.Event()
    ids = server.will_say("Half")
    body = {"messages": ASK, "stream": True, "max_tokens": 50}
    with agent.proxy.stream("POST", agent.root + "/v1/chat/completions", json=body) as reply:
        next(line for line in reply.iter_lines() if "f" in line.partition("content")[2][:10])
    wait_until(lambda: agent.read()["problems"] == [{"turn": 0, "problem": "cut"}])
    server.gate.set()
    found = agent.read()
    assert (found["samples"], found["complete"], found["turns"][0]["token_ids"]) == ([], False, ids[:-1])


@pytest.mark.parametrize(("status", "turns"), [(400, ["done"]), (500, ["done", "cut"])])
def test_a_refusal_is_no_turn_and_a_failure_is_flagged(agent, server, status, turns):
    first = agent.turn(ASK, "Fine.")

    async def fail(call):
        return error(status, "No.") if (call.body or {}).get("max_tokens") == 500 else None

    server.override = fail
    assert agent.post([*ASK, first, user("More")]).status_code >= 400
    assert [turn["status"] for turn in agent.read()["turns"]] == turns


def test_the_first_turn_can_be_taken_again(agent):
    """miles #1826"""
    agent.turn(ASK, "One.")
    second = agent.turn(ASK, "Two.")
    agent.turn([*ASK, second, user("More")], "Three.")
    assert agent.reasons() == ["start", "start", None]
    assert [[turn["turn"] for turn in sample["turns"]] for sample in agent.read()["samples"]] == [[0], [1, 2]]


def test_a_branch_shares_its_start_which_is_trained_once(agent):
    first = agent.turn(ASK, "Fine", WORD)
    start = agent.prompt + agent.sampled[0]
    for question in ("Left", "Right"):
        agent.turn([*ASK, first, user(question)], question)
    left, right = agent.read()["samples"]
    assert left["token_ids"][: len(start)] == right["token_ids"][: len(start)] == start
    assert (trained(right), right["segment"], agent.reasons()) == (agent.sampled[2], 0, ["start", None, None])


@pytest.mark.parametrize("fields", [{"seed": 1}, {"temperature": 0}])
def test_the_same_draw_is_not_trained_twice(agent, fields):
    agent.turn(ASK, CALL, **fields)
    again = agent.turn(ASK, CALL, **fields)
    agent.sampled.pop()
    agent.turn([*ASK, again, result(again)], "Sunny.", **fields)
    assert (agent.reasons(), len(agent.read()["samples"])) == (["start", None], 1)


@pytest.mark.parametrize(("keeps", "parent"), [("id", 0), ("thought", 0), ("neither", None)])
def test_siblings_that_say_the_same(agent, keeps, parent):
    first = agent.turn(ASK, THOUGHT, CALL)
    agent.turn(ASK, THOUGHT.replace("Hmm", "Aha"), CALL)
    if keeps != "id":
        first["tool_calls"][0]["id"] = "mine"
    agent.turn([*ASK, first if keeps == "thought" else without_thought(first), result(first)], "Sunny.")
    assert agent.reasons()[2] == ("ambiguous" if parent is None else None)
    assert agent.read()["turns"][2]["parent"] == parent
