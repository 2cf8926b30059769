"""Runs the server in this process, or in several that share its port and their metrics."""

import multiprocessing
import os
import signal
import socket
import sys
import tempfile
from multiprocessing.connection import wait

from logparity._server.process import run
from logparity._server.settings import ServeSettings
from logparity_contract.errors import SetupError


def serve_on(settings: ServeSettings, listener: socket.socket) -> int:
    """The exit status. If one worker ends, all do: whatever restarts the proxy then starts it whole."""
    if settings.workers == 1:
        run(settings, listener)
        return 0
    with tempfile.TemporaryDirectory(prefix="logparity-") as folder:
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = folder  # read on import, so workers are spawned, not forked
        context = multiprocessing.get_context("spawn")
        workers = [context.Process(target=_work, args=(settings, listener, folder)) for _ in range(settings.workers)]
        stopping = False

        def stop(*_: object) -> None:
            nonlocal stopping
            stopping = True
            for worker in workers:
                if worker.pid is not None:
                    worker.terminate()

        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, stop)
        for worker in workers:
            worker.start()
        listener.close()  # or connections would pile up here once the workers have stopped listening
        if not stopping:
            wait([worker.sentinel for worker in workers])
        was_asked = stopping
        stop()
        for worker in workers:
            worker.join()
    statuses = {worker.exitcode for worker in workers} - {0, -signal.SIGTERM}
    return 2 if 2 in statuses else int(bool(statuses) or not was_asked)


def _work(settings: ServeSettings, listener: socket.socket, folder: str) -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    try:
        run(settings, listener, metrics_folder=folder, lifeline=parent.sentinel)
    except SetupError as error:
        print(f"logparity: {error.message}", file=sys.stderr)
        sys.exit(2)
