"""The HTTP layer: routes, the API key, axum's rejections and event framing (server.rs)."""

import asyncio
import json

from starlette.applications import Starlette
from starlette.responses import JSONResponse, PlainTextResponse, Response, StreamingResponse
from starlette.routing import Route

from . import schema
from .errors import Malformed, NotSimulated, Refused
from .native import Native
from .network import DEFAULT_MODEL
from .openai import OpenAI
from .settings import Settings

STREAM_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}


def _routes(native, settings):
    """All handlers by method and path, and those of them that need the key."""
    openai = OpenAI(native)

    async def health(body):
        return Response()

    async def info(body):
        return JSONResponse(settings.info())

    async def unsimulated(body):
        raise NotSimulated("this route")

    guarded = {
        "POST /": native.compat,
        "POST /generate": native.generate,
        "POST /generate_stream": native.generate_stream,
        "POST /tokenize": native.tokenize,
        "POST /v1/chat/completions": openai.chat,
        "POST /v1/completions": openai.completions,
        "POST /vertex": unsimulated,
        "POST /invocations": unsimulated,
    }
    routes = guarded | dict.fromkeys(["GET /", "GET /health", "GET /ping"], health)
    routes |= {"GET /info": info, "GET /metrics": unsimulated}
    if not settings.old:
        routes |= {"POST /chat_tokenize": openai.chat_tokenize, "GET /v1/models": openai.models}
    return routes, guarded


def create_app(model, tokenizer, *, version, model_id=DEFAULT_MODEL, **options):
    """`options` are the fields of `Settings`.

    `app.state.calls` lists `(path, body)` of every request: the body is parsed JSON, None if empty, or else bytes.
    """
    settings = Settings(version, model_id, **options)
    native = Native(model, tokenizer, settings)
    routes, guarded = _routes(native, settings)

    async def serve(request):
        path, content = request.url.path, await request.body()
        try:
            app.state.calls.append((path, schema.decode(content)))
        except Malformed:
            app.state.calls.append((path, content or None))
        route = f"{request.method.replace('HEAD', 'GET')} {path}"
        if route not in routes:
            return Response(status_code=405 if f"GET {path}" in routes or f"POST {path}" in routes else 404)
        key = request.headers.get("authorization", "").lower()  # TGI ignores the case of the key too
        if settings.api_key and route in guarded and key != f"bearer {settings.api_key.lower()}":
            return Response(status_code=401)
        try:
            body = _read(request, content, settings.old) if request.method == "POST" else None
            reply = await _while_connected(request, routes[route](body))
        except Malformed as error:
            return PlainTextResponse(error.text, error.status)
        except Refused as error:
            return JSONResponse(error.body, error.status)
        except NotSimulated as error:
            return JSONResponse({"error": f"Not simulated: {error}", "error_type": "not_simulated"}, 501)
        if isinstance(reply, Response):
            return reply
        return StreamingResponse(_frame(reply, settings.old), headers=STREAM_HEADERS)

    app = Starlette(routes=[Route("/{path:path}", serve, methods=["GET", "POST", "PUT", "PATCH", "DELETE"])])
    app.state.calls = []
    app.state.shard = native.shard
    return app


def _read(request, content, old):
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise Malformed("Expected request with `Content-Type: application/json`", 415)
    if len(content) > (2**21 if old else 2_000_000):  # axum's default, and then TGI's own
        raise Malformed("Failed to buffer the request body: length limit exceeded", 413)
    return schema.decode(content)


async def _while_connected(request, handler):
    """axum drops a handler whose client has left. Starlette does that only for streams."""
    work, gone = asyncio.ensure_future(handler), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
        return work.result() if work.done() else Response(status_code=499)
    finally:
        work.cancel()
        gone.cancel()


async def _frame(events, old):
    async for event in events:
        data = event if isinstance(event, str) else json.dumps(event, ensure_ascii=False, separators=(",", ":"))
        yield f"data:{data}\n\n" if old else f"data: {data}\n\n"  # axum 0.6 writes no space
