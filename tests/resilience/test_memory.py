"""No request, and no crowd of them, takes the process past --max-memory."""

import asyncio
import random
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import orjson
import pytest

from logparity._server import memory_limit
from logparity._server.settings import ServeSettings
from logparity_adapters.tokenizing.codecs import JsonCodec
from logparity_contract.errors import ApiError, SetupError
from logparity_contract.memory import MIB
from logparity_proxy.web.memory import MemoryBudget, Share
from tests.resilience.asking import PLAIN_CHAT, TEMPERED, holding, is_ours, is_right
from tests.sidecar.probing import connect, failure_of, metric, wire_form
from tests.support import extremes, largest
from tests.support.mock_vllm import BEST, PIECES, true_value
from tests.support.serving import client_for, wait_until
from tests.support.wire import CHAT, LEGACY, reply_of

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
LEAST = {"max_memory": "256MiB"}  # which leaves 72 MiB for requests


@on_linux
@pytest.mark.heavy
def test_requests_at_and_past_every_limit_are_served_or_clearly_refused(tokenizer):
    chance, outcomes = random.Random(0), Counter()
    with extremes.capped_proxy(tokenizer, "--queue-timeout", 3) as (url, process), client_for(url) as proxy:
        with ThreadPoolExecutor(4) as pool:
            for _ in range(12):
                drawn = [extremes.draw(chance) for _ in range(4)]
                for result in pool.map(lambda asked: extremes.send(url, *asked, seconds=8), drawn):
                    assert result.status in (None, 200, 400, 413, 503), result
                    assert result.error is None or result.error["code"] not in (None, "not_ready"), result
                    outcomes[result.error["code"] if result.error else result.status] += 1
                assert 0 < extremes.peak_megabytes(process) < extremes.GIB
        wait_until(lambda: metric(proxy, "memory_reserved_bytes") == 0, 60)
        assert is_right(proxy.post(LEGACY, json=TEMPERED))
        print(dict(outcomes), f"peak {extremes.peak_megabytes(process):.0f} MB")
    assert outcomes.keys() >= {200, "memory_limit_exceeded", "invalid_value", "context_length_exceeded"}


@on_linux
@pytest.mark.heavy
def test_every_field_of_every_route_at_its_largest_stays_within_a_gibibyte(tokenizer, tmp_path):
    options = ("--queue-timeout", 3, "--trajectories", tmp_path / "runs.db")
    with extremes.capped_proxy(tokenizer, *options) as (url, process), client_for(url) as proxy:
        outcomes = Counter()
        for name, path, body in largest.every_field(random.Random(0), (100_000, 1_500_000, 12_000_000)):
            outcomes[status := extremes.send(url, path, body, seconds=1).status] += 1
            wait_until(lambda: metric(proxy, "requests_in_flight") == 0, 120)
            assert status in (None, 200, 400, 404, 413) or (status, path) == (422, "/v1/systemone"), name
            assert extremes.peak_megabytes(process) < extremes.GIB, name
        assert is_right(proxy.post(LEGACY, json=TEMPERED))
        print(dict(outcomes), f"peak {extremes.peak_megabytes(process):.0f} MB")
    assert min(outcomes[status] for status in (200, 400, 413)) > 50


@on_linux
@pytest.mark.heavy
def test_an_echo_of_128000_tokens_is_served_within_a_gibibyte(tokenizer):
    asked = extremes.long_echo(128_000)
    with extremes.capped_proxy(tokenizer) as (url, process), client_for(url) as proxy:
        listed = orjson.loads(proxy.post(LEGACY, json=asked).content)["choices"][0]["logprobs"]
        assert extremes.peak_megabytes(process) < extremes.GIB
    assert listed["tokens"] == [PIECES[token].decode() for token in asked["prompt"]]
    assert listed["token_logprobs"] == [None, *[true_value(1000)] * 127_999]
    assert {len(top) for top in listed["top_logprobs"][1:]} == {21}


@pytest.mark.parametrize("form", [{}, {"stream": True}], ids=["whole", "stream"])
def test_a_reply_in_pieces_is_the_same_reply(start, server, form):
    asked = extremes.long_echo(700) | {"n": 3, "max_tokens": 2} | form
    response = start(server).post(LEGACY, json=asked)
    assert "content-length" not in response.headers
    for index, choice in enumerate(reply_of(asked, response.text)["choices"]):
        listed = choice["logprobs"]
        assert (choice["index"], "".join(listed["tokens"])) == (index, choice["text"])
        assert listed["token_logprobs"] == [None, *[true_value(1000)] * 699, *[true_value(BEST)] * 2]
        assert listed["top_logprobs"][699][" w319"] == true_value(319)
        assert len(listed["text_offset"]) == len(listed["top_logprobs"]) == 702


def test_a_long_chat_reply_keeps_every_entry(start, server):
    asked = PLAIN_CHAT | {"max_tokens": 2500, "logprobs": True, "top_logprobs": 20}
    entries = start(server).post(CHAT, json=asked).json()["choices"][0]["logprobs"]["content"]
    assert entries == [entries[0]] * 2500
    assert [other["logprob"] for other in entries[0]["top_logprobs"]] == [true_value(BEST + n) for n in range(20)]


def test_a_request_that_can_never_fit_is_refused_before_any_call(start, server):
    proxy = start(server, canary_interval=0, **LEAST)
    for asked in (extremes.long_echo(100_000), TEMPERED | {"n": 128, "max_tokens": 9000, "ignore_eos": True}):
        server.received.clear()
        response = proxy.post(LEGACY, json=asked)
        assert (response.status_code, failure_of(response)) == (413, "memory_limit_exceeded")
        assert "--max-memory" in response.text
        assert not [call for call in server.received if call.path == LEGACY]


def test_a_reply_that_outgrows_what_was_foreseen_is_refused_as_it_arrives(start, server):
    asked = PLAIN_CHAT | {"max_tokens": 60_000, "logprobs": True, "top_logprobs": 20}
    assert failure_of(start(server, **LEAST).post(CHAT, json=asked)) == "memory_limit_exceeded"


def test_a_request_waits_for_memory_while_small_ones_pass(start, server):
    proxy = start(server, **LEAST)
    large = extremes.long_echo(12_000) | {"prompt": [5, 6] * 6000}
    with ThreadPoolExecutor() as pool:
        with holding(server, is_ours) as started:
            replies = [pool.submit(proxy.post, LEGACY, json=large) for _ in range(2)]
            wait_until(lambda: started and metric(proxy, "requests_in_flight") == 2)
            assert proxy.post(CHAT, json=PLAIN_CHAT).status_code == 200
            assert len(started) == 1
        assert [reply.result().status_code for reply in replies] == [200, 200]
    wait_until(lambda: metric(proxy, "memory_reserved_bytes") == 0)


def test_an_upload_without_a_key_is_never_held(start, server):
    server.models_of = {"good": ["mock"]}.get
    with connect(start(server, upstream_api_key="good"), wire_form({"user": "x" * MIB})[:1000]) as upload:
        assert upload.recv(12) == b"HTTP/1.1 401"


def test_uploads_count_as_they_arrive(start, server):
    proxy, begun = start(server, queue_timeout=0.1, **LEAST), wire_form({"user": "x" * 30 * MIB})[: 14 * MIB]
    with ExitStack() as stack:
        for _ in range(2):
            stack.enter_context(connect(proxy, begun))
        wait_until(lambda: 55 * MIB < metric(proxy, "memory_reserved_bytes") < 58 * MIB)
        assert stack.enter_context(connect(proxy, begun)).recv(12) == b"HTTP/1.1 503"
    wait_until(lambda: metric(proxy, "memory_reserved_bytes") == 0)


@pytest.mark.parametrize(("path", "fields"), [(LEGACY, {"logprobs": 0}), ("/v1/choices", {"options": ["a"]})])
def test_a_prompt_far_past_the_context_is_not_all_tokenized(start, server, monkeypatch, path, fields):
    proxy, lengths, ids = start(server), [], JsonCodec.ids
    monkeypatch.setattr(JsonCodec, "ids", lambda self, text: (lengths.append(len(text)), ids(self, text))[1])
    assert failure_of(proxy.post(path, json=fields | {"prompt": "the fox " * 10**6})) == "context_length_exceeded"
    assert sum(lengths) < 200_000


@pytest.mark.anyio
async def test_requests_that_wait_for_each_others_memory_do_not_all_time_out():
    budget = MemoryBudget(100, 1000, lambda: None)

    async def grow(allowance):
        try:
            await allowance.use(40)
            await asyncio.sleep(0)
            await allowance.use(40)
        finally:
            allowance.close()

    async with asyncio.timeout(10):
        first, second = await asyncio.gather(*(grow(Share(budget)) for _ in range(2)), return_exceptions=True)
    assert first is None
    assert isinstance(second, ApiError)
    assert second.code == "overloaded"


@pytest.mark.parametrize(("written", "limit"), [("1073741824\n", 2**30), ("max\n", None), (f"{2**63 - 4096}\n", None)])
def test_the_default_is_the_containers_limit(monkeypatch, tmp_path, written, limit):
    monkeypatch.setattr(memory_limit, "_LIMIT_FILES", [tmp_path / "other", tmp_path / "limit"])
    without = memory_limit.default_limit()
    (tmp_path / "limit").write_text(written)
    assert ServeSettings(upstream="http://a", workers=2).limits.memory_bytes == (limit or without) // 2


@pytest.mark.parametrize("given", ["1024", "0", "lots"])
def test_a_size_that_cannot_be_meant_is_named(given):
    with pytest.raises(SetupError, match="--max-memory"):
        ServeSettings.load(upstream="http://a", max_memory=given)
