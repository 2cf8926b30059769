"""The one place that speaks HTTP to a server: its time-outs, size limit and retries."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

import orjson

from logparity_adapters.client.interface import Broken, Response, Transport, Unsent
from logparity_adapters.client.reading import cut_short, http_error, is_objection, parse_reply
from logparity_contract.backend import Caller
from logparity_contract.entries import Json
from logparity_contract.errors import ApiError, ErrorCode, UpstreamFault
from logparity_contract.events import DONE, EventParser, LineParser

_RETRY_PAUSES = (0.05, 0.2)


@dataclass(frozen=True, slots=True, kw_only=True)
class Patience:
    first_byte_seconds: float
    idle_seconds: float
    max_reply_bytes: int  # of a whole reply, or of one event


class Upstream:
    def __init__(self, transport: Transport, patience: Patience) -> None:
        self.reuses_streams = True  # whether the server keeps a connection open after a stream
        self._transport = transport
        self._patience = patience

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
        response, first = await self._open(path, body, caller)
        try:
            return await self._whole(response, first)
        finally:
            response.close()

    async def events(
        self, path: str, body: bytes, caller: Caller, *, ends_with_done: bool = True, by_line: bool = False
    ) -> AsyncGenerator[list[bytes], None]:
        """The data of a stream's events or lines, as they arrive. Error events and a missing `[DONE]` are raised.

        A batch is valid until the next is asked for.
        """
        parser = LineParser() if by_line else EventParser()
        done, unparsed = False, 0
        response, part = await self._open(path, body, caller, reuse=self.reuses_streams)
        try:
            while part:
                batch, fault = [], None
                events = parser.feed(part)
                unparsed = self._within_limit(0 if events else unparsed + len(part))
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
                part = await self._more(response)
        finally:
            response.close()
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

    async def _open(
        self, path: str, body: bytes | None, caller: Caller, *, reuse: bool = True
    ) -> tuple[Response, bytes]:
        """A reply with status 200, and its first bytes. Headers alone prove nothing: streams send them at once."""
        caller.count_call()
        headers = _headers(caller, has_body=body is not None, reuse=reuse)
        response = None
        try:
            async with asyncio.timeout(self._patience.first_byte_seconds):
                response = await self._send(path, headers, body, caller)
                first = await response.receive()
            if response.status != 200:
                raise http_error(response.status, await self._whole(response, first))
        except BaseException as error:
            if response is not None:
                response.close()
            if isinstance(error, Broken | TimeoutError):
                raise _failure(error, "--first-byte-timeout") from error
            raise
        return response, first

    async def _send(self, path: str, headers: dict[str, str], body: bytes | None, caller: Caller) -> Response:
        pauses = iter(_RETRY_PAUSES)
        while True:
            try:
                return await self._transport.send(path, headers, body)
            except Unsent as error:
                if (pause := next(pauses, None)) is None:
                    problem = f"The upstream cannot be reached ({error})."
                    raise UpstreamFault(problem, code=ErrorCode.UPSTREAM_UNREACHABLE, is_suspicious=True) from error
            await asyncio.sleep(pause)
            caller.check_same_upstream()

    async def _more(self, response: Response) -> bytes:
        if response.exhausted:
            return b""
        try:
            async with asyncio.timeout(self._patience.idle_seconds):
                return await response.receive()
        except (Broken, TimeoutError) as error:
            raise _failure(error, "--idle-timeout") from error

    async def _whole(self, response: Response, part: bytes) -> bytes:
        parts, size = [], 0
        while part:
            parts.append(part)
            size = self._within_limit(size + len(part))
            part = await self._more(response)
        return b"".join(parts)

    def _within_limit(self, size: int) -> int:
        if size > self._patience.max_reply_bytes:
            problem = f"The upstream's reply is larger than --max-reply-bytes ({self._patience.max_reply_bytes})."
            raise UpstreamFault(problem, code=ErrorCode.REPLY_TOO_LARGE)
        return size


def _headers(caller: Caller, *, has_body: bool, reuse: bool) -> dict[str, str]:
    headers = dict(caller.trace)
    if has_body:
        headers["content-type"] = "application/json"
    if caller.authorization:
        headers["authorization"] = caller.authorization
    if caller.request_id:  # vLLM names its sequences by it, so no two calls may share one
        headers["x-request-id"] = caller.request_id if caller.calls == 1 else f"{caller.request_id}.{caller.calls}"
    # A probe may provoke a 500, after which a server drops the connection unannounced.
    if caller.probing or not reuse:
        headers["connection"] = "close"
    return headers


def _failure(error: Exception, option: str) -> ApiError:
    if isinstance(error, TimeoutError):
        return ApiError(504, f"The upstream was silent for longer than {option}.", code=ErrorCode.UPSTREAM_TIMEOUT)
    return UpstreamFault(f"The connection to the upstream failed ({error}).", code=ErrorCode.UPSTREAM_UNREACHABLE)


def _error_in(data: bytes) -> ApiError | None:
    try:
        parse_reply(data)
    except ApiError as error:
        return error
    return None
