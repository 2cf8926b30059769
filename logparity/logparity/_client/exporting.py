"""Writes the samples of a proxy's trajectories, or of a store's file, as JSONL or Parquet."""

import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path

import orjson

from logparity._client.clients import Client
from logparity._datasets import extras
from logparity._errors import CommandError
from logparity._requests import background
from logparity_contract.entries import Json
from logparity_contract.errors import ApiError
from logparity_proxy.config import Keeping
from logparity_proxy.trajectories.samples import samples, summary
from logparity_proxy.trajectories.store import Asker, Store

_Found = Iterator[tuple[bool, bool, Iterable[Json]]]  # whether each is complete and finished, and its samples


def export(source: Client | Path, output: Path, ids: Sequence[str]) -> Counter[str]:
    """Counts what it has written. The output appears only once it is whole."""
    if output.exists():  # it may hold trajectories that have expired since
        raise CommandError(f"{output} exists already. Name another file, or remove it.")
    if output.suffix.lower() not in (".jsonl", ".parquet"):
        raise CommandError(f"The name of {output} must end in .jsonl or .parquet.")
    write = extras.parquet().write_samples if output.suffix.lower() == ".parquet" else _write_lines
    counts: Counter[str] = Counter()
    ids = list(dict.fromkeys(ids))
    found = _in_file(source, ids) if isinstance(source, Path) else _on_proxy(source, ids)
    unfinished = output.with_name(f".{output.name}.{os.getpid()}")
    try:
        write(_counted(found, counts), unfinished)
        unfinished.rename(output)
    except OSError as error:
        raise CommandError(f"Cannot write {output}: {os.strerror(error.errno or 0)}.") from None
    finally:
        unfinished.unlink(missing_ok=True)
    return counts


def _counted(found: _Found, counts: Counter[str]) -> Iterator[Json]:
    for is_complete, is_finished, rows in found:
        counts.update(trajectories=1, incomplete=int(not is_complete), unfinished=int(not is_finished))
        for row in rows:
            counts.update(samples=1, tokens=sum(row["mask"]))
            yield row


def _on_proxy(client: Client, ids: Sequence[str]) -> _Found:
    for name in ids or [listed["id"] for listed in client.list_trajectories()]:
        trajectory = client.read_trajectory(name)
        yield trajectory.complete, trajectory.finished, trajectory.samples


def _in_file(file: Path, ids: Sequence[str]) -> _Found:
    if not file.is_file():
        raise CommandError(f"{file} is not a file. Give the one of --trajectories, or the proxy's URL.")
    try:
        with closing(Store(Keeping(file=file, expiry_seconds=math.inf))) as store:
            for name in ids or [listed["id"] for listed in background.run(store.listing(None, "", None))]:
                trajectory = background.run(store.read(Asker(name, None), counts_as_read=True))
                yield summary(trajectory)["complete"], trajectory.is_finished, samples(trajectory)
    except ApiError as error:
        raise CommandError(error.message) from None


def _write_lines(rows: Iterable[Json], path: Path) -> None:
    with path.open("wb") as file:
        file.writelines(orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE) for row in rows)
