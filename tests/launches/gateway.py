"""A gateway whose own connections outlast any server behind it."""

import httpx
from starlette.background import BackgroundTask
from starlette.requests import Request
from starlette.responses import JSONResponse, StreamingResponse


class Gateway:
    """It passes on the paths under `prefix`."""

    def __init__(self, upstream, prefix="/"):
        self.upstream = upstream
        self._prefix = prefix
        self._client = httpx.AsyncClient(timeout=60, trust_env=False)

    async def __call__(self, scope, receive, send):
        request, response = Request(scope, receive), JSONResponse({"detail": "Not Found"}, 404)
        if scope["path"].startswith(self._prefix):
            headers = {"content-type": "application/json", "connection": "close"}
            url, body = self.upstream + scope["path"], await request.body()
            sent = self._client.build_request(request.method, url, content=body, headers=headers)
            reply = await self._client.send(sent, stream=True)
            kind, closing = reply.headers.get("content-type"), BackgroundTask(reply.aclose)
            response = StreamingResponse(reply.aiter_bytes(), reply.status_code, None, kind, closing)
        await response(scope, receive, send)
