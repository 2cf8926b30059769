"""Streams whose events come faster than the proxy reads them, or slowly."""

import asyncio

import pytest

from logparity_adapters.common.joining import join_runs
from logparity_contract.entries import Chunk, Entry
from tests.sidecar.probing import REBUILT, STREAM, assert_right, both_paths, failure_of
from tests.support.replaying import END, STREAM_HEAD, framed
from tests.support.wire import CHAT, events, out_of_step

ASKED = REBUILT | STREAM | {"max_tokens": 50}


def in_reads_of(count, pause=0.03, spoil=lambda sent: sent):
    async def script(connection, reply):
        sent = spoil(reply)
        await connection.write(STREAM_HEAD)
        for start in range(0, len(sent), count):
            await connection.write(framed(b"".join(sent[start : start + count])))
            await asyncio.sleep(pause)
        await connection.write(END)

    return script


def entries_by_event(text):
    choices = (choice for event in events(text)[:-1] for choice in event["choices"])
    return [len(choice["logprobs"]["content"]) for choice in choices if choice["logprobs"]]


def test_events_that_come_in_one_read_go_on_together(start, server):
    proxy, server.script = start(), in_reads_of(100)
    text = proxy.post(CHAT, json=ASKED).text
    assert_right(ASKED, text)
    assert out_of_step(text) == []
    assert max(counts := entries_by_event(text)) <= 32
    assert len(counts) < 10


def test_the_tokens_before_a_fault_in_that_read_still_arrive(start, server):
    proxy, server.script = start(), in_reads_of(100, spoil=lambda sent: [*sent[:10], b"data: {\n\n"])
    response = proxy.post(CHAT, json=ASKED)
    assert (failure_of(response), sum(entries_by_event(response.text))) == ("upstream_error", 10)


@both_paths
def test_the_idle_time_out_counts_from_the_last_event(start, server, asked):
    proxy, server.script = start(idle_timeout=1), in_reads_of(1, pause=0.15)
    assert_right(asked | STREAM, proxy.post(CHAT, json=asked | STREAM).text)


@pytest.mark.parametrize("later", [{"reasoning": "b"}, {"content": "b", "tool_calls": [{}]}, {"content": ""}, None])
def test_only_more_of_the_same_text_is_joined(later):
    chunks = [Chunk([Entry(1)], message={"content": "a"}), Chunk([Entry(2)], message=later)]
    assert [len(chunk.entries) for chunk in join_runs(chunks)] == [1, 1]
