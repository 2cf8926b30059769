"""The library's one transport. Whatever is at an address, what comes back meets the contract."""

import asyncio
import atexit
import ipaddress
import os
import urllib.request
from collections.abc import Mapping
from contextlib import AsyncExitStack, suppress

import httpx
import orjson

from logparity._errors import misconfigured
from logparity._requests import background
from logparity._requests.address import Address
from logparity_adapters.client.sockets import SocketTransport
from logparity_contract import paths

JSON_HEADERS = {"content-type": "application/json"}
_IN_PROCESS = "http://localhost"
_CONNECT_SECONDS, _CLOSING_SECONDS = 10, 2
_DENIED = (401, 403)
_open: set["Connection"] = set()


class Connection:
    """It opens with its first request, and again after it was closed. Use it only on the background loop."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.process = os.getpid()
        self._route: tuple[httpx.AsyncBaseTransport, str] | None = None  # with its root
        self._opening = asyncio.Lock()
        self._closing = AsyncExitStack()

    async def send(self, method: str, target: str, content: bytes, headers: Mapping[str, str]) -> httpx.Response:
        """`target` is a path with its query. The reply's body is still to be read."""
        if self._route is None and (refusal := await self.open()):
            return refusal
        assert self._route is not None
        return await self._send(self._route, method, target, content, headers)

    async def open(self) -> httpx.Response | None:
        """Returns the server's reply if it is busy or wants a key, which leaves unknown what it is."""
        async with self._opening, AsyncExitStack() as stack:
            if self._route is not None:
                return None
            route: tuple[httpx.AsyncBaseTransport, str] | None = None
            if self.address.is_url:
                sockets = await stack.enter_async_context(_over_sockets(httpx.URL(self.address.name)))
                is_proxy = await self._is_proxy((sockets, self.address.name))
                if isinstance(is_proxy, httpx.Response):
                    return is_proxy
                route = (sockets, self.address.name) if is_proxy else None
            if route is None:
                from logparity._server.in_process import in_process  # slow to import, and a proxy's client needs none

                address = self.address
                proxy = in_process(address.name, address.is_url, address.model, address.authorization, address.settings)
                route = await stack.enter_async_context(proxy), _IN_PROCESS
            elif unused := self.address.settings.keys() - {"tokenizer"}:
                problem = f"{self.address.name} is a proxy, which has its own settings."
                raise misconfigured(f"{problem} Leave out {', '.join(sorted(unused))}.")
            self._route, self._closing = route, stack.pop_all()
            _open.add(self)
            return None

    async def aclose(self) -> None:
        async with self._opening:
            self._route = None
            _open.discard(self)
            await self._closing.aclose()

    def close_soon(self) -> None:
        """From any thread. A forked child leaves its parent's sockets alone."""
        if self in _open and self.process == os.getpid():
            background.submit(self.aclose())

    async def _is_proxy(self, route: tuple[httpx.AsyncBaseTransport, str]) -> bool | httpx.Response:
        """Only logparity misses `options` in an empty request for choices. It costs no model anything."""
        reply = await self._send(route, "POST", paths.CHOICES, b"{}", JSON_HEADERS)
        content, status = await reply.aread(), reply.status_code
        with suppress(ValueError, LookupError, TypeError):
            if orjson.loads(content)["error"]["param"] == "options":
                return True
        if status == 403:  # a gateway may say so of any route that it does not know
            models = await self._send(route, "GET", paths.MODELS, b"", {})
            await models.aclose()
            if models.status_code not in _DENIED:
                return False
        if status in (*_DENIED, 408, 429) or (status >= 500 and status != 501) or reply.is_redirect:
            kept = {name: reply.headers[name] for name in ("retry-after", "content-type") if name in reply.headers}
            return httpx.Response(status, headers=kept, stream=httpx.ByteStream(content))
        return False

    async def _send(
        self,
        route: tuple[httpx.AsyncBaseTransport, str],
        method: str,
        target: str,
        content: bytes,
        headers: Mapping[str, str],
    ) -> httpx.Response:
        transport, root = route
        if self.address.authorization:
            headers = {**headers, "authorization": self.address.authorization}
        request = httpx.Request(method, root + target, headers=headers, stream=httpx.ByteStream(content))
        return await transport.handle_async_request(request)


def _over_sockets(root: httpx.URL) -> SocketTransport:
    """With certificates and an HTTP proxy from the environment."""
    proxies = urllib.request.getproxies()
    is_direct = _is_loopback(root.host) or urllib.request.proxy_bypass(root.netloc.decode())
    return SocketTransport(
        root,
        connect_seconds=_CONNECT_SECONDS,
        tls=httpx.create_ssl_context() if root.scheme == "https" else None,
        http_proxy=None if is_direct else proxies.get(root.scheme) or proxies.get("all"),
    )


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@atexit.register
def _close_all() -> None:
    for connection in [one for one in _open if one.process == os.getpid()]:
        with suppress(TimeoutError):
            background.submit(connection.aclose()).result(_CLOSING_SECONDS)
