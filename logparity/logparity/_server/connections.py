"""Limits that only the connection can enforce: an app sees neither unfinished headers nor a reader that has stalled."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from logparity._server.joined_writes import JoinedWrites

MAX_HEADER_BYTES = 64 * 1024


class _GuardedProtocol(HttpToolsProtocol):
    header_seconds: float
    send_seconds: float
    most_connections: int
    idle: dict["_GuardedProtocol", None]  # those without a request, the longest idle first

    _is_in_headers = True
    _header_bytes = 0
    _header_timer: asyncio.TimerHandle | None = None
    _send_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._writes = JoinedWrites(transport, self.loop)
        self._header_timer = self.loop.call_later(self.header_seconds, transport.abort)
        # Otherwise idle connections could take every file descriptor, and leave none for a probe or the upstream.
        if len(self.connections) > self.most_connections and self.idle:
            oldest = next(iter(self.idle))
            del self.idle[oldest]
            oldest.transport.close()
        self.idle[self] = None

    def connection_lost(self, exc: Exception | None) -> None:
        self.idle.pop(self, None)
        for timer in filter(None, (self._header_timer, self._send_timer)):
            timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._is_in_headers:
            self._header_bytes += len(data)
            self._header_timer = self._header_timer or self.loop.call_later(self.header_seconds, self.transport.abort)
            if self._header_bytes > MAX_HEADER_BYTES and not self.transport.is_closing():
                self.send_400_response(f"The headers are longer than {MAX_HEADER_BYTES} bytes.")

    def on_message_begin(self) -> None:
        self._is_in_headers = True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        if self._header_timer is not None:
            self._header_timer.cancel()
        self._is_in_headers, self._header_bytes, self._header_timer = False, 0, None
        self.idle.pop(self, None)
        super().on_headers_complete()
        self.cycle.transport = self._writes

    def on_response_complete(self) -> None:
        self._writes.flush()  # from now on the connection may be closed as idle
        if not (self.pipeline or self.transport.is_closing()):
            self.idle[self] = None
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._check_reader(None)

    def resume_writing(self) -> None:
        if self._send_timer is not None:
            self._send_timer.cancel()
        super().resume_writing()

    def _check_reader(self, unsent_before: int | None) -> None:
        unsent = self.transport.get_write_buffer_size()
        if unsent == unsent_before:
            self.transport.abort()  # the app sees a client that left
        else:
            self._send_timer = self.loop.call_later(self.send_seconds, self._check_reader, unsent)


def guarded_protocol(for_headers: float, for_sending: float, most: int) -> type[asyncio.Protocol]:
    """uvicorn takes a class, and passes it no arguments of ours."""

    class Configured(_GuardedProtocol):
        header_seconds = for_headers
        send_seconds = for_sending
        most_connections = most
        idle: dict[_GuardedProtocol, None] = {}  # noqa: RUF012

    return Configured
