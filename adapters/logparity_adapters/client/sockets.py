"""An httpx transport for one server, with aiohttp beneath it as the pool of connections.

httpx's own pool searches all its connections for each request, which costs several times the rest of a relay.
"""

import os
import socket
import ssl
from collections.abc import Callable
from functools import lru_cache
from typing import Self

import aiohttp
import httpx
from yarl import URL

from logparity_adapters.client.restarts import RestartWatch, is_out_of_files
from logparity_contract.errors import SetupError, overloaded

# Below uvicorn's five seconds, so that a request does not meet a connection as it closes.
_IDLE_SECONDS = 2.0


def base_url(url: str) -> httpx.URL:
    """The server's root, from a URL with or without `/v1`."""
    try:
        parsed = URL(url)
    except ValueError:
        parsed = URL()
    if parsed.scheme not in ("http", "https") or not parsed.host or parsed.query or "@" in parsed.raw_authority:
        raise SetupError("A server's URL must look like http://HOST:PORT, with no credentials and no query.")
    return httpx.URL(str(parsed.with_path(parsed.path.rstrip("/").removesuffix("/v1"))))


def trusting(authority_file: str | None) -> ssl.SSLContext:
    """Without a file, the system's authorities."""
    try:
        return ssl.create_default_context(cafile=authority_file)
    except OSError as error:
        raise SetupError(f"--upstream-ca is not a readable PEM file: {error.strerror}.") from None


def _cause(error: BaseException) -> str:
    """In the system's words, which name no address, since a proxy's callers read them too."""
    error = getattr(error, "certificate_error", None) or getattr(error, "os_error", error)
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate was refused: {error.verify_message}"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed: {error.reason}"
    if isinstance(error, socket.gaierror):
        return "its host name is unknown"
    if isinstance(error, TimeoutError):
        return "connecting timed out"
    if isinstance(error, aiohttp.ServerDisconnectedError):
        return "it closed the connection"
    if isinstance(error, OSError):  # one without a number stands for several addresses that all failed
        return os.strerror(error.errno).lower() if error.errno else "no address of it took the connection"
    return type(error).__name__


def _unconnected(error: Exception) -> Exception:
    if not is_out_of_files(error):
        return httpx.ConnectError(_cause(error))
    lack = overloaded("it is out of file descriptors (ulimit -n)")
    lack.is_transient = True
    return lack


async def _watch(restarts: RestartWatch) -> None:
    try:
        await restarts.post()
    except ssl.SSLCertVerificationError as error:
        raise httpx.ConnectError(f"{_cause(error)}; check --upstream-ca") from error
    except OSError as error:
        raise _unconnected(error) from error


class SocketTransport(httpx.AsyncBaseTransport):
    """`ConnectError` means that the request has not left whole, so that sending it again is safe."""

    def __init__(
        self,
        root: httpx.URL,
        *,
        connect_seconds: float,
        tls: ssl.SSLContext | None,
        on_restart: Callable[[], None] | None = None,
        http_proxy: str | None = None,
    ) -> None:
        origin = URL(str(root)).origin()
        self._locate = lru_cache(64)(lambda target: URL(f"{origin}{target.decode()}", encoded=True))
        self._tls = tls if origin.scheme == "https" else None
        self._http_proxy = http_proxy
        self._timeout = aiohttp.ClientTimeout(sock_connect=connect_seconds)
        self._sessions: dict[bool, aiohttp.ClientSession] = {}
        address = (str(origin.raw_host), int(origin.port or 0))
        self._restarts = RestartWatch(address, self._tls, connect_seconds, on_restart) if on_restart else None

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        if self._restarts and self._restarts.is_absent:
            await _watch(self._restarts)
        headers = {name.decode(): value.decode() for name, value in request.headers.raw}
        session, url = self._session(closing="connection" in headers), self._locate(request.url.raw_path)
        assert isinstance(request.stream, httpx.ByteStream)
        content = b"".join(request.stream)
        body = aiohttp.BytesPayload(content) if content or request.method == "POST" else None
        try:
            reply = await session.request(request.method, url, headers=headers, data=body, allow_redirects=False)
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise _unconnected(error) from error
        except aiohttp.ClientError as error:
            # A pooled connection that closed before the request was written, as happens when this process is busy.
            if any(isinstance(cause, aiohttp.ClientConnectionResetError) for cause in (error, error.__cause__)):
                raise httpx.ConnectError("it closed the connection") from error
            raise httpx.ReadError(_cause(error)) from error
        if self._restarts:
            self._restarts.saw_reply = True
        # A short reply comes whole with its headers.
        is_whole = reply.content.is_eof() and reply.content.exception() is None
        stream = httpx.ByteStream(reply.content.read_nowait()) if is_whole else _Body(reply)
        return httpx.Response(reply.status, headers=reply.raw_headers, stream=stream)

    async def aclose(self) -> None:
        if self._restarts:
            self._restarts.close()
        for session in self._sessions.values():
            await session.close()

    def _session(self, *, closing: bool) -> aiohttp.ClientSession:
        """aiohttp would reuse a connection that it had asked to close, unless the reply said so too."""
        if closing not in self._sessions:
            # No cap on connections, so a rescoring call never queues behind the streams that wait for it.
            connector = aiohttp.TCPConnector(
                limit=0,
                force_close=closing,
                keepalive_timeout=None if closing else _IDLE_SECONDS,
                ssl=self._tls or True,
            )
            self._sessions[closing] = aiohttp.ClientSession(
                connector=connector,
                cookie_jar=aiohttp.DummyCookieJar(),
                timeout=self._timeout,
                proxy=self._http_proxy,
                read_bufsize=2**14,  # what a slow reader has not taken stays in the kernel
                auto_decompress=False,  # a compressed reply would slip past the size limit
                headers={"accept-encoding": "identity"},
            )
        return self._sessions[closing]


class _Body(httpx.AsyncByteStream):
    def __init__(self, reply: aiohttp.ClientResponse) -> None:
        self._reply = reply

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        try:
            part = await self._reply.content.readany()
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError) as error:
            raise httpx.ReadError(_cause(error)) from error
        if not part:
            raise StopAsyncIteration
        return part

    async def aclose(self) -> None:
        """Before the end, this tells the server that its client has left. After it, the connection is back already."""
        self._reply.close()
