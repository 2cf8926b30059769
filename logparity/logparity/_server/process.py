"""One serving process: uvicorn around a proxy, from start-up to the end of draining."""

import asyncio
import gc
import logging
import signal
import socket
import sys
from contextlib import aclosing, suppress

import uvicorn

from logparity._server.allocator import return_freed_memory
from logparity._server.banner import invitation
from logparity._server.connections import guarded_protocol
from logparity._server.logs import configure_logs
from logparity._server.proxy import Proxy
from logparity._server.settings import ServeSettings

# For the error events that end what is still running at the deadline.
_LAST_WORDS_SECONDS = 2
# Above the five seconds for which clients commonly keep a connection, so that they close first.
_KEEP_ALIVE_SECONDS = 75
# A long reply is tens of thousands of containers without a cycle, which the default of 700 would scan again and again.
_ALLOCATIONS_BETWEEN_COLLECTIONS = 50_000
_TURN_SECONDS = 0.001  # the loop waits this long for a working thread, several times in each request
_MOST_CONNECTIONS = 2**14
_SPARE_FILES, _SPARE_CONNECTIONS = 48, 8
_log = logging.getLogger("logparity")


class Server(uvicorn.Server):
    def __init__(self, proxy: Proxy, settings: ServeSettings, open_files: int = sys.maxsize) -> None:
        # A request holds two files, and a few connections are kept for the routes that need no slot.
        possible = max(2 * _SPARE_CONNECTIONS, (open_files - _SPARE_FILES) // 2)
        present = proxy.admission.most_present = min(proxy.admission.most_present, possible - _SPARE_CONNECTIONS)
        connections = min(possible, present + _MOST_CONNECTIONS)
        config = uvicorn.Config(
            proxy.app,
            http=guarded_protocol(settings.upload_timeout, settings.send_timeout, connections),
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=int(settings.drain_timeout) + _LAST_WORDS_SECONDS,
        )
        super().__init__(config)
        self._proxy = proxy
        self._drain_seconds = settings.drain_timeout

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        _log.info("Draining for up to %g s.", self._drain_seconds)
        deadline = asyncio.get_running_loop().call_later(self._drain_seconds, self._proxy.admission.cancel_all)
        await super().shutdown(sockets)
        deadline.cancel()


def run(
    settings: ServeSettings, listener: socket.socket, *, metrics_folder: str | None = None, lifeline: int | None = None
) -> None:
    """`lifeline` is a file descriptor that becomes readable when the parent process has gone."""
    configure_logs(settings)
    open_files = _allow_many_sockets()
    proxy = Proxy(settings, metrics_folder=metrics_folder)
    if not settings.runs_engine:  # whose own threads need the defaults
        return_freed_memory(proxy.admission.memory)
        sys.setswitchinterval(_TURN_SECONDS)
    server = Server(proxy, settings, open_files)
    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    def stop(*_: object) -> None:
        server.should_exit = True

    async def get_ready() -> None:
        try:
            await proxy.start()
        except Exception:
            stop()
            raise
        gc.collect()
        gc.freeze()
        gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
        own_url = url.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")
        _log.info("%s", invitation(own_url, needs_key=bool(settings.api_key or settings.upstream_api_key)))

    async def main() -> None:
        if lifeline is not None:
            loop = asyncio.get_running_loop()
            loop.add_reader(lifeline, lambda: stop(loop.remove_reader(lifeline)))
        async with aclosing(proxy):
            _log.info("Listening on %s%s", url, f", in front of {settings.upstream}" if settings.upstream else "")
            starting = asyncio.create_task(get_ready())
            await server.serve([listener])
            starting.cancel()
            with suppress(asyncio.CancelledError):
                await starting

    # uvicorn raises the signal again once it has drained. A stop that was asked for is no failure.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, stop)
    with asyncio.Runner(loop_factory=server.config.get_loop_factory()) as runner:
        runner.run(main())


def _allow_many_sockets() -> int:
    """Each stream holds two, and the usual soft limit is 1,024. Returns how many files may be open."""
    if sys.platform == "win32":
        return sys.maxsize
    import resource

    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return sys.maxsize if soft == resource.RLIM_INFINITY else soft
