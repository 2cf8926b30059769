"""Notices that a server has restarted, also when no request was there to fail.

No server says when it started, but its connections end with it. So one silent connection is always open, and is
replaced before any server would drop it as idle. While that chain is unbroken, the same process is listening.
"""

import asyncio
import errno
import logging
import ssl
from collections.abc import Callable
from typing import cast

_SHIFT_SECONDS = 2.0
# A server that goes on answering, yet drops this many in a row within one shift, is not restarting.
_MOST_EARLY_DROPS = 5
_log = logging.getLogger("logparity")


def is_out_of_files(error: BaseException) -> bool:
    """That is our own lack, and says nothing of the server."""
    return isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)


class _Line(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, on_lost: Callable[["_Line"], None]) -> None:
        self.is_lost = False
        self._on_lost = on_lost

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_lost = True
        self._on_lost(self)


class RestartWatch:
    def __init__(
        self, address: tuple[str, int], tls: ssl.SSLContext | None, connect_seconds: float, on_lost: Callable[[], None]
    ) -> None:
        self.saw_reply = False
        self._address = address
        self._tls = tls
        self._connect_seconds = connect_seconds
        self._on_lost = on_lost
        self._line: _Line | None = None
        self._relief: asyncio.Task[None] | None = None
        self._early_drops = 0

    @property
    def is_absent(self) -> bool:
        return self._line is None and self._early_drops < _MOST_EARLY_DROPS

    async def post(self) -> None:
        line = await self._connect()
        if self._line is not None or line.is_lost:
            line.transport.close()
            return
        self._line, self.saw_reply = line, False
        self._relief = asyncio.create_task(self._relieve())

    def close(self) -> None:
        line, self._line = self._line, None
        if line is not None:
            line.transport.abort()  # an orderly end of TLS waits for the server, and may outlast the event loop
        if self._relief is not None:
            self._relief.cancel()

    async def _connect(self) -> _Line:
        async with asyncio.timeout(self._connect_seconds):
            opening = asyncio.get_running_loop().create_connection
            return (await opening(lambda: _Line(self._lost), *self._address, ssl=self._tls))[1]

    async def _relieve(self) -> None:
        while (old := self._line) is not None:
            await asyncio.sleep(_SHIFT_SECONDS)
            self._early_drops = 0
            try:
                self._line = await self._connect()
            except OSError as error:
                if is_out_of_files(error):
                    continue
                self._lost(old)
                return
            old.transport.close()
            if self._line.is_lost:
                self._lost(self._line)

    def _lost(self, line: _Line) -> None:
        if line is not self._line:
            return
        self.close()
        self._early_drops += self.saw_reply
        if not self.is_absent:
            _log.warning("The upstream drops idle connections at once, so a restart shows only when a call fails.")
        self._on_lost()
