"""One SQLite connection in a thread of its own. Work that arrives together is committed together."""

import asyncio
import logging
import queue
import sqlite3
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from logparity_contract.errors import ApiError, ErrorCode, SetupError

T = TypeVar("T")
# It makes its checks before it writes, since a refusal undoes nothing.
Work = Callable[[sqlite3.Connection], T]
_Job = tuple[Work[Any], asyncio.Future[Any] | None]

_APPLICATION = int.from_bytes(b"lgpt")
_LOCK_SECONDS = 30  # that another process may hold the file
_log = logging.getLogger("logparity")


def connect(file: Path, schema: list[str], version: int) -> sqlite3.Connection:
    """Makes the file if there is none. Any other file is left as it is."""
    try:
        if not file.exists():
            file.touch(0o600)  # it holds users' conversations
        connection = sqlite3.connect(file, _LOCK_SECONDS, isolation_level=None, check_same_thread=False)
        try:
            _set_up(connection, schema, version)
        except BaseException:
            connection.close()
            raise
    except (OSError, sqlite3.Error) as error:
        raise SetupError(f"{file} cannot hold trajectories: {getattr(error, 'strerror', error)}.") from None
    return connection


def _set_up(connection: sqlite3.Connection, schema: list[str], version: int) -> None:
    connection.execute("BEGIN IMMEDIATE")
    if not connection.execute("SELECT 1 FROM sqlite_master").fetchone():
        for statement in (*schema, f"PRAGMA application_id = {_APPLICATION}", f"PRAGMA user_version = {version}"):
            connection.execute(statement)
    if pragma(connection, "application_id") != _APPLICATION:
        raise sqlite3.DatabaseError("it is another program's database")
    if (found := pragma(connection, "user_version")) != version:
        raise sqlite3.DatabaseError(f"it has version {found} of the format, and this release reads {version}")
    connection.execute("COMMIT")
    with suppress(sqlite3.OperationalError):  # another worker is setting it; SQLite does not wait for this lock
        connection.execute("PRAGMA journal_mode = WAL")
    connection.execute("PRAGMA synchronous = FULL")
    connection.execute("PRAGMA foreign_keys = ON")


def pragma(connection: sqlite3.Connection, name: str) -> int:
    return int(connection.execute(f"PRAGMA {name}").fetchone()[0])


class Database:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="logparity-store", daemon=True)
        self._thread.start()

    async def run(self, work: Work[T]) -> T:
        """Returns once it is on disk. It is done also if the caller is cancelled."""
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._jobs.put((work, future))
        return await future

    def run_soon(self, work: Work[Any]) -> None:
        """For a caller that cannot wait. Work is done in the order in which it is given."""
        self._jobs.put((work, None))

    def close(self) -> None:
        self._jobs.put(None)
        self._thread.join()
        self._connection.close()

    def _serve(self) -> None:
        while True:
            arrived = [self._jobs.get()]
            arrived += [self._jobs.get() for _ in range(self._jobs.qsize())]
            jobs = [job for job in arrived if job is not None]
            futures = [future for _, future in jobs]
            outcomes = self._transact([work for work, _ in jobs])
            if waiting := next((future for future in futures if future is not None), None):
                with suppress(RuntimeError):  # the loop has closed
                    waiting.get_loop().call_soon_threadsafe(_hand_over, futures, outcomes)
            if None in arrived:
                return

    def _transact(self, batch: list[Work[Any]]) -> list[Any]:
        connection = self._connection
        try:
            connection.execute("BEGIN IMMEDIATE")
            outcomes = [_outcome(work, connection) for work in batch]
            connection.execute("COMMIT")
        except Exception as error:
            with suppress(sqlite3.Error):
                connection.rollback()
            is_busy = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY
            if len(batch) > 1 and not is_busy:  # so that one's fault is not the others'
                return [self._transact([work])[0] for work in batch]
            _log.error("The store of trajectories failed.", exc_info=error)
            return [_failure(error) for _ in batch]
        return outcomes


def _outcome(work: Work[Any], connection: sqlite3.Connection) -> Any:
    try:
        return work(connection)
    except ApiError as refusal:
        return refusal


def _failure(error: Exception) -> ApiError:
    if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL:
        return ApiError(507, "The disk that holds the trajectories is full.", code=ErrorCode.TRAJECTORY_STORE_FULL)
    return ApiError(500, "The store of trajectories failed; the log has the cause.", code=ErrorCode.INTERNAL_ERROR)


def _hand_over(futures: list[asyncio.Future[Any] | None], outcomes: list[Any]) -> None:
    for future, outcome in zip(futures, outcomes, strict=True):
        if future is None or future.done():
            continue
        if isinstance(outcome, ApiError):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)
