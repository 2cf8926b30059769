"""Exchanges with real servers: recorded by `scripts/test-live NAME --record`, and replayed without the server."""

import json
import lzma
import re
from pathlib import Path

import httpx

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


def exchange(request, response):
    return {
        "request": _asked(request),
        "response": {
            "status": response.status_code,
            "content_type": response.headers.get("content-type", ""),
            "text": _LOCAL_PATH.sub("<path>", response.text),
        },
    }


def _asked(request):
    return {"method": request.method, "path": request.url.path, "body": json.loads(request.content or "null")}


def response_of(recorded):
    response = recorded["response"]
    return httpx.Response(response["status"], text=response["text"], headers={"content-type": response["content_type"]})


class Recorder(httpx.AsyncBaseTransport):
    def __init__(self):
        self._transport = httpx.AsyncHTTPTransport()
        self._exchanges = []

    async def handle_async_request(self, request):
        response = await self._transport.handle_async_request(request)
        await response.aread()
        self._exchanges.append(exchange(request, response))
        return response_of(self._exchanges[-1])

    async def aclose(self):
        await self._transport.aclose()

    def take(self):
        taken, self._exchanges = self._exchanges, []
        return taken


class Replayer(httpx.AsyncBaseTransport):
    """Answers only the very requests that were recorded."""

    def __init__(self, exchanges):
        self.exchanges = list(exchanges)
        self.requests = []

    async def handle_async_request(self, request):
        self.requests.append(asked := _asked(request))
        found = next((known for known in reversed(self.exchanges) if known["request"] == asked), None)
        assert found, f"No capture answers {asked}. If the request changed on purpose, record again."
        return response_of(found)
