"""Calls a server, with time-outs, a size limit and retries.

Requests go straight to the transport. `httpx.AsyncClient` would add cookies, redirects and authentication, which are
not wanted, at a cost as high as the rest of a relay.
"""

import asyncio
import weakref
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import httpx
import orjson

from logparity_adapters.client.idling import IdleTimeout
from logparity_adapters.client.large import parse_any_size
from logparity_adapters.client.reading import Data, cut_short, http_error, is_objection, parse_reply
from logparity_contract.backend import Forwarded
from logparity_contract.caller import Caller
from logparity_contract.entries import Json
from logparity_contract.errors import ApiError, ErrorCode, UpstreamFault
from logparity_contract.events import DONE, EventParser, LineParser
from logparity_contract.headers import coming_back
from logparity_contract.memory import Allowance
from logparity_contract.offload import SMALL

_CONNECT_PAUSES = (0.05, 0.2)
# After a 429, a gateway's error or a dropped connection. A request's first call is its caller's to repeat, as on the
# bare server; if the further ones failed it too, it would fail more often than there.
_LATER_CALL_PAUSES = (0.05, 0.05, 0.1, 0.1, 0.2, 0.2, 0.5, 0.5)
_PROBE_PAUSES = (*_LATER_CALL_PAUSES, *[1.0] * 12)
# The memory for each byte of a whole reply, with the entries made of it, and of an event, which is parsed at once.
_REPLY_COST, _EVENT_COST = 1.5, 12


@dataclass(frozen=True, slots=True, kw_only=True)
class CallLimits:
    first_byte_seconds: float
    idle_seconds: float
    max_reply_bytes: int  # of a whole reply, or of one event


class _Buffer(bytearray):
    """Counts against a request's memory for as long as anything refers to it."""

    def charge_to(self, memory: Allowance) -> None:
        self._memory, self._charged = memory, [0]
        weakref.finalize(self, lambda charged: memory.free(charged[0]), self._charged)

    async def add(self, part: bytes) -> None:
        cost = int(_REPLY_COST * len(part))
        self._charged[0] += cost
        await self._memory.use(cost)
        self.extend(part)


class _Reply:
    """A response, whose body is read part by part."""

    def __init__(self, response: httpx.Response, limits: CallLimits, *, same_body: bool) -> None:
        assert isinstance(response.stream, httpx.AsyncByteStream)
        self.status = response.status_code
        self.headers = coming_back(response.headers.raw, same_body=same_body)
        self._stream = response.stream
        self._parts: AsyncIterator[bytes] | None = None
        self._idle: IdleTimeout | None = None
        self._limits = limits
        self._first: bytes | None = None
        self.turn: asyncio.Lock | None = None  # held until it is closed

    async def aclose(self) -> None:
        turn, self.turn = self.turn, None
        if self._idle is not None:
            self._idle.close()
        try:
            await self._stream.aclose()
        finally:
            if turn is not None:
                turn.release()

    async def wait_for_first(self) -> None:
        if isinstance(self._stream, httpx.ByteStream):  # it has come whole, so nothing is left to wait for
            self._first = b"".join(self._stream)
        else:
            self._parts, self._idle = aiter(self._stream), IdleTimeout(self._limits.idle_seconds)
            self._first = await anext(self._parts, b"")

    async def next_part(self) -> bytes:
        """Empty at the body's proper end."""
        if self._first is not None:
            part, self._first = self._first, None
            return part
        if self._parts is None or self._idle is None:
            return b""
        try:
            with self._idle:
                return await anext(self._parts, b"")
        except (httpx.TransportError, TimeoutError) as error:
            raise _failure(error, "--idle-timeout") from error

    async def whole(self, memory: Allowance) -> Data:
        part = await self.next_part()
        self.check_size(len(part))
        if self._parts is None and len(part) < SMALL:
            return part
        buffer = _Buffer()
        buffer.charge_to(memory)
        while part:
            self.check_size(len(buffer) + len(part))
            await buffer.add(part)
            part = await self.next_part()
        return buffer

    def check_size(self, size: int) -> None:
        if size > self._limits.max_reply_bytes:
            problem = f"The upstream's reply is larger than --max-reply-bytes ({self._limits.max_reply_bytes})."
            raise UpstreamFault(problem, code=ErrorCode.REPLY_TOO_LARGE)


class Upstream:
    def __init__(self, root: httpx.URL, transport: httpx.AsyncBaseTransport, limits: CallLimits) -> None:
        self.reuses_streams = True  # whether the server keeps a connection open after a stream
        self.takes_request_ids = True  # some answer 400 to an x-request-id that is no UUID
        self.cuts_streams = False  # whether any other call ends the stream that it is writing
        self._turn = asyncio.Lock()
        self._url_of = lru_cache(64)(lambda path: httpx.URL(str(root).rstrip("/") + path))
        self._transport = transport
        self._limits = limits

    async def aclose(self) -> None:
        await self._transport.aclose()

    async def get(self, path: str, caller: Caller) -> Any:
        return await parse_any_size(await self.read(path, None, caller), caller)

    async def find(self, path: str, caller: Caller) -> Any:
        """Like `get`, but None where the server has no such route."""
        try:
            return await self.get(path, caller)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    async def post(self, path: str, body: Json, caller: Caller) -> Any:
        return await parse_any_size(await self.read(path, orjson.dumps(body), caller), caller)

    async def try_post(self, path: str, body: Json, caller: Caller) -> Any:
        """For probes: None where the server objects."""
        try:
            return await self.post(path, body, caller)
        except ApiError as error:
            if is_objection(error):
                return None
            raise

    async def forward(self, method: str, target: str, body: bytes, caller: Caller) -> Forwarded:
        """Whatever its status."""
        caller.count_call()
        headers = _headers(caller) | ({} if self.reuses_streams else {"connection": "close"})
        return await self._exchange(method, target, body, headers, caller, same_body=True)

    async def read(self, path: str, body: bytes | None, caller: Caller) -> Data:
        reply = await self._open(path, body, caller)
        try:
            return await reply.whole(caller.memory)
        finally:
            await reply.aclose()

    async def events(
        self, path: str, body: bytes, caller: Caller, *, ends_with_done: bool = True, by_line: bool = False
    ) -> AsyncGenerator[list[bytes], None]:
        """The data of a stream's events or lines, as they arrive. Error events and a missing `[DONE]` are raised.

        A batch is valid until the next is asked for.
        """
        parser = LineParser() if by_line else EventParser()
        done, unparsed, longest = False, 0, SMALL
        reply = await self._open(path, body, caller, reuse=self.reuses_streams)
        try:
            while part := await reply.next_part():
                batch, fault = [], None
                events = parser.feed(part)
                unparsed = 0 if events else unparsed + len(part)
                reply.check_size(unparsed)
                if unparsed > longest:
                    await caller.memory.use(_EVENT_COST * (unparsed - longest))
                    longest = unparsed
                for data in events:
                    if done := done or data == DONE:
                        break
                    if b'"error"' in data and (fault := _error_in(data)):
                        break
                    batch.append(data)
                if batch:
                    yield batch
                if fault := fault or parser.fault:
                    raise fault
                # Otherwise each waiting stream would keep several copies of its last part.
                del part, events
                batch.clear()
        finally:
            caller.memory.free(_EVENT_COST * (longest - SMALL))
            await reply.aclose()
        if ends_with_done and not done:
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

    async def _open(self, path: str, body: bytes | None, caller: Caller, *, reuse: bool = True) -> _Reply:
        pauses = iter(_PROBE_PAUSES if caller.probing else _LATER_CALL_PAUSES if caller.calls or caller.insists else ())
        was_away = False
        while True:
            if caller.lifetime is not None and caller.lifetime.settle is not None:
                await caller.lifetime.settle()
            try:
                reply = await self._open_once(path, body, caller, reuse=reuse)
                break
            except ApiError as error:
                if not error.is_transient or (pause := next(pauses, None)) is None:
                    raise
                was_away |= error.status != 429
            await asyncio.sleep(pause)
        if was_away and caller.lifetime is not None and caller.lifetime.confirm is not None:
            try:
                await caller.lifetime.confirm()
            except BaseException:
                await reply.aclose()
                raise
        return reply

    async def _open_once(self, path: str, body: bytes | None, caller: Caller, *, reuse: bool) -> _Reply:
        """A reply with status 200."""
        caller.count_call()
        headers = _headers(caller)
        if body is not None:
            headers["content-type"] = "application/json"
        # A probe may provoke a 500, after which a server drops the connection unannounced.
        if caller.probing or not reuse:
            headers["connection"] = "close"
        reply = await self._exchange("GET" if body is None else "POST", path, body or b"", headers, caller)
        if reply.status != 200:
            async with aclosing(reply):
                raise http_error(reply.status, await reply.whole(caller.memory), reply.headers)
        caller.reply_headers.update(reply.headers)
        return reply

    async def _exchange(
        self, method: str, target: str, body: bytes, headers: dict[str, str], caller: Caller, *, same_body: bool = False
    ) -> _Reply:
        """A reply whose first bytes have come. Headers prove nothing: streams send them at once."""
        if not self.takes_request_ids:
            headers.pop("x-request-id", None)
        # Given as a stream, the body gets its `host` and `content-length` from the transport, at half the cost.
        request = httpx.Request(method, self._url_of(target), headers=headers, stream=httpx.ByteStream(body))
        reply = None
        try:
            async with asyncio.timeout(self._limits.first_byte_seconds):
                if self.cuts_streams:
                    reply = await self._send_alone(request, caller, same_body=same_body)
                else:
                    reply = _Reply(await self._send(request, caller), self._limits, same_body=same_body)
                await reply.wait_for_first()
        except BaseException as error:
            if reply is not None:
                await reply.aclose()
            if isinstance(error, httpx.TransportError | TimeoutError):
                raise _failure(error, "--first-byte-timeout") from error
            raise
        return reply

    async def _send_alone(self, request: httpx.Request, caller: Caller, *, same_body: bool) -> _Reply:
        """Such a server answers one call at a time anyway, so waiting here costs nothing."""
        await self._turn.acquire()
        try:
            reply = _Reply(await self._send(request, caller), self._limits, same_body=same_body)
        except BaseException:
            self._turn.release()
            raise
        reply.turn = self._turn
        return reply

    async def _send(self, request: httpx.Request, caller: Caller) -> httpx.Response:
        """Tries again only where the server cannot have had the request."""
        pauses = iter(_CONNECT_PAUSES)
        while True:
            try:
                return await self._transport.handle_async_request(request)
            except httpx.ConnectError as error:
                if (pause := next(pauses, None)) is None:
                    problem = f"The upstream cannot be reached ({error})."
                    raise UpstreamFault(problem, code=ErrorCode.UPSTREAM_UNREACHABLE, is_suspicious=True) from error
            await asyncio.sleep(pause)
            caller.check_same_upstream()


def _headers(caller: Caller) -> dict[str, str]:
    headers = dict(caller.headers)
    if caller.authorization:
        headers["authorization"] = caller.authorization
    if caller.request_id:
        headers["x-request-id"] = caller.request_id
    # vLLM names its sequences by the first, and a gateway answers the second from its store, so each call has its own.
    for name in ("x-request-id", "idempotency-key") if caller.calls > 1 else ():
        if name in headers:
            headers[name] += f".{caller.calls}"
    return headers


def _failure(error: Exception, option: str) -> ApiError:
    if isinstance(error, TimeoutError):
        return ApiError(504, f"The upstream was silent for longer than {option}.", code=ErrorCode.UPSTREAM_TIMEOUT)
    fault = UpstreamFault(f"The connection to the upstream failed ({error}).", code=ErrorCode.UPSTREAM_UNREACHABLE)
    fault.is_transient = True
    return fault


def _error_in(data: bytes) -> ApiError | None:
    try:
        parse_reply(data)
    except ApiError as error:
        return error
    return None
