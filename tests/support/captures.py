"""Exchanges with real servers: recorded by `scripts/test-live NAME --record`, and replayed without the server."""

import json
import lzma
import random
import re
from pathlib import Path

import httpx

FOLDER = Path(__file__).parents[1] / "captures"
_COMPRESS_ABOVE = 300_000
_LOCAL_PATH = re.compile(r'(?<=[" ])/(?:root|home|tmp|Users)/[^"\\]*')


def load(server, name):
    path = FOLDER / server / f"{name}.json"
    return json.loads(
        path.read_bytes() if path.exists() else lzma.decompress(path.with_suffix(".json.xz").read_bytes())
    )


def save(server, name, document):
    path = FOLDER / server / f"{name}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    data = _one_exchange_per_line(document).encode()
    if len(data) > _COMPRESS_ABOVE:
        path, data = path.with_suffix(".json.xz"), lzma.compress(data)
    path.write_bytes(data)


def _one_exchange_per_line(document):
    lists = (
        f"{json.dumps(name)}: [\n" + ",\n".join(map(json.dumps, items)) + "\n]" for name, items in document.items()
    )
    return "{" + ",\n".join(lists) + "}\n"


def exchange(path, body, response):
    return {
        "request": _asked(path, body),
        "response": {
            "status": response.status_code,
            "content_type": response.headers.get("content-type", ""),
            "text": _LOCAL_PATH.sub("<path>", response.text),
        },
    }


def _asked(path, body):
    return {"method": "GET" if body is None else "POST", "path": path, "body": json.loads(body or "null")}


def _same(one, other):
    if one["path"] == other["path"] == "/completion":  # llama.cpp's adapter draws a seed for each call
        return one["body"] | {"seed": 0} == other["body"] | {"seed": 0}
    bodies = [each["body"] or {} for each in (one, other)]
    if all(body.keys() == {"model", "prompt", "max_tokens", "seed"} for body in bodies):  # clears mlx-lm's cache
        return bodies[0] | {"seed": 0} == bodies[1] | {"seed": 0}
    return one == other


def fix_seeds():
    """Ollama's adapter draws a seed for each call. Before each request, this makes it draw the same ones."""
    random.seed(0)


def response_of(recorded):
    response = recorded["response"]
    return httpx.Response(response["status"], text=response["text"], headers={"content-type": response["content_type"]})


class _Parts(httpx.AsyncByteStream):
    def __init__(self, parts):
        self._parts = [part for part in parts if part]

    def __aiter__(self):
        return self

    async def __anext__(self):
        if not self._parts:
            raise StopAsyncIteration
        return self._parts.pop(0)


def canned(status, *parts):
    return httpx.Response(status, stream=_Parts(parts))


def _canned(recorded):
    return canned(recorded["response"]["status"], recorded["response"]["text"].encode())


def path_and_body(request):
    return request.url.raw_path.decode(), request.read() if request.method == "POST" else None


class Recorder(httpx.AsyncBaseTransport):
    def __init__(self, url):
        self._url = url
        self._exchanges = []

    async def handle_async_request(self, request):
        path, body = path_and_body(request)
        async with httpx.AsyncClient(base_url=self._url, timeout=300, trust_env=False) as client:
            response = await client.request(request.method, path, headers=request.headers, content=body)
        self._exchanges.append(exchange(path, body, response))
        return _canned(self._exchanges[-1])

    def take(self):
        taken, self._exchanges = self._exchanges, []
        return taken


class Replayer(httpx.AsyncBaseTransport):
    """Answers only the very requests that were recorded."""

    def __init__(self, exchanges):
        self.exchanges = list(exchanges)

    def find(self, path, body):
        asked = _asked(path, body)
        found = next((known for known in reversed(self.exchanges) if _same(known["request"], asked)), None)
        assert found, f"No capture answers {asked}. If the request changed on purpose, record again."
        return found

    async def handle_async_request(self, request):
        return _canned(self.find(*path_and_body(request)))
