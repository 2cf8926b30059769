"""Sends JSON requests on a connection, and waits out passing failures."""

import asyncio
import email.utils
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import httpx
import orjson

from logparity._errors import LogparityError, may_pass
from logparity._requests.connection import JSON_HEADERS, Connection
from logparity._requests.pacing import PATIENCE, Pacer
from logparity_contract import paths
from logparity_contract.entries import Json
from logparity_contract.errors import ApiError

_PAUSES = (0.5, 1, 2, 4, 8)  # seconds before each retry of a failure
_KEY_REMEDY = "Give it as api_key, or with --api-key"


@dataclass(frozen=True, slots=True)
class Asker:
    connection: Connection
    pacer: Pacer | None = None  # without one, nothing is tried again
    is_check: bool = False  # each request then differs from every earlier one, so that no gateway's cache answers it

    async def ask(self, path: str, body: Json | None = None) -> Json:
        """A GET if there is no body."""
        if self.pacer is None:
            return await self.ask_once(path, body)
        pauses = iter(_PAUSES)
        while True:
            try:
                return await self._ask_when_there_is_room(path, body, self.pacer)
            except LogparityError as error:
                if error.status == 429 or not may_pass(error) or (pause := next(pauses, None)) is None:
                    raise
            await asyncio.sleep(pause)

    async def reach(self) -> None:
        """Raises if nothing answers at the address."""
        with self._reaching():
            async with asyncio.timeout(self.connection.address.timeout):
                await self.connection.open()

    async def ask_once(self, path: str, body: Json | None = None) -> Json:
        return self._read(await self._send(path, body))

    async def call(self, method: str, path: str, body: Json | None = None) -> Json:
        """Once, on a route that concerns no model."""
        return self._read(await self._exchange(method, path, b"" if body is None else _encoded(body)))

    async def _ask_when_there_is_room(self, path: str, body: Json | None, pacer: Pacer) -> Json:
        """A 503 slows the run too, but has only a failure's few retries, since it may mean a server that is down."""
        while True:
            async with pacer.turn() as cuts:
                response = await self._send(path, body)
                if response.status_code not in (429, 503):
                    reply = self._read(response)
                    pacer.speed_up()
                    return reply
                if not pacer.slow_down(cuts, _seconds(response.headers.get("retry-after"))):
                    problem = f"{self.connection.address.name} turns requests away for over {PATIENCE} s."
                    raise LogparityError(problem, status=429)
            if response.status_code == 503:
                return self._read(response)

    async def _send(self, path: str, body: Json | None) -> httpx.Response:
        method, content = ("GET", b"") if body is None else ("POST", self._content(path, body))
        return await self._exchange(method, path, content)

    async def _exchange(self, method: str, path: str, content: bytes) -> httpx.Response:
        with self._reaching():
            async with asyncio.timeout(self.connection.address.timeout):
                response = await self.connection.send(method, path, content, JSON_HEADERS)
                try:
                    await response.aread()
                finally:
                    await response.aclose()
                return response

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        address = self.connection.address
        try:
            yield
        except TimeoutError:
            raise LogparityError(f"{address.name} did not answer within the timeout of {address.timeout} s.") from None
        except (httpx.HTTPError, ApiError) as error:
            raise LogparityError(f"{address.name} did not answer: {error}. Is it running?") from error

    def _content(self, path: str, body: Json) -> bytes:
        if model := self.connection.address.model:
            body = {"model": model, **body}
        if self.is_check and path in (paths.CHOICES, paths.COMPLETIONS):
            body = {**body, "user": f"check-{uuid.uuid4().hex}"}
        return _encoded(body)

    def _read(self, response: httpx.Response) -> Json:
        name, status = self.connection.address.name, response.status_code
        try:
            reply = dict(orjson.loads(response.content))
            if response.is_success:
                return reply
            message = str(reply["error"]["message"])
            fields = {field: reply["error"].get(field) for field in ("code", "param", "clause", "remedy")}
        except (ValueError, TypeError, KeyError):
            message, fields = f"{name} answered with HTTP {status} {response.reason_phrase}, and not as an API.", {}
        if status == 401:
            message = f"{name} wants a valid key (HTTP 401). {_KEY_REMEDY}."
            fields["remedy"] = _KEY_REMEDY
        raise LogparityError(message, status=status, **fields)


def _encoded(body: Json) -> bytes:
    try:
        return orjson.dumps(body)
    except TypeError as error:  # as for half of a character
        raise LogparityError(f"The request cannot be sent: {error}.", status=400, code="invalid_input") from None


def _seconds(retry_after: str | None) -> float | None:
    if retry_after is None:
        return None
    if retry_after.replace(".", "", 1).isdecimal():
        return float(retry_after)
    date = email.utils.parsedate_tz(retry_after)
    return date and max(0.0, email.utils.mktime_tz(date) - time.time())
