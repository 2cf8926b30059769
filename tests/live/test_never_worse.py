"""A server with a dialect: what it gets right alone is served, nothing served is wrong, and no call ends it."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.live.cases import CASES, chat, legacy
from tests.live.verifying import refused_clause
from tests.support.judge import Judge, violations
from tests.support.serving import client_for, proxy_in_process
from tests.support.wire import CHAT, LEGACY, events, reply_of

# By target: the fields that switch its own sampling defaults off, and how many replies it gets right at the least.
_BARE = {"llama-cpp-python": ({"repeat_penalty": 1, "top_k": 0, "top_p": 1, "min_p": 0}, 50)}
# A lone space is spelled like a space that begins an emoji.
_CASES = CASES | {
    "chat with lone spaces": chat(say="Count from 1 to 5.", max_tokens=14),
    "legacy with lone spaces": legacy(prompt="1, 2, 3,", logprobs=5, max_tokens=6),
    "legacy with lone spaces, sampled": legacy(prompt="The year was", temperature=0.8, seed=1, max_tokens=6),
    "legacy with a lone space of no rank": legacy(logit_bias={"216": 100}, logprobs=1, max_tokens=1),
    "legacy with no alternatives": legacy(prompt="1, 2, 3,", logprobs=0),
}
_OF_SUBSTANCE = {"V1", "V2", "V3", "V4", "V9", "T1", "T2", "T3", "C1", "C4", "C5", "L1", "L3", "B1", "F5"}


def is_right_in_substance(oracle, request, response, tolerance):
    """Its tokens and values are true. Missing bytes, a pick added to a list, offsets and endings are forgiven."""
    if response.status_code != 200:
        return False
    try:
        reply = reply_of(request, response.text)
        for choice in reply["choices"]:
            for entry in (choice["logprobs"] or {}).get("content", ()):
                entry["top_logprobs"] = entry["top_logprobs"][: request["top_logprobs"]]
                for token in (entry, *entry["top_logprobs"]):
                    token["bytes"] = list(token["token"].encode())
        return _OF_SUBSTANCE.isdisjoint(Judge(oracle, request, tolerance).judge(reply))
    except (LookupError, TypeError, ValueError):  # no client could read it either
        return False


def test_what_the_server_gets_right_is_served(target, upstream, proxy, oracle):
    if target.name not in _BARE:
        pytest.skip("only for a server that gets some logprobs right through a dialect")
    neutral, least = _BARE[target.name]
    right_alone, served, sent = set(), set(), 0
    with client_for(upstream, headers={"connection": "close"}) as server:
        for name, case in _CASES.items():
            for stream in case.streams if target.runs(case) else ():
                request, sent = case.request(oracle, stream=stream), sent + 1
                response = proxy.post(case.path, json=request)
                if refused_clause(request, response) is None:
                    assert violations(oracle, request, response.text, target.tolerance) == {}, name
                    served.add((name, stream))
                if request.get("max_tokens") == 0:  # it reads that as no limit
                    continue
                limit = {"max_tokens": request["max_completion_tokens"]} if "max_completion_tokens" in request else {}
                try:
                    alone = server.post(case.path, json=neutral | limit | request)
                except httpx.TransportError:  # it breaks off a stream for a faulty request
                    continue
                if is_right_in_substance(oracle, request, alone, target.tolerance):
                    right_alone.add((name, stream))
    print(f"\nOf {sent} requests, {len(right_alone)} are right on {target.name} alone, and {len(served)} behind us")
    assert len(right_alone) >= least
    assert right_alone - served == set()


def test_a_reply_can_be_continued_and_the_server_lives(target, proxy, oracle):
    if not target.name.startswith("mlx-lm"):
        pytest.skip("only mlx-lm dies of a prompt that it has cached whole")
    request = legacy(prompt="Monday, Tuesday,", max_tokens=2).request(oracle)
    for _ in range(3):
        response = proxy.post(LEGACY, json=request)
        assert violations(oracle, request, response.text, target.tolerance) == {}
        request = request | {"prompt": request["prompt"] + response.json()["choices"][0]["text"]}


@pytest.mark.parametrize("rival", ["a completion", "another client"])
def test_a_reply_can_be_continued_while_others_ask_for_it(target, upstream, proxy, oracle, rival):
    if not target.name.startswith("mlx-lm"):
        pytest.skip("only mlx-lm dies of a prompt that it has cached whole")
    first = legacy(prompt="January, February,", max_tokens=1).request(oracle)
    continued = first | {"prompt": first["prompt"] + proxy.post(LEGACY, json=first).json()["choices"][0]["text"]}

    def ask_again(server):
        if rival == "a completion":
            return [proxy.post(LEGACY, json=first) for _ in range(6)]
        bare = {name: first[name] for name in ("model", "prompt", "max_tokens", "temperature")}
        return [server.post(LEGACY, json=bare) for _ in range(3)]

    with client_for(upstream) as server, ThreadPoolExecutor() as pool:
        others = pool.submit(ask_again, server)
        replies = [proxy.post(LEGACY, json=continued) for _ in range(4)]
    assert {reply.status_code for reply in (*replies, *others.result())} == {200}
    for reply in replies:
        assert violations(oracle, continued, reply.text, target.tolerance) == {}


def test_a_plain_stream_needs_no_tokenizer_and_outlasts_other_calls(target, upstream, oracle, tmp_path):
    if target.name not in ("llama-cpp-python", "mlx-lm"):
        pytest.skip("only for the servers with a dialect")
    request = {"model": oracle.name, "messages": [{"role": "user", "content": "Tell a story."}], "temperature": 0}
    with client_for(upstream) as server:
        alone = server.post(CHAT, json=request | {"max_tokens": 24}).json()["choices"][0]["message"]["content"]
    request |= {"max_completion_tokens": 24, "stream": True}
    with (
        proxy_in_process("--no-access-log", "--upstream", upstream, "--tokenizer", tmp_path) as url,
        client_for(url) as proxy,
        ThreadPoolExecutor() as pool,
    ):
        replies = list(pool.map(lambda _: proxy.post(CHAT, json=request), range(3)))
    for reply in replies:
        assert reply.headers["x-logparity-repairs"] == "none"
        assert "logparity" not in reply.text
        assert reply_of(request, reply.text)["choices"][0]["message"]["content"] == alone
        assert len(events(reply.text)) > 20
