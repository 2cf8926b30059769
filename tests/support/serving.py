"""Servers on real loopback sockets: in a thread, or as a process."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import uvicorn

from logparity._server.process import Server
from logparity._server.proxy import Proxy
from logparity._server.settings import ServeSettings

ROOT = Path(__file__).parents[2]
SERVERS = Path(os.environ.get("LOGPARITY_SERVERS", Path.home() / ".cache/logparity-servers"))
_TLS = httpx.create_ssl_context()  # slow to make, and each client would make its own


def installed(name):
    """The folder of something that scripts/servers/serve installs."""
    subprocess.run([ROOT / "scripts/servers/serve", name, "--install"], check=True)
    return SERVERS / name


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def client_for(url, **options):
    return httpx.Client(base_url=url, timeout=300, trust_env=False, verify=_TLS, **options)


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)


def answers(url):
    try:
        return httpx.get(url, timeout=10, trust_env=False, verify=_TLS).status_code == 200
    except httpx.HTTPError:
        return False


@contextmanager
def in_thread(app, *, port=0, **options):
    """Yields the app's URL."""
    options = {"log_config": None, "lifespan": "off", "timeout_graceful_shutdown": 1, "ws": "none"} | options
    with _running(uvicorn.Server(uvicorn.Config(app, **options)), port) as url:
        yield url


@contextmanager
def _running(server, port=0, before=None, after=None):
    """`before` and `after` are awaited on the server's loop."""
    listener = socket.create_server(("127.0.0.1", port))
    failures = []

    async def main():
        try:
            if before:
                await asyncio.wait_for(before(), 120)
            await server.serve([listener])
        except Exception as error:
            failures.append(error)
        finally:
            if after:
                await after()

    thread = threading.Thread(target=lambda: asyncio.run(main()), daemon=True)
    thread.start()
    try:
        wait_until(lambda: server.started or not thread.is_alive(), 300)
        if failures:
            raise failures[0]
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
    finally:
        server.should_exit = True
        thread.join()
        listener.close()


@contextmanager
def proxy_in_thread(upstream=None, *, transport=None, **settings):
    """Yields a client of a proxy that is ready. It checks nothing unless asked, since many tests count calls."""
    settings = ServeSettings(
        upstream=upstream, **{"drain_timeout": 1, "canary_interval": 0, "audit_rate": 0} | settings
    )
    proxy = Proxy(settings, transport=transport)
    with _running(Server(proxy, settings), before=proxy.start, after=proxy.aclose) as url, client_for(url) as client:
        yield client


@contextmanager
def in_process(command, ready_url, *, seconds=900, **options):
    """Runs `command` in its own process group, until the block ends."""
    process = subprocess.Popen(list(map(str, command)), start_new_session=True, stdin=subprocess.DEVNULL, **options)
    try:
        deadline = time.monotonic() + seconds
        while not answers(ready_url):
            assert process.poll() is None, f"{command} ended with status {process.returncode}"
            assert time.monotonic() < deadline, f"{command} never became ready"
            time.sleep(0.2)
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)
        process.wait(60)


def serve_command(port, *arguments):
    return [sys.executable, "-m", "logparity", "serve", "--port", port, *arguments]


@contextmanager
def proxy_in_process(*arguments, seconds=240, **options):
    """Runs the real command, and yields its URL."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    with in_process(serve_command(port, *arguments), f"{url}/readyz", seconds=seconds, **options):
        yield url
