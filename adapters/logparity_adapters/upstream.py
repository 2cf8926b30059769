"""The one place that speaks HTTP to a server."""

import re
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager
from typing import Any

import httpx
import orjson
from httpx_aiohttp import AiohttpTransport

from logparity_contract.backend import Caller
from logparity_contract.entries import Json
from logparity_contract.errors import ApiError, SetupError, UpstreamFault
from logparity_contract.events import DONE, EventParser, LineParser

# No read time-out: an unstreamed generation is silent until it ends, and ends early if its caller leaves.
_TIMEOUTS = {"connect": 10.0}
# No cap on connections, so a rescoring call never queues behind the streams that wait for it.
# Idle ones are dropped before uvicorn's five seconds, so that a request does not meet one as it closes.
_LIMITS = httpx.Limits(max_connections=None, keepalive_expiry=2.0)
_CALLERS_FAULTS = {400, 401, 403, 404, 413, 429}
_STATUS_OF_TYPE = {"validation": 400, "overloaded": 429}
_TRACEBACK = re.compile(r'\s*(Traceback \(most recent|File ").*', re.DOTALL)
_TOO_LONG = re.compile(
    r"context (length|size|window)|maximum allowed length|max_model_len|`inputs` (tokens|must have)", re.IGNORECASE
)


def base_url(url: str) -> str:
    """The server's root, from a URL with or without `/v1`."""
    try:
        parsed = httpx.URL(url)
    except httpx.InvalidURL:
        parsed = httpx.URL()
    if parsed.scheme not in ("http", "https") or not parsed.host or parsed.query or parsed.userinfo:
        raise SetupError("A server's URL must look like http://HOST:PORT, with no credentials and no query.")
    return str(parsed).rstrip("/").removesuffix("/v1")


class Upstream:
    """Calls go straight to the transport: a client on top would share cookies between callers."""

    def __init__(self, url: str, transport: httpx.AsyncBaseTransport | None = None) -> None:
        self.url = base_url(url)
        self.reuses_streams = True  # whether the server keeps a connection open after a stream
        self._transport = transport or AiohttpTransport(limits=_LIMITS)

    async def aclose(self) -> None:
        await self._transport.aclose()

    async def get(self, path: str, caller: Caller) -> Any:
        return parse_reply(await self.read(path, None, caller))

    async def find(self, path: str, caller: Caller) -> Any:
        """Like `get`, but None where the server has no such route."""
        try:
            return await self.get(path, caller)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    async def post(self, path: str, body: Json, caller: Caller) -> Any:
        return parse_reply(await self.read(path, orjson.dumps(body), caller))

    async def try_post(self, path: str, body: Json, caller: Caller) -> Any:
        """For probes: None where the server objects."""
        try:
            return await self.post(path, body, caller)
        except ApiError as error:
            if is_objection(error):
                return None
            raise

    async def read(self, path: str, body: bytes | None, caller: Caller) -> bytes:
        async with self._open(path, body, caller) as response:
            return await response.aread()

    async def events(
        self, path: str, body: bytes, caller: Caller, *, ends_with_done: bool = True, by_line: bool = False
    ) -> AsyncGenerator[list[bytes], None]:
        """The data of a stream's events or lines, as they arrive. Error events and a missing `[DONE]` are raised."""
        parser = LineParser() if by_line else EventParser()
        done = not ends_with_done
        async with self._open(path, body, caller, reuse=self.reuses_streams) as response:
            async for chunk in response.aiter_bytes():
                batch: list[bytes] = []
                for data in parser.feed(chunk):
                    if data == DONE:
                        done = True
                    elif b'"error"' in data and (error := _error_in(data)):
                        if batch:
                            yield batch
                        raise error
                    else:
                        batch.append(data)
                if batch:
                    yield batch
        if not done:
            raise cut_short()

    async def documents(
        self, path: str, body: Json, caller: Caller, *, by_line: bool = False
    ) -> AsyncGenerator[Any, None]:
        """A native stream, which has no `[DONE]`: its reader knows the last document."""
        stream = self.events(path, orjson.dumps(body), caller, ends_with_done=False, by_line=by_line)
        async with aclosing(stream) as batches:
            async for batch in batches:
                for data in batch:
                    yield parse_reply(data)

    @asynccontextmanager
    async def _open(
        self, path: str, body: bytes | None, caller: Caller, *, reuse: bool = True
    ) -> AsyncIterator[httpx.Response]:
        headers = [(b"content-type", b"application/json")] if body is not None else []
        if caller.authorization:
            headers.append((b"authorization", caller.authorization.encode("latin-1")))
        # A probe may provoke a 500, after which a server drops the connection unannounced.
        if caller.probing or not reuse:
            headers.append((b"connection", b"close"))
        caller.count_call()
        method = "GET" if body is None else "POST"
        request = httpx.Request(
            method, self.url + path, headers=headers, content=body, extensions={"timeout": _TIMEOUTS}
        )
        try:
            response = await self._transport.handle_async_request(request)
            try:
                if response.status_code != 200:
                    raise _http_error(response.status_code, await response.aread())
                yield response
            finally:
                await response.aclose()
        except httpx.HTTPError as error:
            problem = f"The connection to the upstream failed ({type(error).__name__})."
            raise UpstreamFault(problem, code="upstream_unreachable") from error


def cut_short() -> UpstreamFault:
    return UpstreamFault("The upstream's reply ended before it was complete.")


def is_objection(error: ApiError) -> bool:
    """Whether the server turned down this very request, as opposed to being away or wanting a key."""
    return error.status in (400, 404) or (error.status == 502 and error.code == "upstream_error")


def parse_reply(data: bytes) -> Any:
    try:
        document = orjson.loads(data)
    except orjson.JSONDecodeError:
        raise UpstreamFault("The upstream's reply is not JSON.") from None
    if error := _stated_error(document):
        raise error
    return document


@contextmanager
def expected_shape() -> Iterator[None]:
    """Around code that reads a server's reply: a missing or mistyped field is the server's fault, not a crash."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise UpstreamFault(f"The upstream's reply has an unexpected shape ({type(error).__name__}).") from error


def _error_in(data: bytes) -> ApiError | None:
    try:
        parse_reply(data)
    except ApiError as error:
        return error
    return None


def _http_error(status: int, data: bytes) -> ApiError:
    try:
        document = orjson.loads(data)
    except orjson.JSONDecodeError:
        document = data[:200].decode(errors="replace")
    detail = document.get("detail", document) if isinstance(document, dict) else document
    return _stated_error(document, status) or _translate(status, str(detail), None)


def _stated_error(document: Any, status: int | None = None) -> ApiError | None:
    """The error that a reply states: wrapped, flat or as bare text."""
    if not isinstance(document, dict):
        return None
    error = document if document.get("object") == "error" else document.get("error")
    if not error:
        return None
    if not isinstance(error, dict):
        error = {"message": error}
    code = error.get("code") or error.get("http_status_code") or _STATUS_OF_TYPE.get(str(document.get("error_type")))
    return _translate(status or (code if type(code) is int else 502), str(error.get("message")), error.get("param"))


def _translate(status: int, message: str, param: Any) -> ApiError:
    message = _TRACEBACK.sub("", message[:2000])  # it would show the server's paths
    status = 400 if status in (422, 501) else 404 if status == 405 else status
    if status == 400 and _TOO_LONG.search(message):
        return ApiError(400, message, code="context_length_exceeded")
    if status in _CALLERS_FAULTS:
        return ApiError(status, message, param=param if isinstance(param, str) else None)
    return ApiError(503 if status == 503 else 502, f"The upstream failed ({status}): {message}", code="upstream_error")
