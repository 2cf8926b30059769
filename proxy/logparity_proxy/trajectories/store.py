"""The trajectories in their file (J6). Workers share it, so each step is one transaction, and nothing is cached."""

import hashlib
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from sqlite3 import Connection
from typing import Any, NamedTuple, Self

import msgspec
import orjson

from logparity_contract.clauses import Clause
from logparity_contract.entries import Json
from logparity_contract.errors import ApiError, ErrorCode, InvalidRequest
from logparity_contract.sampling import Mode
from logparity_proxy.config import History, Keeping
from logparity_proxy.trajectories.database import Database, connect, pragma
from logparity_proxy.trajectories.records import Reply, Status, Trajectory, Turn

FORMAT_VERSION = 1
MAX_TURNS, MAX_BYTES = 10_000, 32 * 2**20  # of one trajectory, since each of its requests reads all of it
_SCHEMA = [
    """CREATE TABLE trajectories (
        key INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, owner BLOB, mode TEXT, history TEXT NOT NULL,
        announced INTEGER NOT NULL DEFAULT 0, finished INTEGER NOT NULL DEFAULT 0, reward REAL, metadata BLOB,
        read_at REAL)""",
    "CREATE INDEX by_reading ON trajectories (read_at) WHERE read_at IS NOT NULL",
    """CREATE TABLE turns (
        trajectory INTEGER NOT NULL REFERENCES trajectories ON DELETE CASCADE, number INTEGER NOT NULL,
        request BLOB NOT NULL, status TEXT NOT NULL, body BLOB NOT NULL, conversation BLOB NOT NULL, reply BLOB,
        PRIMARY KEY (trajectory, number))""",
    "CREATE INDEX running ON turns (trajectory) WHERE status = 'running'",
]
_OF_REQUEST = "trajectory = (SELECT key FROM trajectories WHERE id = ?) AND request = ?"
_EXPIRING_AT_ONCE = 100
_HOUSEKEEPING_SECONDS = 1
_decode_reply = msgspec.msgpack.Decoder(Reply).decode

_TurnRow = tuple[int, bytes, str, bytes, bytes, bytes | None]  # as the fields of a `Turn`


class Asker(NamedTuple):
    """Who asks for a trajectory."""

    id: str
    key: str | None  # None for one who may see any

    @property
    def owner(self) -> bytes | None:
        return None if self.key is None else hashlib.sha256(f"{self.id} {self.key}".encode()).digest()[:16]


@dataclass(frozen=True, slots=True, kw_only=True)
class Intent:
    """A request whose choices are about to be generated."""

    request: bytes
    body: bytes
    conversation: bytes
    choices: int
    mode: Mode
    is_retry: bool


class _Row(NamedTuple):
    key: int
    id: str
    owner: bytes | None
    mode: Mode | None
    history: History
    announced: bool
    finished: bool
    reward: float | None
    metadata: bytes | None
    read_at: float | None


class NotFound(ApiError):
    def __init__(self, name: str) -> None:
        problem = f"There is no trajectory {name!r} for this key. It may have been deleted, or be on another replica."
        super().__init__(404, problem, code=ErrorCode.TRAJECTORY_NOT_FOUND)


class OtherKey(NotFound):
    """To its caller, this says no more than that there is none."""


class Store:
    def __init__(self, keeping: Keeping) -> None:
        self._keeping = keeping
        self._database = Database(connect(keeping.file, _SCHEMA, FORMAT_VERSION))
        self._next_housekeeping = 0.0
        self._room = 0.0  # in bytes, as far as this process knows

    @classmethod
    def for_serving(cls, keeping: Keeping) -> Self:
        """What still runs was cut by a crash. If it is another process's after all, its end sets that right."""
        store = cls(keeping)
        cutting = "UPDATE turns SET status = 'cut' WHERE status = 'running'"
        store._database.run_soon(lambda db: db.execute(cutting).close())
        return store

    def close(self) -> None:
        self._database.close()

    async def begin(self, asker: Asker, intent: Intent) -> tuple[Trajectory, list[Turn]]:
        """The trajectory so far, and the request's turns: new ones, or those of the attempt that a retry repeats."""

        def work(db: Connection) -> tuple[_Row, list[_TurnRow], list[_TurnRow]]:
            self._keep_house(db)
            row = _find(db, asker)
            earlier = _turn_rows(db, row.key) if row else []
            if row and intent.is_retry and (attempt := _last_attempt(earlier, intent.body)):
                return row, earlier, attempt
            self._check_room()
            if row is None:
                row = self._add(db, asker, intent.mode, self._keeping.history, is_announced=False)
            _check_takes(row, intent, earlier)
            if row.mode is None or row.read_at is not None:
                claiming = "UPDATE trajectories SET mode = ?, owner = coalesce(owner, ?), read_at = NULL WHERE key = ?"
                db.execute(claiming, (intent.mode, asker.owner, row.key))
            first = earlier[-1][0] + 1 if earlier else 0
            said = (intent.request, Status.RUNNING.value, intent.body, intent.conversation, None)
            own: list[_TurnRow] = [(first + choice, *said) for choice in range(intent.choices)]
            db.executemany("INSERT INTO turns VALUES (?, ?, ?, ?, ?, ?, ?)", [(row.key, *turn) for turn in own])
            return row, earlier, own

        row, earlier, own = await self._database.run(work)
        return _trajectory(row, earlier), list(map(_turn, own))

    async def end(self, name: str, request: bytes, replies: Mapping[int, Reply]) -> None:
        rows = _ending(name, request, Status.DONE, replies)

        def work(db: Connection) -> None:
            self._room -= sum(len(row[1]) for row in rows)
            db.executemany(f"UPDATE turns SET status = ?, reply = ? WHERE {_OF_REQUEST} AND number = ?", rows)

        await self._database.run(work)

    def cut(self, name: str, request: bytes, replies: Mapping[int, Reply]) -> None:
        """With what its choices had sampled."""
        rows = _ending(name, request, Status.CUT, replies)

        def work(db: Connection) -> None:
            db.execute(f"UPDATE turns SET status = ? WHERE {_OF_REQUEST}", (Status.CUT, name, request))
            db.executemany(f"UPDATE turns SET status = ?, reply = ? WHERE {_OF_REQUEST} AND number = ?", rows)

        self._database.run_soon(work)

    def withdraw(self, name: str, request: bytes) -> None:
        """For a request that was refused before anything was sampled."""

        def work(db: Connection) -> None:
            db.execute(f"DELETE FROM turns WHERE {_OF_REQUEST}", (name, request))
            is_empty = "id = ? AND NOT EXISTS (SELECT 1 FROM turns WHERE trajectory = key)"
            db.execute(f"DELETE FROM trajectories WHERE {is_empty} AND NOT announced AND NOT finished", (name,))
            db.execute(f"UPDATE trajectories SET mode = NULL WHERE {is_empty}", (name,))

        self._database.run_soon(work)

    async def announce(self, asker: Asker, history: History | None) -> None:
        def work(db: Connection) -> None:
            self._keep_house(db)
            row, wanted = _find(db, asker), history or self._keeping.history
            if row is None:
                self._check_room()
                self._add(db, asker, None, wanted, is_announced=True)
            elif (row.announced, row.mode, row.finished, row.history) != (True, None, False, wanted):
                raise _conflict(f"The trajectory {asker.id!r} has begun already", "Delete it, or use another id")

        await self._database.run(work)

    async def finish(self, asker: Asker, reward: float | None, metadata: Json) -> None:
        finishing = "UPDATE trajectories SET finished = 1, reward = ?, metadata = ?, read_at = NULL WHERE key = ?"
        data = orjson.dumps(metadata)
        await self._database.run(lambda db: db.execute(finishing, (reward, data, _existing(db, asker).key)).close())

    async def read(self, asker: Asker, *, counts_as_read: bool) -> Trajectory:
        """Only one that has been read can expire. A turn that still runs has not been."""

        def work(db: Connection) -> tuple[_Row, list[_TurnRow]]:
            self._keep_house(db)
            row = _existing(db, asker)
            turns = _turn_rows(db, row.key)
            if counts_as_read and all(turn[2] != Status.RUNNING for turn in turns):
                db.execute("UPDATE trajectories SET read_at = ? WHERE key = ?", (time.time(), row.key))
            return row, turns

        return _trajectory(*await self._database.run(work))

    async def delete(self, asker: Asker) -> None:
        def work(db: Connection) -> None:
            db.execute("DELETE FROM trajectories WHERE key = ?", (_existing(db, asker).key,))

        await self._database.run(work)

    async def listing(self, key: str | None, after: str, most: int | None) -> list[Json]:
        """Those that the key may see, in the order of their ids."""

        def work(db: Connection) -> list[Json]:
            self._keep_house(db)
            found: list[Json] = []
            cursor = db.execute("SELECT * FROM trajectories WHERE id > ? ORDER BY id", (after,))
            for row in map(_Row._make, cursor):
                if _may_see(Asker(row.id, key), row):
                    state = {"finished": bool(row.finished), "reward": row.reward, "read": row.read_at is not None}
                    found.append({"id": row.id, **state})
                if len(found) == most:
                    break
            cursor.close()
            return found

        return await self._database.run(work)

    def _add(self, db: Connection, asker: Asker, mode: Mode | None, history: History, *, is_announced: bool) -> _Row:
        adding = "INSERT INTO trajectories (id, owner, mode, history, announced) VALUES (?, ?, ?, ?, ?)"
        given = (asker.id, asker.owner, mode, history, is_announced)
        return _Row(db.execute(adding, given).lastrowid or 0, *given, False, None, None, None)

    def _check_room(self) -> None:
        if self._room <= 0:
            problem = f"The store of trajectories has reached its limit of {self._keeping.max_bytes} bytes"
            remedy = "Delete those that are no longer needed, or raise --trajectory-max-size"
            raise ApiError(507, problem, code=ErrorCode.TRAJECTORY_STORE_FULL, clause=Clause.J6, remedy=remedy)

    def _keep_house(self, db: Connection) -> None:
        """Drops what has expired, so it comes before any row is read. It also measures the room that is left."""
        if self._room > 0 and time.monotonic() < self._next_housekeeping:
            return
        expired = f"SELECT key FROM trajectories WHERE read_at < ? LIMIT {_EXPIRING_AT_ONCE}"
        deadline = time.time() - self._keeping.expiry_seconds
        if db.execute(f"DELETE FROM trajectories WHERE key IN ({expired})", (deadline,)).rowcount < _EXPIRING_AT_ONCE:
            self._next_housekeeping = time.monotonic() + _HOUSEKEEPING_SECONDS
        pages = pragma(db, "page_count") - pragma(db, "freelist_count")
        self._room = self._keeping.max_bytes - pages * pragma(db, "page_size")


def _find(db: Connection, asker: Asker) -> _Row | None:
    rows = db.execute("SELECT * FROM trajectories WHERE id = ?", (asker.id,)).fetchall()
    if rows and not _may_see(asker, _Row(*rows[0])):
        raise OtherKey(asker.id)
    return _Row(*rows[0]) if rows else None


def _existing(db: Connection, asker: Asker) -> _Row:
    if (row := _find(db, asker)) is None:
        raise NotFound(asker.id)
    return row


def _may_see(asker: Asker, row: _Row) -> bool:
    """One that the trainer has announced goes to the key of its first turn."""
    return asker.key is None or row.owner == asker.owner or (row.owner is None and row.mode is None)


def _check_takes(row: _Row, intent: Intent, turns: Sequence[_TurnRow]) -> None:
    if row.finished:
        raise _conflict(f"The trajectory {row.id!r} is finished", "Use another id")
    if row.mode not in (None, intent.mode):
        raise InvalidRequest("logprobs_mode", f"is {intent.mode}, and this trajectory's earlier turns have {row.mode}")
    if len(turns) + intent.choices > MAX_TURNS or _size(turns) > MAX_BYTES:
        problem = f"A trajectory has at most {MAX_TURNS} turns, in {MAX_BYTES // 2**20} MiB"
        raise _conflict(problem, "Give each episode an id of its own")


def _size(turns: Sequence[_TurnRow]) -> int:
    return sum(len(turn[5] or b"") for turn in turns)


def _conflict(problem: str, remedy: str) -> ApiError:
    return ApiError(409, problem, code=ErrorCode.TRAJECTORY_CONFLICT, clause=Clause.J1, remedy=remedy)


def _turn_rows(db: Connection, key: int) -> list[_TurnRow]:
    columns = "number, request, status, body, conversation, reply"
    return db.execute(f"SELECT {columns} FROM turns WHERE trajectory = ? ORDER BY number", (key,)).fetchall()


def _last_attempt(turns: Sequence[_TurnRow], body: bytes) -> list[_TurnRow]:
    """Its turns, unless it was cut."""
    last = next((turn for turn in reversed(turns) if turn[3] == body), None)
    return [turn for turn in turns if turn[1] == last[1]] if last and last[2] != Status.CUT else []


def _ending(name: str, request: bytes, status: Status, replies: Mapping[int, Reply]) -> list[tuple[Any, ...]]:
    return [(status.value, msgspec.msgpack.encode(reply), name, request, number) for number, reply in replies.items()]


def _turn(row: _TurnRow) -> Turn:
    return Turn(*row[:5], None if row[5] is None else _decode_reply(row[5]))


def _trajectory(row: _Row, turns: Sequence[_TurnRow]) -> Trajectory:
    return Trajectory(
        id=row.id,
        mode=row.mode,
        history=row.history,
        is_announced=bool(row.announced),
        is_finished=bool(row.finished),
        reward=row.reward,
        metadata=orjson.loads(row.metadata or b"{}"),
        turns=list(map(_turn, turns)),
        size=_size(turns),
    )
