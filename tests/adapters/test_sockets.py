"""Connections to the upstream."""

import aiohttp

from tests.support.mock_vllm import MockVllm, save_tokenizer
from tests.support.serving import in_thread, proxy_in_thread
from tests.support.wire import LEGACY


def test_a_call_that_meets_a_closing_connection_is_sent_on_another(tmp_path, monkeypatch):
    """A busy proxy may take a connection from its pool just as the server ends it for being idle."""
    server, write, closed = MockVllm(), aiohttp.BytesPayload.write_with_length, []

    async def close_first(payload, writer, length):
        if not closed and "Late" in payload.decode():
            closed.append(writer.transport.close())
        await write(payload, writer, length)

    monkeypatch.setattr(aiohttp.BytesPayload, "write_with_length", close_first)
    with in_thread(server) as url, proxy_in_thread(url, tokenizer=save_tokenizer(tmp_path)) as proxy:
        reply = proxy.post(LEGACY, json={"prompt": "Late", "max_tokens": 1})
    assert (reply.status_code, len(closed)) == (200, 1), reply.text
    assert sum((call.body or {}).get("prompt") == "Late" for call in server.received) == 1
