"""HTTP over sockets."""

import ssl
from collections.abc import Callable, Mapping
from functools import lru_cache

import aiohttp
from yarl import URL

from logparity_adapters.client.interface import Broken, Response, Transport, Unsent
from logparity_adapters.client.sentinel import Sentinel
from logparity_contract.errors import SetupError

# Below uvicorn's five seconds, so that a request does not meet a connection as it closes.
_IDLE_SECONDS = 2.0


def base_url(url: str) -> URL:
    """The server's root, from a URL with or without `/v1`."""
    try:
        parsed = URL(url)
    except ValueError:
        parsed = URL()
    if parsed.scheme not in ("http", "https") or not parsed.host or parsed.query or "@" in parsed.raw_authority:
        raise SetupError("A server's URL must look like http://HOST:PORT, with no credentials and no query.")
    return parsed.with_path(parsed.path.rstrip("/").removesuffix("/v1"))


def _tls(authority_file: str | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=authority_file)
    except OSError as error:
        raise SetupError(f"--upstream-ca is not a readable PEM file: {error.strerror}.") from None


class Sockets(Transport):
    def __init__(
        self, url: str, *, connect_seconds: float, on_restart: Callable[[], None], authority_file: str | None = None
    ) -> None:
        root = base_url(url)
        self._locate = lru_cache(64)(lambda path: URL(str(root).rstrip("/") + path, encoded=True))
        self._tls = _tls(authority_file) if authority_file or root.scheme == "https" else None
        self._timeout = aiohttp.ClientTimeout(sock_connect=connect_seconds)
        self._sessions: dict[bool, aiohttp.ClientSession] = {}
        address = (str(root.raw_host), int(root.port or 0))
        self._sentinel = Sentinel(address, self._tls if root.scheme == "https" else None, connect_seconds, on_restart)

    async def send(self, path: str, headers: Mapping[str, str], body: bytes | None) -> Response:
        try:
            if self._sentinel.is_absent:
                await self._sentinel.post()
        except ssl.SSLCertVerificationError as error:
            raise Unsent(f"its certificate was refused: {error.verify_message}; check --upstream-ca") from error
        except OSError as error:
            raise Unsent(type(error).__name__) from error
        session, method = self._session(closing="connection" in headers), "GET" if body is None else "POST"
        try:
            reply = await session.request(method, self._locate(path), headers=headers, data=body, allow_redirects=False)
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise Unsent(type(error).__name__) from error
        except aiohttp.ClientError as error:
            raise Broken(type(error).__name__) from error
        self._sentinel.saw_reply = True
        return _SocketResponse(reply)

    async def aclose(self) -> None:
        self._sentinel.close()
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
                read_bufsize=2**14,  # what a slow reader has not taken stays in the kernel
                auto_decompress=False,  # a compressed reply would slip past the size limit
                skip_auto_headers=("accept-encoding",),
            )
        return self._sessions[closing]


class _SocketResponse(Response):
    def __init__(self, reply: aiohttp.ClientResponse) -> None:
        self.status = reply.status
        self._reply = reply

    async def receive(self) -> bytes:
        try:
            return await self._reply.content.readany()
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError) as error:
            raise Broken(type(error).__name__) from error

    @property
    def exhausted(self) -> bool:
        return self._reply.content.at_eof()

    def close(self) -> None:
        self._reply.close()  # one that has ended gave its connection back already
