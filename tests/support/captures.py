"""Exchanges with real servers: recorded by `scripts/test-live NAME --record`, and replayed without the server."""

import json
import lzma
import re
from pathlib import Path

import httpx

from logparity_adapters.transport.interface import Response, Transport

FOLDER = Path(__file__).parents[1] / "captures"
_COMPRESS_ABOVE = 300_000
_LOCAL_PATH = re.compile(r'(?<=")/(?:root|home|tmp|Users)/[^"\\]*')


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
    lists = (f'"{name}": [\n' + ",\n".join(map(json.dumps, items)) + "\n]" for name, items in document.items())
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


def response_of(recorded):
    response = recorded["response"]
    return httpx.Response(response["status"], text=response["text"], headers={"content-type": response["content_type"]})


class Canned(Response):
    def __init__(self, status, *chunks):
        self.status, self._chunks = status, [chunk for chunk in chunks if chunk]

    async def receive(self):
        return self._chunks.pop(0) if self._chunks else b""

    @property
    def exhausted(self):
        return not self._chunks

    def close(self):
        pass


def _canned(recorded):
    return Canned(recorded["response"]["status"], recorded["response"]["text"].encode())


class Recorder(Transport):
    def __init__(self, url):
        self._url = url
        self._exchanges = []

    async def send(self, path, headers, body):
        async with httpx.AsyncClient(base_url=self._url, timeout=300, trust_env=False) as client:
            response = await client.request("GET" if body is None else "POST", path, headers=headers, content=body)
        self._exchanges.append(exchange(path, body, response))
        return _canned(self._exchanges[-1])

    def take(self):
        taken, self._exchanges = self._exchanges, []
        return taken


class Replayer(Transport):
    """Answers only the very requests that were recorded."""

    def __init__(self, exchanges):
        self.exchanges = list(exchanges)

    def find(self, path, body):
        asked = _asked(path, body)
        found = next((known for known in reversed(self.exchanges) if known["request"] == asked), None)
        assert found, f"No capture answers {asked}. If the request changed on purpose, record again."
        return found

    async def send(self, path, headers, body):
        return _canned(self.find(path, body))
