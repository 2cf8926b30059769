"""A vLLM made of captures, on a bare socket: fast enough to benchmark against, and free to break HTTP on purpose.

Probes and recorded requests get their recorded replies. Any other chat request gets `max_tokens` entries of one long
real reply, starting at `seed`. Run as a module it serves on the port given.
"""

import asyncio
import sys
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

import httptools
import orjson
import uvloop

from tests.support import captures

LONG_REQUEST = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "messages": [{"role": "user", "content": "Tell a long story about a lighthouse."}],
    "temperature": 0,
    "logprobs": True,
    "top_logprobs": 20,
    "max_tokens": 256,
}
BY_ID = {"return_token_ids": True, "return_tokens_as_token_ids": True}
STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
END = b"0\r\n\r\n"


def framed(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


def whole(body, status=200, headers=b"content-type: application/json\r\n"):
    return b"HTTP/1.1 %d X\r\n%scontent-length: %d\r\n\r\n%s" % (status, headers, len(body), body)


@cache
def long_reply(by_id):
    return captures.response_of(captures.load("vllm", "long")["exchanges"][by_id]).json()


def positions(start, count):
    return [(start + offset) % len(long_reply(False)["choices"][0]["logprobs"]["content"]) for offset in range(count)]


def _part(asked, places, key, finish):
    by_id = bool(asked.get("return_tokens_as_token_ids"))
    (source,), (plain,) = long_reply(by_id)["choices"], long_reply(False)["choices"]
    text = "".join(plain["logprobs"]["content"][at]["token"] for at in places)
    choice = {"index": 0, key: {"role": "assistant", "content": text}, "logprobs": None, "finish_reason": finish}
    if asked.get("logprobs"):
        entries, count = (source["logprobs"]["content"][at] for at in places), asked.get("top_logprobs", 0)
        choice["logprobs"] = {"content": [entry | {"top_logprobs": entry["top_logprobs"][:count]} for entry in entries]}
    return choice | ({"token_ids": [source["token_ids"][at] for at in places]} if by_id else {})


def reply_to(asked):
    """The body of an unstreamed reply, or a list of events."""
    places = positions(asked.get("seed", 0), asked.get("max_tokens") or asked["max_completion_tokens"])
    source = long_reply("return_token_ids" in asked)
    usage = {"prompt_tokens": source["usage"]["prompt_tokens"], "completion_tokens": len(places)}
    usage["total_tokens"] = sum(usage.values())
    if not asked.get("stream"):
        return orjson.dumps(source | {"choices": [_part(asked, places, "message", "length")], "usage": usage})
    head = {name: source[name] for name in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    finishes = [None] * (len(places) - 1) + ["length"]
    chunks = [head | {"choices": [_part(asked, [at], "delta", end)]} for at, end in zip(places, finishes, strict=True)]
    chunks[0]["prompt_token_ids"] = source["prompt_token_ids"]
    chunks += [head | {"choices": [], "usage": usage}] if asked.get("stream_options") else []
    return [b"data: %s\n\n" % data for data in (*map(orjson.dumps, chunks), b"[DONE]")]


@dataclass
class Received:
    path: str
    headers: dict
    body: bytes


class Replaying:
    """`script(connection, reply)`, if set, is awaited in place of sending a chat reply. `pause` is between events."""

    def __init__(self, server="vllm", *recorded, pause=0.0, remembers=True, other_probes=()):
        exchanges = [*captures.load(server, "probe")["exchanges"], *other_probes]
        for name in recorded:
            exchanges += captures.load(server, name)["proxied"]
        self._replayer = captures.Replayer(exchanges)
        self.script, self.pause = None, pause
        self.received = [] if remembers else None
        self.connections, self.running = set(), set()
        self.reply = lru_cache(300)(self._reply)

    def chats(self):
        """Without the probe's, which generate one token to see a prompt."""
        calls = [call for call in self.received if call.path == "/v1/chat/completions"]
        return [call for call in calls if b'"max_tokens":1,' not in call.body]

    def _reply(self, path, body):
        try:
            recorded = self._replayer.find(path, body or None)["response"]
        except AssertionError:
            if path == "/v1/chat/completions":
                return reply_to(orjson.loads(body))
            return 200 if path == "/health" else 404, b"{}"
        if recorded["content_type"].startswith("text/event-stream"):
            return [recorded["text"].encode()]
        return recorded["status"], recorded["text"].encode()

    async def listen(self, port, tls=None):
        loop = asyncio.get_running_loop()
        return await loop.create_server(lambda: Connection(self), "127.0.0.1", port, backlog=4096, ssl=tls)

    @contextmanager
    def in_thread(self, port=0, tls=None):
        loop = uvloop.new_event_loop()
        listener = loop.run_until_complete(self.listen(port, tls))
        thread = threading.Thread(target=loop.run_forever, daemon=True)
        thread.start()

        async def die():
            listener.close()
            for connection in list(self.connections):
                connection.transport.abort()
            await asyncio.sleep(0.01)

        try:
            yield f"http{'s' if tls else ''}://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        finally:
            asyncio.run_coroutine_threadsafe(die(), loop).result()
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()


class Connection(asyncio.Protocol):
    def __init__(self, server):
        self._server, self._parser, self._task = server, httptools.HttpRequestParser(self), None
        self._writable = asyncio.Event()

    def connection_made(self, transport):
        self.transport = transport
        self._server.connections.add(self)
        self._writable.set()

    def connection_lost(self, error):
        self._server.connections.discard(self)
        if self._task:
            self._task.cancel()

    def pause_writing(self):
        self._writable.clear()

    def resume_writing(self):
        self._writable.set()

    def data_received(self, data):
        if data.startswith(b"PRI * HTTP/2"):  # a gateway that tries gRPC first
            self.transport.close()
        else:
            self._parser.feed_data(data)

    def on_url(self, url):
        self._call = Received(url.decode(), {}, b"")

    def on_header(self, name, value):
        self._call.headers[name.decode().lower()] = value.decode()

    def on_body(self, body):
        self._call.body += body

    def on_message_complete(self):
        server, call = self._server, self._call
        if server.received is not None:
            server.received.append(call)
        reply = server.reply(call.path, call.body)
        if isinstance(reply, tuple):
            self.transport.write(whole(reply[1], reply[0]))
        elif server.script or isinstance(reply, list):
            self._task = asyncio.ensure_future((server.script or Connection.answer)(self, reply))
            server.running.add(self._task)
            self._task.add_done_callback(server.running.discard)
        else:
            self.transport.write(whole(reply))

    async def write(self, data):
        self.transport.write(data)
        await self._writable.wait()

    async def answer(self, reply):
        if isinstance(reply, bytes):
            return await self.write(whole(reply))
        await self.write(STREAM_HEAD)
        for event in reply:
            await self.write(framed(event))
            await asyncio.sleep(self._server.pause)
        return await self.write(END)


async def _serve(server, port):
    await (await server.listen(port)).serve_forever()


def main(port, pause="0", *probe_files):
    probes = [exchange for file in probe_files for exchange in orjson.loads(Path(file).read_bytes())["exchanges"]]
    uvloop.run(_serve(Replaying(pause=float(pause), remembers=False, other_probes=probes), int(port)))


if __name__ == "__main__":
    main(*sys.argv[1:])
