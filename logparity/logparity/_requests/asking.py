"""Sends requests to the proxy, and waits out its passing failures.

It calls aiohttp, since httpx alone would take more of the CPU than all else that a row costs.
"""

import asyncio
import email.utils
import time
import urllib.request
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Self

import aiohttp
import httpx
import orjson
from yarl import URL

from logparity._client.clients import IDLE_SECONDS, address_of, parse_reply, unreachable
from logparity._requests.pacing import PATIENCE, Pacer
from logparity._results import LogparityError, may_pass
from logparity_contract.entries import Json

_PAUSES = (0.5, 1, 2, 4, 8)  # seconds before each retry of a failure
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=10, sock_read=600)


@dataclass(frozen=True, slots=True)
class Endpoint:
    root: URL
    headers: dict[str, str] = field(repr=False)
    model: str | None

    @classmethod
    def of(cls, url: str | None, api_key: str | None, model: str | None) -> Self:
        root, headers = address_of(url, api_key)
        if not all(value.isascii() and value.isprintable() for value in headers.values()):
            raise ValueError("the API key must be one line of ASCII")
        return cls(URL(root), {} if URL(root).user else headers, model)  # a URL's own credentials come first


class Asker:
    def __init__(
        self, session: aiohttp.ClientSession, root: str, model: str | None, pacer: Pacer, *, is_patient: bool
    ) -> None:
        self._session, self._root, self._pacer = session, root, pacer
        self._is_patient = is_patient
        self._model = {} if model is None else {"model": model}

    async def ask_once(self, path: str, body: Json) -> Json:
        status, content, _ = await self._post(path, body)
        return parse_reply(status, content)

    async def ask(self, path: str, body: Json) -> Json:
        if not self._is_patient:
            return await self.ask_once(path, body)
        pauses = iter(_PAUSES)
        while True:
            try:
                return await self._ask_when_there_is_room(path, body)
            except LogparityError as error:
                if error.status == 429 or not may_pass(error) or (pause := next(pauses, None)) is None:
                    raise
            await asyncio.sleep(pause)

    async def _ask_when_there_is_room(self, path: str, body: Json) -> Json:
        """A 503 slows the run too, but has only a failure's few retries, since it may mean a server that is down."""
        while True:
            async with self._pacer.turn() as cuts:
                status, content, retry_after = await self._post(path, body)
                if status not in (429, 503):
                    reply = parse_reply(status, content)
                    self._pacer.speed_up()
                    return reply
                if not self._pacer.slow_down(cuts, retry_after):
                    raise LogparityError(f"The server turns requests away for over {PATIENCE} s.", status=429)
            if status == 503:
                return parse_reply(status, content)

    async def _post(self, path: str, body: Json) -> tuple[int, bytes, float | None]:
        content = orjson.dumps(self._model | body)
        try:
            async with self._session.post(self._root + path, data=content, allow_redirects=False) as response:
                return response.status, await response.read(), _seconds(response.headers.get("retry-after"))
        except (aiohttp.ClientError, TimeoutError) as error:
            raise unreachable(error) from error


def _seconds(retry_after: str | None) -> float | None:
    if retry_after is None:
        return None
    if retry_after.replace(".", "", 1).isdecimal():
        return float(retry_after)
    date = email.utils.parsedate_tz(retry_after)
    return date and max(0.0, email.utils.mktime_tz(date) - time.time())


@asynccontextmanager
async def connect(endpoint: Endpoint, pacer: Pacer, *, is_patient: bool = True) -> AsyncIterator[Asker]:
    """It takes certificates and an HTTP proxy from the environment, as `Client` does."""
    url, proxies = endpoint.root, urllib.request.getproxies()
    is_direct = urllib.request.proxy_bypass(url.host_port_subcomponent or "")
    tls = httpx.create_ssl_context() if url.scheme == "https" else True
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=IDLE_SECONDS, ssl=tls),
        headers={"content-type": "application/json", **endpoint.headers},
        proxy=None if is_direct else proxies.get(url.scheme) or proxies.get("all"),
        timeout=_TIMEOUT,
    ) as session:
        yield Asker(session, str(url).rstrip("/"), endpoint.model, pacer, is_patient=is_patient)
